"""Time spent paused counts against no timeout, and a signal handler cannot corrupt the call that it interrupts."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.rendezvous import Rendezvous
from tests.backend.oracle import TRANSPORTS, group_on

TIMEOUT = timedelta(seconds=2)


def first_process():
    process = torch.tensor(os.getpid())
    dist.broadcast(process, 0)
    return int(process)


def paused():
    rank, waiter = dist.get_rank(), first_process()
    groups = [group_on(transport) for transport in TRANSPORTS]
    patient, store = dist.new_group(), dist.PrefixStore("paused", dist.group.WORLD.get_group_store())
    for group in groups:
        group.set_timeout(TIMEOUT)
    totals = torch.ones(5, 1)
    message = dist.send if rank else dist.recv
    waits = [lambda i=i: dist.all_reduce(totals[i], group=groups[i]) for i in range(2)]
    waits += [lambda i=i: message(totals[2 + i].mul_(2 * rank), 1 - rank, groups[i]) for i in range(2)]
    waits += [lambda: dist.all_reduce(totals[4], group=patient, async_op=True).wait(TIMEOUT)]
    waits += [lambda: Rendezvous(store, rank, [0, 1], TIMEOUT)]
    dist.barrier()
    if rank == 1:  # as if it had been paused too, while it computed
        time.sleep(0.2)
        os.kill(waiter, signal.SIGSTOP)
        time.sleep(TIMEOUT.seconds)
        os.kill(waiter, signal.SIGCONT)
        time.sleep(0.3)
    with ThreadPoolExecutor(len(waits)) as threads:
        list(threads.map(lambda wait: wait(), waits))
    return totals.flatten().tolist()


def test_a_job_paused_past_its_timeout_goes_on(ranks):
    assert ranks.run(2, paused) == [[2] * 5] * 2


def timeout_set_through_torch():
    for transport in TRANSPORTS:
        group = group_on(transport)
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=0.2), group)
        if dist.get_rank() == 0:
            with pytest.raises(rw.StalledRankError, match=r"after 0\.2 s"):
                dist.barrier(group)
        dist.barrier()


def test_torchs_own_way_to_change_a_timeout_works(ranks):
    ranks.run(2, timeout_set_through_torch)


def handler_calls_a_collective():
    for transport in TRANSPORTS:
        group = group_on(transport)
        if dist.get_rank() == 0:
            signal.signal(signal.SIGALRM, lambda *_, group=group: dist.all_reduce(torch.full((1,), 9.0), group=group))
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            with pytest.raises(rw.CollectiveError, match="signal handler"):
                dist.all_reduce(torch.ones(1), group=group)
        dist.barrier()


def test_a_collective_from_a_handler_that_interrupts_another_is_refused(ranks):
    ranks.run(2, handler_calls_a_collective, fresh=True)
