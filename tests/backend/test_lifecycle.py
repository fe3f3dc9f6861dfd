"""Registration, set-up, falling back together, and leaving nothing behind."""

import errno
import logging
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from contextlib import nullcontext
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend import registration
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.ops import jit
from tests.backend.oracle import TRANSPORTS, Case, group_on

SOURCE = str(Path(rw.__file__).parents[1])


def python(script, *args, **variables):
    environment = {**os.environ, "PYTHONPATH": SOURCE, **variables}
    command = [sys.executable, "-c", script, *map(str, args)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


EXIT_WITHOUT_DESTROY = """
import sys
from unittest import mock
rank, store = int(sys.argv[1]), sys.argv[2]
if rank == 0:
    import rankwise
    assert "torch" not in sys.modules and "numpy" not in sys.modules
import torch, torch.distributed as dist, rankwise
assert "numba" not in sys.modules
with mock.patch("os.sched_getaffinity", return_value=range(8)), mock.patch("torch.get_num_threads", return_value=2):
    dist.init_process_group("rankwise", f"file://{store}", rank=rank, world_size=2)
tensor = torch.full((1 << 21,), rank + 1.0)
dist.all_reduce(tensor, async_op=True).wait()
if rank == 0:
    dist.isend(tensor + 1, 1)
    dist.all_reduce(tensor + 1, async_op=True)
else:
    import time; time.sleep(0.3)
    dist.recv(tensor, 0)
    dist.all_reduce(tensor + 1)
print(rankwise.transport(), tensor.mean().item())
"""


def test_either_import_order_without_an_entry_point_and_exit_without_destroy(tmp_path):
    jobs = [
        python(EXIT_WITHOUT_DESTROY, rank, tmp_path / "store", TORCH_DEVICE_BACKEND_AUTOLOAD="0") for rank in (0, 1)
    ]
    assert [job.communicate()[0] for job in jobs] == ["shared memory 3.0\n", "shared memory 4.0\n"]
    assert [job.returncode for job in jobs] == [0, 0]


def test_registration_cannot_make_import_torch_fail():
    with mock.patch.object(dist.Backend, "register_backend", side_effect=TypeError), pytest.warns(match="registered"):
        registration.register()


def held():
    process = psutil.Process()
    return process.num_fds(), process.num_threads(), Path("/proc/self/maps").read_text().count("memfd:rankwise")


def cycles_on_one_store(rank, world, address):
    store, counts = dist.FileStore(address.removeprefix("file://"), world), []
    for cycle in range(20):
        dist.init_process_group("rankwise", store=store, rank=rank, world_size=world)
        Case("all_reduce", seed=cycle).check(async_op=True)
        receive = dist.irecv(torch.empty(1), 1 - rank)
        dist.send(torch.ones(1), 1 - rank)
        receive.wait()
        del receive
        dist.destroy_process_group()
        counts.append(held())
    time.sleep(0.05)  # the system may list a thread for a moment after it has been joined
    assert all(last <= first for first, last in zip(counts[0], held(), strict=True)), counts
    assert held()[2] == 0


def test_repeated_init_and_destroy_leaks_nothing(ranks):
    ranks.run(2, cycles_on_one_store, backend=None, fresh=True)


def other_subgroups_on_one_store(rank, world, address):
    store = dist.FileStore(address.removeprefix("file://"), -1)
    for members in ([0, 1], [0, 1, 2], [1, 2]):  # torch gives all three one name
        dist.init_process_group("rankwise", store=store, rank=rank, world_size=world)
        group = dist.new_group(members)
        if rank in members:
            Case("all_reduce").check(group)
        dist.barrier()
        dist.destroy_process_group()


def test_a_reused_group_name_may_have_other_members(ranks):
    ranks.run(3, other_subgroups_on_one_store, backend=None)


def restarted(rank, world, _address, path, late):
    store = dist.FileStore(path, -1)
    if late is None:  # the first attempt: rank 1 fails before init, and its launcher ends rank 0
        threading.Timer(0.3 * (1 - rank), os._exit, [1]).start()
        time.sleep(10 * rank)
    time.sleep(0.4 * (rank == late))
    dist.init_process_group("rankwise", store=store, rank=rank, world_size=world, timeout=timedelta(seconds=10))
    Case("all_reduce").check(dist.new_group())
    return "done"


def test_a_restart_on_the_same_store_recovers_from_a_death_before_init(ranks, tmp_path):
    for late in (0, 1):
        attempt = partial(ranks.run, 2, restarted, str(tmp_path / f"store{late}"), backend=None)
        assert attempt(None, fresh=True) == [ranks.DIED] * 2
        assert attempt(late) == ["done"] * 2


def short_of_files():
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    tight = psutil.Process().num_fds() + 30
    resource.setrlimit(resource.RLIMIT_NOFILE, (tight, hard))
    groups = [dist.new_group() for _ in range(12)]
    assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] > tight
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 30,) * 2)
    with pytest.raises(rw.CollectiveError, match=r"rank 1 .* open files .* `ulimit -n`"):
        groups.extend(dist.new_group() for _ in range(30))
    Case("all_reduce").check(groups[-1])
    return len(groups)


def test_the_soft_limit_on_open_files_is_raised_and_all_ranks_agree_on_the_hard_one(ranks):
    first, second = ranks.run(2, short_of_files, fresh=True)
    assert first == second > 12


# Where the victim dies: having come and said nothing, between two steps, while kernels load, and as Gloo connects.
SET_UP_STAGES = (
    "routes.connect",
    "shm.connect._Connection._find_leader",
    "shm.connect.load_kernels",
    "routes.connect_gloo",
)


