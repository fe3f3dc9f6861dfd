import math
from types import SimpleNamespace

import pytest

from rankwise import limits

V2 = {
    "cgroup": "0::/job/step\n",
    "mountinfo": "30 20 0:26 / {top}/v2 rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n",
    "v2/job/cpu.max": "250000 100000\n",
    "v2/job/step/cpu.max": "max 100000\n",
    "v2/job/memory.max": "1000\n",
    "v2/job/memory.current": "700\n",
    "v2/job/memory.stat": "anon 500\nactive_file 50\ninactive_file 150\n",
    "v2/job/step/memory.max": "max\n",
    "v2/job/step/memory.current": "600\n",
}
# As in Docker, the mounts start at the container's cgroup, and the memory limit is on a parent that is out of sight.
V1 = {
    "cgroup": "4:memory:/docker/abc\n3:cpuset:/\n2:cpu,cpuacct:/docker/abc/inner\n0::/\n",
    "mountinfo": "31 20 0:27 /docker/abc {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "32 20 0:28 /docker/abc {top}/memory rw - cgroup cgroup rw,memory\n"
    "33 20 0:29 / /dev/shm rw - tmpfs  rw\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
    "cpu/inner/cpu.cfs_quota_us": "125000\n",
    "cpu/inner/cpu.cfs_period_us": "50000\n",
    "memory/memory.limit_in_bytes": "9223372036854771712\n",
    "memory/memory.usage_in_bytes": "700\n",
    "memory/memory.stat": "inactive_file 1\nhierarchical_memory_limit 1000\ntotal_inactive_file 200\n",
}


@pytest.mark.parametrize(("files", "cores", "free"), [(V2, 2.5, 500), (V1, 2.5, 500), ({}, math.inf, 9000)])
def test_the_tightest_cgroup_sets_the_limits(tmp_path, monkeypatch, files, cores, free):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text.format(top=tmp_path))
    monkeypatch.setattr(limits, "_PROC", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=9000))
    assert (limits.cpu_quota(), limits.available_memory()) == (cores, free)
