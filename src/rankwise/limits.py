"""What the system lets this process use: the CPU time and memory of its cgroups (v1 or v2), and open files."""

import math
import resource
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

_PROC = Path("/proc/self")
_AMPLE_OPEN_FILES = 1 << 16
# The limit, the usage, and the prefix of the whole subtree's figures in memory.stat: for v2, then v1.
_MEMORY_FILES = (("memory.max", "memory.current", ""), ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"))


def cpu_quota() -> float:
    """How many cores' worth of time the tightest cgroup allows. Infinite if there is no limit."""
    quotas = [math.inf]
    for folder in _cgroups("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version, or "max"
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                if quota > 0:
                    quotas.append(quota / period)
    return min(quotas)


def available_memory() -> int:
    """The bytes that can still be had, on the host and in every cgroup. Cached files count as free."""
    free = [psutil.virtual_memory().available]
    for folder in _cgroups("memory"):
        for limit_file, usage_file, prefix in _MEMORY_FILES:
            with suppress(OSError, ValueError):  # the other version, or "max"
                limit, stat = int((folder / limit_file).read_text()), _memory_stat(folder)
                limit = min(limit, stat.get("hierarchical_memory_limit", limit))  # v1 shows that of hidden parents
                cached = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                free.append(limit - int((folder / usage_file).read_text()) + cached)
    return max(0, min(free))


def raise_open_file_limit() -> None:
    """The soft limit is often 256 or 1,024, and a rank needs a socket for each peer in each group."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _AMPLE_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _AMPLE_OPEN_FILES)
    if 0 <= soft < wanted:
        with suppress(OSError, ValueError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def open_file_shortage(needed: int) -> str | None:
    """Why this process cannot open that many more files, and the remedy. None if it can."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        used = psutil.Process().num_fds()
    except OSError:  # counting them takes one
        used = limit
    if limit == resource.RLIM_INFINITY or used + needed <= limit:
        return None
    return f"{needed} more open files are needed, and {used} of {limit} are in use. Raise the limit with `ulimit -n`."


def _memory_stat(folder: Path) -> dict[str, int]:
    with suppress(OSError):
        return {name: int(value) for name, value in map(str.split, (folder / "memory.stat").read_text().splitlines())}
    return {}


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all above it, each of which may set a limit."""
    try:
        memberships = [line.split(":", 2) for line in (_PROC / "cgroup").read_text().splitlines()]
        mounts = (_PROC / "mountinfo").read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    paths = {name: PurePosixPath(path) for _, names, path in memberships for name in names.split(",")}
    for mount in mounts:
        place, _, source = mount.partition(" - ")
        (root, top), (kind, *_, options) = place.split()[3:5], source.split()
        is_v1 = kind == "cgroup" and controller in options.split(",")
        path = paths.get(controller) if is_v1 else paths.get("") if kind == "cgroup2" else None
        if path is not None:
            own = path.relative_to(root) if path.is_relative_to(root) else PurePosixPath()
            yield from (Path(top, level) for level in (own, *own.parents))
