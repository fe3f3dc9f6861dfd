"""Across hosts too, every rank names the same culprit: for a mismatch, a death, a stall and a cut cable."""

import os
import signal
import socket
import threading
import time
from datetime import timedelta
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.process_group import ProcessGroupRankwise
from tests.backend.oracle import Case, group_on
from tests.backend.test_faults import MISMATCHES, NEVER, die_after, failure_of, never_time_out, ones
from tests.backend.test_lifecycle import python
from tests.internode.namespaces import cut_the_cable
from tests.internode.simulated_hosts import group_across

TWO_BY_TWO = (0, 0, 1, 1)


def mismatched_calls():
    for usual, odd, shown in MISMATCHES:
        group = group_across((0, 1, 1))
        error = failure_of(odd if dist.get_rank() == 2 else usual, group)
        assert isinstance(error, rw.MismatchError) and error.ranks == [2]
        assert shown in str(error) and all(f"rank {rank}: " in str(error) for rank in range(3))
        assert str(failure_of(dist.barrier, group)) == str(error)
        dist.destroy_process_group(group)


def test_mismatched_calls(ranks):
    ranks.run(3, mismatched_calls)


def mismatched_message():
    never_time_out()
    if dist.get_rank() == 2:
        return str(failure_of(dist.recv, ones(4), 1))
    if dist.get_rank() == 1:
        return str(failure_of(dist.send, ones(8), 2))
    return str(failure_of(dist.barrier))


def test_a_message_that_is_too_long(ranks, hosts):
    (message,) = set(hosts.run(ranks, TWO_BY_TWO, mismatched_message))
    assert "rank 1: send(count=8" in message and "rank 2: recv(count=4" in message


def keep_reducing():
    while True:
        tensor = torch.ones(1 << 20)
        dist.all_reduce(tensor)
        assert tensor.eq(4).all()


def killed_mid_collective(victim):
    never_time_out()
    dist.barrier()
    if dist.get_rank() == victim:
        die_after(0.1)
    error = failure_of(keep_reducing)
    return type(error), str(error)


@pytest.mark.parametrize(("placement", "victim"), [(TWO_BY_TWO, 0), (TWO_BY_TWO, 3), ((0, 0, 0, 1), 3)])
def test_a_killed_rank(ranks, hosts, placement, victim):
    message = f"rank {victim} died, so all_reduce(count=1048576, dtype=torch.float32, op=SUM) cannot finish."
    wanted = [ranks.DIED if rank == victim else (rw.DeadRankError, message) for rank in range(4)]
    assert hosts.run(ranks, placement, killed_mid_collective, victim) == wanted


def killed_during_messages():
    groups = [dist.new_group() for _ in range(3)]
    dist.barrier()
    if dist.get_rank() == 3:
        dist.isend(ones(1 << 26), 0, groups[0])
        die_after(0.005)  # most likely in mid-message, which Gloo does not notice
        time.sleep(60)

    def receive_twice():
        for _ in range(2):
            dist.recv(torch.empty(1 << 26, dtype=torch.float16), 3, groups[0])

    waits = [receive_twice, lambda: dist.recv(ones(), None, groups[1]), lambda: dist.recv(ones(), 3, groups[2])]
    error = failure_of(waits[dist.get_rank()])
    return type(error), error.ranks


def test_a_killed_rank_is_named_by_receives(ranks, hosts):
    assert hosts.run(ranks, (0, 0, 0, 1), killed_during_messages) == [(rw.DeadRankError, [3])] * 3 + [ranks.DIED]


def stalled_rank():
    group = dist.new_group()
    Case("broadcast", (7,)).check(group)
    dist.barrier()
    group.set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 3:
        dist.barrier()
    error = failure_of(dist.all_reduce, ones(), group=group)
    if dist.get_rank() != 3:
        dist.barrier()
    return type(error), error.ranks, "rank 3 is alive. Its last collective: broadcast(count=7" in str(error)


def test_a_stalled_rank_is_named_and_not_the_neighbour_that_waits_for_it(ranks, hosts):
    assert hosts.run(ranks, TWO_BY_TWO, stalled_rank) == [(rw.StalledRankError, [3], True)] * 4


def cut_cable():
    dist.barrier()
    dist.group.WORLD.set_timeout(timedelta(seconds=1))
    if dist.get_rank() == 0:
        threading.Timer(0.1, cut_the_cable).start()
    error = failure_of(keep_reducing)
    return type(error), error.ranks, "network link" in str(error)


