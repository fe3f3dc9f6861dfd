"""Collectives that a future's callback calls are in one order on all ranks, whatever their timing."""

import time

import torch
import torch.distributed as dist


def attach_late(future_first):
    """Rank 1 starts late, so its work is over when it attaches the callback, and rank 0's would not be."""
    rank = dist.get_rank()
    first, second, third = (torch.full((2,), value) for value in (1.0, 10.0, 100.0))
    time.sleep(0.2 * rank)
    work = dist.all_reduce(first, async_op=True)
    future = work.get_future() if future_first else None
    later = dist.all_reduce(second, async_op=True)
    if rank:
        work.wait()
    (future or work.get_future()).then(lambda _: dist.all_reduce(third)).wait()
    later.wait()
    return [int(tensor[0]) for tensor in (first, second, third)]


def attach_late_both_ways():
    return attach_late(True), attach_late(False)


def test_a_callback_that_is_attached_after_a_later_call(ranks):
    assert ranks.run(2, attach_late_both_ways) == [([2, 20, 200],) * 2] * 2
