"""The protocol under pressure. The long form: `RANKWISE_SOAK=100000 pytest tests/backend/test_races.py --timeout 0`"""

import os
import random
import signal
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from rankwise.backend.calls import Kind, make_call
from rankwise.backend.shm.kernels.records import HEADER, LINE
from tests.backend.oracle import COLLECTIVES, Arena, Case, values

OPERATIONS = int(os.environ.get("RANKWISE_SOAK", 2000))
SUBGROUPS = ([0, 1, 2, 3], [0, 1, 2, 3], [0, 1], [1, 2, 3], [0, 3], [0, 2, 3])


def pass_message(group, sender, receiver, case, place):
    sent = values(case.seed, case.shape, case.dtype)
    if dist.get_rank() == sender:
        return dist.isend(place(sent), receiver, group, tag=case.seed).wait
    got = place(torch.zeros_like(sent))
    work = dist.irecv(got, sender, group, tag=case.seed)

    def check():
        work.wait()
        assert torch.equal(got, sent), case

    return check


def soak(operations):
    rank, groups, arena = dist.get_rank(), [dist.new_group(members) for members in SUBGROUPS], Arena(64 << 20)
    script, local, unchecked = random.Random(0), random.Random(rank), []
    for seed in range(operations):
        index = script.randrange(len(SUBGROUPS))
        members, group = SUBGROUPS[index], groups[index]
        case = Case(
            collective=script.choice((*COLLECTIVES, "message")),
            shape=(int(2 ** script.uniform(0, 18.5 if script.random() < 0.03 else 13)) - 1,),
            dtype=script.choice((torch.float32, torch.bfloat16, torch.int64)),
            op=script.choice(("SUM", "MAX")),
            root=script.randrange(len(members)),
            seed=seed,
        )
        pair, shared = script.sample(members, 2), script.random() < 0.4
        place = arena if shared and local.random() < 0.9 else torch.clone
        if local.random() < 0.01:
            time.sleep(local.random() / 500)
        if case.collective == "message" and rank in pair:
            unchecked.append(pass_message(group, *pair, case, place))
        elif case.collective != "message" and rank in members:
            unchecked.append(case.start(group, place, async_op=local.random() < 0.3))
        while len(unchecked) > local.randrange(3):
            unchecked.pop(0)()
    for check in unchecked:
        check()


def soak_with_interruptions(operations):
    """A timer's signal cuts sleeps short and pauses the rank at arbitrary points."""
    signal.signal(signal.SIGALRM, lambda *_: time.sleep(0.0002))
    signal.setitimer(signal.ITIMER_REAL, 0.003, 0.003)
    try:
        soak(operations)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def test_random_operations_over_overlapping_subgroups_are_exact(ranks):
    ranks.run(4, soak_with_interruptions, OPERATIONS, timeout=60 + OPERATIONS // 50)


def large_counters():
    shared_memory = dist.group.WORLD.routes.cpu_transport
    segment, control = shared_memory.watchdog.status.segment, dist.new_group()
    for start in (2**31 - 50, 2**32 - 50):
        shared_memory._channels[0]._record[["phase", "round"]] = (start, start)
        for slot in range(2):
            segment.view(segment.control_block(segment.rank, 0) + slot * LINE, HEADER)["phase"] = start
        segment.view(segment.channel_futex(0), HEADER)["phase"] = start + 45  # the futex's wake count
        dist.barrier(control)
        for seed in range(100):
            time.sleep(0.001 * (seed % 10 == dist.get_rank()))
            Case(COLLECTIVES[seed % len(COLLECTIVES)], seed=seed).check()
        dist.barrier(control)


def test_counters_pass_32_bits(ranks):
    ranks.run(3, large_counters)


def sizes_past_32_bits():
    """Only headers are compared, so the tensors need no memory."""
    count = 2**33 + 2**32 * dist.get_rank()
    whole, part = torch.empty(2 * count, device="meta"), torch.empty(count, device="meta")
    for kind, output in ((Kind.ALL_REDUCE, part), (Kind.ALL_GATHER, whole)):
        with pytest.raises(dist.DistBackendError, match=f"(?s)count={2**33}.*count={2**33 + 2**32}"):
            dist.new_group().routes.cpu_transport.agree(make_call(kind, torch.float32), output, part)


def test_sizes_that_differ_only_above_32_bits_are_told_apart(ranks):
    ranks.run(2, sizes_past_32_bits)


def several_threads():
    with mock.patch("os.sched_getaffinity", return_value=range(64)), mock.patch("torch.get_num_threads", lambda: 3):
        group = dist.new_group()
    arena = Arena(40 << 20)
    for place in (torch.clone, arena, arena if dist.get_rank() else torch.clone):
        for collective in ("all_reduce", "reduce", "broadcast", "reduce_scatter", "all_gather_list", "all_to_all"):
            Case(collective, (1_100_003,), root=1).check(group, place, async_op=collective == "broadcast")
    assert all(channel._record["sequence"] == 18 for channel in group.routes.cpu_transport._channels[1:3])

    with pytest.raises(dist.DistBackendError, match="count=5"):
        dist.all_reduce(torch.ones(5 if dist.get_rank() else 1 << 21), group=group)


def test_large_calls_are_split_over_channels(ranks):
    ranks.run(2, several_threads)


def on_one_core():
    allowed, rank = os.sched_getaffinity(0), dist.get_rank()
    with (
        mock.patch("os.sched_getaffinity", return_value=range(64)),
        mock.patch.object(dist.group.WORLD, "oversubscribed", 0),
    ):
        group = dist.new_group()

    def message():
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, group)

    moves = []
    os.sched_setaffinity(0, {min(allowed)})
    try:
        for call in (lambda: dist.barrier(group), message):
            with mock.patch("os.sched_setaffinity") as set_affinity:
                time.sleep(0.1 * rank)
                call()
            moves.append([move.args[1] for move in set_affinity.call_args_list])
    finally:
        os.sched_setaffinity(0, allowed)
    return moves, min(allowed)


def test_a_rank_leaves_the_core_of_its_peer_and_keeps_its_affinity(ranks):
    (first, core), (second, _) = ranks.run(2, on_one_core)
    for call in range(2):
        assert (first[call] + second[call])[:2] == [set(), {core}]
