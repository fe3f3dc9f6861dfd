"""Sends and receives: tags, any source, polling, and progress while nobody waits."""

import random
import time

import pytest
import torch
import torch.distributed as dist

from tests.backend.oracle import TRANSPORTS, group_on, values

on_both_transports = pytest.mark.parametrize("transport", TRANSPORTS)
LARGE = 4 << 20  # float32 elements: 16 MiB, far more than a ring holds


def message(sender, length, tag=0):
    return torch.arange(length, dtype=torch.float32) + 3 * sender + tag


def ping_pong(transport):
    group, rank = group_on(transport), dist.get_rank()
    for seed, shape in enumerate([(), (0,), (1,), (15,), (8191,), (131_073,), (131_056,), (0,), (300_001,)]):
        sent = values(seed, shape, (torch.float32, torch.complex64, torch.bfloat16, torch.bool)[seed % 4])
        if rank == seed % 2:
            dist.send(sent, 1 - rank, group)
        else:
            got = torch.ones_like(sent)
            assert dist.recv(got, 1 - rank, group) == 1 - rank
            assert torch.equal(got, sent)


@on_both_transports
def test_every_length(ranks, transport):
    ranks.run(2, ping_pong, transport)


def both_send_first(transport):
    group, rank = group_on(transport), dist.get_rank()
    lengths = {1: LARGE, 2: 5, 3: LARGE // 8, 4: 0}
    sends = [dist.isend(message(rank, length, tag), 1 - rank, group, tag) for tag, length in lengths.items()]
    for tag in (3, 4, 1, 2):
        got = torch.empty(lengths[tag])
        dist.recv(got, 1 - rank, group, tag)
        assert torch.equal(got, message(1 - rank, lengths[tag], tag))
    for send in sends:
        send.wait()


@on_both_transports
def test_both_may_send_before_either_receives_and_tags_may_cross(ranks, transport):
    ranks.run(2, both_send_first, transport)


def bursts():
    """Either rank may own both bounce buffers, and a receive is posted after, during or before its send."""
    rank, script, whim = dist.get_rank(), random.Random(0), random.Random(dist.get_rank())
    for turn in range(300):
        lengths = [
            [script.choice((3, 1025, 30_001, 65_536, 100_000)) for _ in range(script.randrange(4))] for _ in "01"
        ]
        sent = [message(rank, length, 7 * turn + index) for index, length in enumerate(lengths[rank])]
        got = [torch.empty(length) for length in lengths[1 - rank]]
        sides = [[(dist.isend, tensor) for tensor in sent], [(dist.irecv, tensor) for tensor in got]]
        whim.shuffle(sides)
        for work in [start(tensor, 1 - rank) for side in sides for start, tensor in side]:
            work.wait()
        for index, tensor in enumerate(got):
            assert torch.equal(tensor, message(1 - rank, len(tensor), 7 * turn + index))


def test_random_bursts_in_both_directions_keep_their_order_and_bytes(ranks):
    ranks.run(2, bursts)


def long_exchanges():
    """Messages of many fragments cross, with unequal lengths, at odd addresses, and with one rank late."""
    rank, script = dist.get_rank(), random.Random(0)
    for turn in range(40):
        lengths = [script.choice((65_537, 131_072, 262_144, 400_001, 1_000_003)) for _ in "01"]
        offset, late = script.choice((0, 0, 1)), script.randrange(4)
        sent, got = message(rank, lengths[rank], turn), torch.zeros(offset + lengths[1 - rank] + 1)
        time.sleep(0.002 * (rank == late))
        for work in [dist.isend(sent, 1 - rank), dist.irecv(got[offset:-1], 1 - rank)][:: script.choice((1, -1))]:
            work.wait()
        assert torch.equal(got[offset:-1], message(1 - rank, lengths[1 - rank], turn)) and got[-1] == 0


def test_long_messages_that_cross_keep_their_bytes(ranks):
    ranks.run(2, long_exchanges)


def any_source(transport):
    group, rank = group_on(transport), dist.get_rank()
    if rank:
        dist.send(message(rank, 200_000), 0, group, tag=9)
        return None
    got, senders = torch.empty(200_000), []
    for _ in range(2):
        senders.append(dist.recv(got, group=group, tag=9))
        assert torch.equal(got, message(senders[-1], 200_000))
    return sorted(senders)


@on_both_transports
def test_any_source(ranks, transport):
    assert ranks.run(3, any_source, transport)[0] == [1, 2]


def polled_ring(transport):
    group, rank, size = group_on(transport), dist.get_rank(), dist.get_world_size()
    sent, whole = message(rank, 600_000).view(2, -1).t(), torch.zeros(300_000, 3)
    operations = [
        dist.P2POp(dist.isend, sent, (rank + 1) % size, group),
        dist.P2POp(dist.irecv, whole[:, ::2], (rank - 1) % size, group),
    ]
    works = dist.batch_isend_irecv(operations)
    while not all(work.is_completed() for work in works):
        time.sleep(0.001)
    assert torch.equal(whole[:, ::2], message((rank - 1) % size, 600_000).view(2, -1).t())
    assert not whole[:, 1].any()


@on_both_transports
def test_polling_a_batch_of_strided_tensors(ranks, transport):
    ranks.run(3, polled_ring, transport)


def unattended(transport):
    group, got = group_on(transport), torch.empty(LARGE)
    if dist.get_rank() == 0:
        dist.send(message(0, LARGE), 1, group)
        dist.barrier(group)
        dist.isend(message(0, LARGE, 1), 1, group)
        dist.destroy_process_group(group)
        return
    future = dist.irecv(got, 0, group).get_future()
    dist.barrier(group)  # rank 0 gets here only once its send is done
    assert torch.equal(future.wait()[0], message(0, LARGE))
    time.sleep(0.2)
    dist.recv(got, 0, group)
    assert torch.equal(got, message(0, LARGE, 1))


@on_both_transports
def test_transfers_finish_though_nobody_waits_for_them(ranks, transport):
    ranks.run(2, unattended, transport)
