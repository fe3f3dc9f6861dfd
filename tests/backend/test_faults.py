"""When ranks disagree, die or stall, every survivor names the same culprit."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from tests.backend.oracle import Case, all_gather_flat

NEVER = timedelta(hours=1)  # far past the pool's own limit, so that an error which waits for the timeout fails the test


def failure_of(call, *args, **kwargs):
    with pytest.raises(dist.DistBackendError) as raised:
        call(*args, **kwargs)
    return raised.value


def never_time_out():
    """For the default group. New groups have torch's 30 minutes."""
    dist.group.WORLD.set_timeout(NEVER)


def all_to_all(group, rows_to_first):
    dist.all_to_all_single(torch.empty(3), torch.ones(2 + rows_to_first), None, [rows_to_first, 1, 1], group)


def ones(count=4, dtype=torch.float16):
    return torch.ones(count, dtype=dtype)


# What the others call, what rank 2 calls, and what the message must show of it.
MISMATCHES = [
    (lambda g: dist.all_reduce(ones(), group=g), lambda g: dist.all_reduce(ones(5), group=g), "count=5"),
    (lambda g: dist.all_reduce(ones(), group=g), lambda g: dist.all_reduce(ones(1 << 21), group=g), "count=2097152"),
    (lambda g: dist.all_reduce(ones(), group=g), lambda g: dist.all_reduce(ones(0), group=g), "count=0"),
    (lambda g: dist.all_reduce(ones(), group=g), lambda g: dist.all_reduce(ones().bfloat16(), group=g), "bfloat16"),
    (lambda g: dist.all_reduce(ones(), group=g), lambda g: dist.all_reduce(ones(), dist.ReduceOp.MAX, g), "op=MAX"),
    (lambda g: dist.broadcast(ones(), 0, g), lambda g: dist.broadcast(ones(), 1, g), "root=1"),
    (lambda g: dist.broadcast(ones(), 0, g), lambda g: dist.broadcast(ones(3), 0, g), "broadcast(count=3"),
    (lambda g: dist.all_reduce(ones(), group=g), dist.barrier, "rank 2: barrier()"),
    (lambda g: all_gather_flat(ones(6), ones(2), g), lambda g: all_gather_flat(ones(9), ones(3), g), "count=3"),
    (dist.barrier, lambda g: dist.all_reduce(ones(), group=g, async_op=True).wait(), "rank 2: all_reduce"),
]


def mismatched_calls():
    never_time_out()
    for usual, odd, shown in MISMATCHES:
        group = dist.new_group()
        error = failure_of(odd if dist.get_rank() == 2 else usual, group)
        assert isinstance(error, rw.MismatchError) and error.ranks == [2]
        assert shown in str(error) and all(f"rank {rank}: " in str(error) for rank in range(3))
        assert str(failure_of(dist.barrier, group)) == str(error)
        assert str(failure_of(dist.send, ones(), (dist.get_rank() + 1) % 3, group)) == str(error)
        dist.destroy_process_group(group)
    error = failure_of(all_to_all, None, 2 if dist.get_rank() == 2 else 1)
    assert "rank 2 sends 2 elements to rank 0, which expects 1" in str(error)


def test_every_rank_lists_mismatched_calls(ranks):
    ranks.run(3, mismatched_calls)


def mismatched_message():
    group = dist.new_group([1, 2])
    if dist.get_rank() == 1:
        dist.send(ones(4), 2, group)
        return str(failure_of(dist.recv, ones(), 2, group))
    return dist.get_rank() and str(failure_of(dist.recv, ones(8), 1, group))


def test_a_mismatched_message_names_world_ranks(ranks):
    _, sender, receiver = ranks.run(3, mismatched_message)
    assert sender == receiver
    assert "rank 1: send(count=4" in sender and "rank 2: recv(count=8" in sender


def die_after(seconds):
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGKILL)).start()


def killed_mid_collective(victim):
    never_time_out()
    dist.barrier()
    if dist.get_rank() == victim:
        die_after(0.1)

    def keep_reducing():
        while True:
            tensor = torch.ones(1 << 20)
            dist.all_reduce(tensor)
            assert tensor.eq(4).all()

    error = failure_of(keep_reducing)
    dist.destroy_process_group()
    return type(error), error.ranks, f"rank {victim} died" in str(error)


@pytest.mark.parametrize("victim", [2, 0])
def test_a_killed_rank_is_named_though_it_is_not_reaped(ranks, victim):
    expected = [ranks.DIED if rank == victim else (rw.DeadRankError, [victim], True) for rank in range(4)]
    assert ranks.run(4, killed_mid_collective, victim, fresh=True) == expected


