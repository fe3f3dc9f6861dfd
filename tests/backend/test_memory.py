"""`rw.empty` and `empty_shared`, under any default group."""

import errno
import gc
import io
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.memory import empty_shared
from tests.backend.oracle import Arena, Case, all_gather_flat


def mapped_regions():
    """How many there are. Each is mapped twice: shared, and privately for forked children."""
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if "memfd:rankwise" in line]
    return len({line.split()[5] for line in lines})


def own_and_shared():
    gc.collect()  # the groups of earlier tests
    rank, before = dist.get_rank(), (mapped_regions(), len(os.listdir("/proc/self/fd")))
    own = rw.empty((rank + 1, 5000), dtype=torch.bfloat16).fill_(rank)
    shared = empty_shared((2, 3), dtype=torch.int64)
    assert rw.empty(0).shape == (0,)
    shared[rank] += rank + 1
    dist.barrier()
    assert own.shape == (rank + 1, 5000) and own.eq(rank).all()
    assert shared.tolist() == [[1] * 3, [2] * 3]
    torch.save(own, saved := io.BytesIO())
    assert saved.tell() < own.nbytes + 2000
    assert (mapped_regions(), len(os.listdir("/proc/self/fd"))) == (before[0] + 2, before[1])
    del own, shared
    assert mapped_regions() == before[0]


@pytest.mark.parametrize("backend", ["rankwise", "gloo"])
def test_memory_is_mapped_while_it_is_used(ranks, backend):
    ranks.run(2, own_and_shared, backend=backend)


def large_tensors():
    before, rank = mapped_regions(), dist.get_rank()
    own, shared = rw.empty(3_000_001).fill_(rank + 1), empty_shared((2, 2_000_001))
    shared[rank] += own[:2_000_001]
    dist.all_reduce(own)
    assert own.eq(3).all() and shared[0].eq(1).all() and shared[1].eq(2).all()
    assert empty_shared(1 << 44) is None
    dist.all_reduce(own.share_memory_())  # which moves it
    assert own.eq(6).all()
    del own, shared
    assert mapped_regions() <= before


def test_large_tensors_are_shared_and_given_back(ranks):
    ranks.run(2, large_tensors)


def subgroup_of_gloo():
    arena = Arena(1 << 20)
    group = dist.new_group([2, 0], backend="rankwise")
    if dist.get_rank() != 1:
        assert (rw.transport(), rw.transport(group)) == ("gloo", "shared memory")
        Case("all_reduce", (50_000,)).check(group, arena)
        Case("all_gather", (50_000,)).check(group, Arena(1 << 20, group))


def test_a_subgroup_uses_memory_made_on_a_gloo_world(ranks):
    ranks.run(3, subgroup_of_gloo, backend="gloo")


def gathered_into_shared_outputs():
    rank, size, length = dist.get_rank(), dist.get_world_size(), 70_001
    plain, shared = torch.empty(size + 1, length), rw.empty((size + 1, length))
    for turn, (outputs, inputs, row) in enumerate(
        [
            (shared, plain, size),
            (shared, shared, rank),  # in place
            (shared, shared, 0),  # where another rank's part goes
            (plain, shared, size),
            (shared, plain, size) if rank else (plain, shared, size),  # one region, but on different sides
        ]
    ):
        inputs[row] = torch.arange(length) + rank + turn
        all_gather_flat(outputs[:size].view(-1), inputs[row])
        assert torch.equal(outputs[:size], torch.arange(length) + torch.arange(size)[:, None] + float(turn)), turn


def test_all_gather_is_exact_whichever_side_is_shared(ranks):
    ranks.run(3, gathered_into_shared_outputs)


def out_of_memory():
    for unlucky in range(2):
        refusal = OSError(errno.ENOSPC, "no space") if dist.get_rank() == unlucky else None
        with mock.patch("os.posix_fallocate", side_effect=refusal):
            assert empty_shared(100) is None
            plain = rw.empty(100_000).fill_(1)
        assert not hasattr(plain.untyped_storage(), "rankwise_region")
        dist.all_reduce(plain)
        assert plain.eq(2).all()


def test_all_ranks_get_plain_memory_if_one_cannot_share(ranks):
    ranks.run(2, out_of_memory)


def test_one_process_needs_no_group():
    assert rw.empty((2, 3), dtype=torch.int8).shape == (2, 3)
    assert empty_shared(2).tolist() == [0, 0]


def streamed_outputs():
    arena, state = Arena(60 << 20), dist.group.WORLD.routes.cpu_transport._channels[0]._record
    for place, length, streams in ((torch.clone, 2_100_003, 1), (arena, 2_100_000, 1), (torch.clone, 100_000, 0)):
        for collective in ("reduce_scatter", "all_gather", "broadcast"):
            before = state.copy()
            Case(collective, (length,)).check(place=place)
            assert state["streamed_calls"] - before["streamed_calls"] == streams, collective
            assert (state["round"] == before["round"]) == (place is arena), collective  # in place, nothing is staged


def test_outputs_written_with_nontemporal_stores_are_exact(ranks):
    ranks.run(2, streamed_outputs)