def test_a_cut_cable(ranks, hosts):
    wanted = [(rw.StalledRankError, beyond, True) for beyond in ([2, 3], [2, 3], [0, 1], [0, 1])]
    assert hosts.run(ranks, TWO_BY_TWO, cut_cable) == wanted


def interrupted():
    never_time_out()
    if dist.get_rank() == 1:
        time.sleep(0.5)
        return str(failure_of(dist.recv, ones(), 0))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        dist.all_reduce(ones())
    return str(failure_of(dist.barrier))


def test_ctrl_c_stops_a_waiter_and_tells_its_peers(ranks, hosts):
    assert hosts.run(ranks, (0, 1), interrupted) == ["rank 0 was stopped by KeyboardInterrupt in all_reduce."] * 2


def leaves_early():
    never_time_out()
    if dist.get_rank() == 1:
        return None
    return str(failure_of(dist.barrier))


def test_a_rank_that_leaves_is_not_called_dead(ranks, hosts):
    message = "rank 1 exited or destroyed the group, so barrier() cannot finish."
    assert hosts.run(ranks, (0, 1, 0), leaves_early) == [message, None, message]


def error_after_polling():
    group = group_on("gloo")
    for _ in range(1000):
        assert not group.routes.cpu_transport.watchdog.find_killed()
    if dist.get_rank() == 0:
        group.routes.cpu_transport.watchdog.report(rw.CollectiveError("the error"))
    return str(failure_of(dist.barrier, group))


def test_looking_for_the_dead_often_does_not_hold_up_an_error(ranks):
    assert ranks.run(2, error_after_polling) == ["the error"] * 2


def wrong_interface():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    return str(failure_of(dist.new_group))


def test_ranks_that_cannot_reach_each_other_all_say_what_to_set(ranks, hosts):
    assert all("set GLOO_SOCKET_IFNAME" in message for message in hosts.run(ranks, (0, 1), wrong_interface))


def missing_interface():
    """A TCPStore, unlike a FileStore, can answer nothing else while Gloo waits on it."""
    rank, listener = dist.get_rank(), socket.create_server(("127.0.0.1", 0))
    dist.broadcast_object_list(address := list(listener.getsockname()))
    with listener:
        listening = None if rank else listener.detach()
    store = dist.TCPStore(*address, is_master=not rank, master_listen_fd=listening)
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="absent0" if rank else "lo"):
        error = failure_of(ProcessGroupRankwise, store, rank, [0, 1], NEVER)
    dist.barrier()
    return error.ranks, "GLOO_SOCKET_IFNAME is absent0" in str(error)


def test_a_rank_that_lacks_the_interface_is_named_by_all(ranks):
    assert ranks.run(2, missing_interface) == [([1], True)] * 2


def cycles():
    counts = []
    for _ in range(4):
        group = group_on("gloo")
        Case("all_reduce").check(group, async_op=True)
        dist.irecv(ones(), 1 - dist.get_rank(), group)
        dist.barrier()
        dist.destroy_process_group(group)
        del group
        dist.barrier()
        counts.append((psutil.Process().num_fds(), threading.active_count()))
    assert all(last <= first for first, last in zip(counts[0], counts[-1], strict=True)), counts


def test_destroying_a_group_leaves_no_descriptor_or_thread(ranks):
    ranks.run(2, cycles)


EXIT_WITHOUT_DESTROY = """
import sys, torch, torch.distributed as dist, rankwise
rank = int(sys.argv[1])
dist.init_process_group("rankwise", f"file://{sys.argv[2]}", rank=rank, world_size=2)
tensor = torch.full((1 << 21,), rank + 1.0)
dist.irecv(torch.empty(1), tag=1)
dist.all_reduce(tensor)
dist.recv(tensor, 0) if rank else dist.isend(tensor + 1, 1)
print(tensor.mean().item())
"""


def test_exit_without_destroy_is_clean_and_delivers_a_last_send(tmp_path):
    jobs = [python(EXIT_WITHOUT_DESTROY, rank, tmp_path / "store", RANKWISE_SHARED_MEMORY="0") for rank in (0, 1)]
    assert [job.communicate()[0].splitlines()[-1] for job in jobs] == ["3.0", "4.0"]
    assert [job.returncode for job in jobs] == [0, 0]