def killed_during_messages():
    never_time_out()
    groups = [dist.new_group() for _ in range(4)]
    dist.barrier()
    if dist.get_rank() == 2:
        die_after(0)
        time.sleep(60)
    if dist.get_rank() == 1:
        errors = [failure_of(dist.recv, ones(), 2, groups[0]), failure_of(dist.send, ones(1 << 22), 2, groups[1])]
        polled = dist.irecv(ones(), 2, groups[2])
        while not polled.is_completed():
            time.sleep(0.01)
        errors.append(failure_of(polled.wait))
    else:  # the first of these waits for a live rank, which waits for the dead one
        errors = [failure_of(dist.recv, ones(), 1, groups[0]), failure_of(dist.recv, ones(), None, groups[3])]
    with pytest.raises(RuntimeError, match="rank 2 died"):
        dist.all_reduce(ones(), async_op=True).get_future().wait()
    errors.append(failure_of(dist.new_group))
    return {rank for error in errors for rank in error.ranks}


def test_a_killed_rank_is_named_by_sends_receives_and_futures(ranks):
    assert ranks.run(3, killed_during_messages, fresh=True) == [{2}, {2}, ranks.DIED]


def stalled_rank():
    groups = [dist.new_group(timeout=NEVER) for _ in range(3)]
    for group in groups[:2]:
        Case("broadcast", (7,)).check(group)
        group.set_timeout(timedelta(seconds=0.3))
    if dist.get_rank() != 2:
        errors = [failure_of(dist.barrier, groups[0]), failure_of(dist.recv, ones(), 2, groups[1])]
        for error in errors:
            assert isinstance(error, rw.StalledRankError) and error.ranks == [2]
            assert "after 0.3 s" in str(error)
            assert "rank 2 is alive. Its last collective: broadcast(count=7" in str(error)
        work = dist.barrier(groups[2], async_op=True)
        assert 2 in failure_of(work.wait, timedelta(seconds=0.3)).ranks
    dist.barrier()
    if dist.get_rank() == 2:
        assert failure_of(dist.barrier, groups[0]).ranks == [2]  # the latecomer must not succeed alone
        work = dist.barrier(groups[2], async_op=True)
    work.wait()


def test_a_stalled_rank_is_named_with_its_last_call(ranks):
    ranks.run(3, stalled_rank)


def absent_at_set_up():
    if dist.get_rank() == 0:
        return failure_of(dist.new_group, timeout=timedelta(seconds=0.2)).ranks
    return None


def test_a_rank_that_never_joins_is_named(ranks):
    assert ranks.run(2, absent_at_set_up) == [[1], None]


def late_rank():
    if dist.get_rank() == 1:
        time.sleep(1)
        dist.barrier()
        time.sleep(1)
        dist.send(ones(), 0)
        return []
    used = []
    for wait in (dist.barrier, lambda: dist.recv(ones(), 1)):
        start = time.process_time()
        wait()
        used.append(time.process_time() - start)
    return used


def test_a_waiter_uses_under_five_percent_of_a_core(ranks):
    assert max(ranks.run(2, late_rank)[0]) < 0.05


def interrupted():
    groups = [dist.new_group() for _ in range(3)]
    waits = [
        lambda: dist.all_reduce(ones(), group=groups[0]),
        lambda: dist.recv(ones(), 1, groups[1]),
        lambda: dist.barrier(groups[2], async_op=True).wait(),
    ]
    if dist.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        for wait in waits:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                wait()
    dist.barrier()
    return str(failure_of(dist.barrier, groups[0]))


def test_ctrl_c_stops_a_waiter_and_tells_its_peers(ranks):
    assert ranks.run(2, interrupted, fresh=True) == ["rank 0 was stopped by KeyboardInterrupt in all_reduce."] * 2


def raising_rank():
    never_time_out()
    if dist.get_rank() == 1:
        return failure_of(dist.recv, ones(), 0, tag=5).ranks
    with pytest.raises(ZeroDivisionError):
        try:
            dist.all_reduce(ones(), async_op=True)
            dist.isend(ones(1 << 22), 1)
            dist.irecv(ones(), 1)
            raise ZeroDivisionError
        finally:
            dist.destroy_process_group()
    return None


def test_teardown_after_an_exception_waits_for_nobody(ranks):
    assert ranks.run(2, raising_rank, fresh=True) == [None, [0]]