def killed_during_set_up(rank, world, address, stage, victim):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    store = dist.FileStore(address.removeprefix("file://"), -1)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world)
    dist.barrier()
    start = time.monotonic()
    fate = mock.patch(f"rankwise.backend.{stage}", die) if rank == victim else nullcontext()
    with fate, pytest.raises(rw.DeadRankError) as raised:
        dist.new_group(backend="rankwise")
    assert time.monotonic() - start < 10  # the timeout is 30 minutes
    assert not [name for name in os.listdir("/dev/shm") if "rankwise" in name]
    return raised.value.ranks, f"rank {victim} died" in str(raised.value)


@pytest.mark.parametrize(("stage", "victim"), list(zip(SET_UP_STAGES, (1, 0, 2, 1), strict=True)))
def test_a_rank_killed_during_set_up_is_named_soon_and_leaves_nothing(ranks, stage, victim):
    expected = [ranks.DIED if rank == victim else ([victim], True) for rank in range(3)]
    assert ranks.run(3, killed_during_set_up, stage, victim, backend=None, fresh=True) == expected


def segment_is_nameless():
    dist.barrier()
    tensor = rw.empty(1000)
    maps = Path("/proc/self/maps").read_text().splitlines()
    shared = [line for line in maps if " rw-s " in line and "/sem." not in line]  # a fork inherits semaphores
    assert len(shared) == 2 and all(line.endswith("(deleted)") for line in shared) and tensor.numel()
    return sum(region.size for region in psutil.Process().memory_maps(grouped=False) if "rankwise-" in region.path)


def test_shared_memory_is_small_and_has_no_name_that_sigkill_could_leave(ranks):
    assert max(ranks.run(4, segment_is_nameless, fresh=True)) <= 4 * (8 << 20)


def forked_workers():
    tensor = rw.empty(50_000).fill_(1)
    dist.all_reduce(tensor, async_op=True).wait()
    loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
    for _ in loader:
        dist.all_reduce(tensor)
    if (child := os.fork()) == 0:
        dist.group.WORLD.shutdown()  # as the child's exit handlers would
        os._exit(0)
    os.waitpid(child, 0)
    time.sleep(0.2 * dist.get_rank())  # long enough for rank 0 to look at rank 1's health
    dist.all_reduce(tensor)
    return tensor.unique().tolist()


def test_forked_children_do_no_harm(ranks):
    assert ranks.run(2, forked_workers, fresh=True) == [[64]] * 2


def child_calls(transport):
    group, rank = group_on(transport), dist.get_rank()
    total, message = torch.ones(1), torch.zeros(1)
    if rank == 0:
        pending = [dist.all_reduce(total, group=group, async_op=True), dist.irecv(message, 1, group)]
        if (child := os.fork()) == 0:
            attempts = [work.wait for work in pending] + [dist.new_group, partial(dist.barrier, group)]
            attempts += [partial(call, total * 100, 1, group) for call in (dist.send, dist.recv, dist.broadcast)]
            refused = 0
            try:
                for attempt in attempts:
                    with pytest.raises(rw.UnsupportedError, match="forked child"):
                        attempt()
                    refused += 1
                del group, pending, attempts, attempt
                dist.destroy_process_group()
            finally:
                os._exit(refused)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
        dist.barrier()
        assert all(work.wait() for work in pending) and message.item() == 5
    else:
        dist.barrier()
        dist.all_reduce(total, group=group)
        dist.send(message + 5, 0, group)
    assert total.item() == 2
    Case("all_reduce").check(group)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_forked_child_cannot_pass_as_the_rank(ranks, transport):
    ranks.run(2, child_calls, transport, fresh=True)


OBSTACLES = [
    ("os.memfd_create", {"side_effect": PermissionError(errno.EPERM, "denied by a filter")}, "denied by a filter"),
    ("os.posix_fallocate", {"side_effect": OSError(errno.ENOSPC, "no room")}, "no room"),
    ("os.open", {"side_effect": PermissionError(errno.EACCES, "cannot attach")}, "cannot attach"),
    ("platform.machine", {"return_value": "aarch64"}, "aarch64"),
    ("sys.platform", {"new": "darwin"}, "darwin"),
    ("rankwise.backend.shm.connect.load_kernels", {"side_effect": ImportError("no numba")}, "no numba"),
]


def obstructed():
    rank = dist.get_rank()
    for turn, (target, behaviour, reason) in enumerate(OBSTACLES):
        with mock.patch.object(logging.getLogger("rankwise"), "warning") as warning:
            for _ in range(1 if turn else 2):
                with mock.patch(target, **behaviour) if rank == turn % 3 else nullcontext():
                    group = dist.new_group()
                assert rw.transport(group) == "gloo"
                Case("all_reduce").check(group)
        said = [call.args[0] for call in warning.call_args_list]
        assert len(said) == (rank == 0) and all(f"rank {turn % 3}" in text and reason in text for text in said)


def test_all_ranks_fall_back_together_and_say_why_once(ranks):
    ranks.run(3, obstructed, fresh=True)


def slow_compile():
    def load_slowly():
        time.sleep(3.5 * dist.get_rank())
        return load_kernels()

    with mock.patch("rankwise.backend.shm.connect.load_kernels", load_slowly):
        return rw.transport(dist.new_group(timeout=timedelta(seconds=3)))


def test_compiling_does_not_count_against_the_timeout(ranks):
    assert ranks.run(2, slow_compile) == ["shared memory"] * 2


def test_the_kernel_cache_avoids_folders_that_others_can_write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    choose = partial(jit._cache_folder.__wrapped__, tmp_path)
    assert choose().parent == tmp_path / "home" / "rankwise"
    choose().parent.chmod(0o777)
    assert choose().parent == tmp_path / f"rankwise-{os.getuid()}"
    choose().parent.chmod(0o775)
    assert choose() is None
