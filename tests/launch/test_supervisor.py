import ipaddress
import multiprocessing
import os
import signal
import tempfile
import time

import psutil
import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.distributed import launch
from rankwise.distributed.launch import resources, world


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def listening_addresses():
    dist.all_reduce(torch.ones(1), group=dist.new_group(backend="gloo"))
    return gathered([connection.laddr.ip for connection in psutil.Process().net_connections()])


def test_ranks_listen_on_loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eth0")
    for addresses in launch.run(listening_addresses, ranks=2):
        assert addresses
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)


def threaded_product():
    return gathered((torch.get_num_threads(), (torch.ones(300, 300) @ torch.ones(300, 300)).exp2().isinf().all()))


def test_ranks_share_the_cores_even_after_the_parent_used_its_threads(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 5)
    before = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        torch.ones(1 << 20).exp()
        assert launch.run(threaded_product, ranks=2) == [(2, True)] * 2
    finally:
        torch.set_num_threads(before)


def test_a_containers_quota_limits_the_cores(monkeypatch):
    monkeypatch.setattr(resources, "cpu_quota", lambda: 0.5)
    assert resources.usable_cores() == 1


def fail_on_rank_1(how):
    dist.barrier()
    if dist.get_rank() == 1:
        if how == "raise":
            raise rw.InputError("the cause")
        os.kill(os.getpid(), signal.SIGKILL)
    if dist.get_rank() == 2:
        time.sleep(600)
    dist.barrier()


@pytest.mark.parametrize(
    ("how", "backend", "message"), [("raise", "gloo", "^the cause$"), ("die", "rankwise", "^rank 1 was killed by SIGK")]
)
def test_only_the_first_failure_is_shown_and_nothing_is_left(capfd, how, backend, message):
    load_kernels()
    capfd.readouterr()  # a first run says that it compiles
    before = psutil.Process().children()
    with pytest.raises(rw.RankwiseError, match=message):
        launch.run(fail_on_rank_1, how, ranks=3, backend=backend)
    assert psutil.Process().children() == before
    assert capfd.readouterr().err == ""


def wait_for_a_signal(started):
    stopped = []
    signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
    pids = gathered(os.getpid())
    if dist.get_rank() == 0:
        started.send(pids)
    while not stopped:
        time.sleep(0.01)
    return 7


def be_the_launcher(started, folder):
    tempfile.tempdir = str(folder)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    try:
        os._exit(launch.run(wait_for_a_signal, started, ranks=2, backend="gloo"))
    except KeyboardInterrupt:
        os._exit(130)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGTERM, 7), (signal.SIGINT, 130), (signal.SIGKILL, -9), (signal.SIGHUP, -1)]
)
def test_a_signal_to_the_launcher_ends_every_rank(tmp_path, number, status):
    receiver, started = multiprocessing.Pipe()
    launcher = multiprocessing.get_context("fork").Process(target=be_the_launcher, args=(started, tmp_path))
    launcher.start()
    assert receiver.poll(60)
    pids = receiver.recv()
    hung_up = pids if number == signal.SIGHUP else []  # A terminal that closes tells every process.
    for pid in (*hung_up, launcher.pid):
        os.kill(pid, number)
    launcher.join(60)
    deadline = time.monotonic() + 30
    while any(map(is_running, pids)) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert launcher.exitcode == status
    assert not any(map(is_running, pids))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 0}, "Cannot start 0"),
        ({"backend": "glue"}, "'glue' is unknown"),
        ({"device": "tpu"}, "Unknown device"),
        ({"timeout": 0}, "timeout"),
    ],
)
def test_bad_settings_are_refused_before_ranks_start(options, message):
    with pytest.raises(rw.InputError, match=message):
        launch.run(print, **{"ranks": 2} | options)


def test_a_launchers_ranks_keep_freed_memory_as_ours_do(monkeypatch):
    calls = []
    monkeypatch.setattr(launch, "find_job", lambda: launch.Job("torchrun", 0, 1, 0, None, None))
    monkeypatch.setattr(launch, "keep_freed_memory", lambda: calls.append("keep"))
    monkeypatch.setattr(world, "join", lambda *_: None)
    launch.run(calls.append, "run", ranks=None)
    assert calls == ["keep", "run"]


def test_ranks_must_match_the_launchers(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(rw.InputError, match=r"needs 2 ranks, but .* started 3"):
        launch.run(print, ranks=2)
