"""The fast path reads torch's own structures. It must work on this torch, and decline all that it cannot do rightly."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.shm import fastpath
from rankwise.backend.shm.kernels import torch_abi
from tests.backend.oracle import COLLECTIVES, Arena, Case, reduce_scatter_flat


def plain_calls():
    arena = Arena(4 << 20)
    with mock.patch.object(dist.group.WORLD.routes, "start", side_effect=AssertionError("took the general path")):
        for collective in COLLECTIVES:
            Case(collective, (5,), torch.int16, "MAX", root=1).check()
            Case(collective, (20_000,), torch.bfloat16, "AVG").check(place=arena)


def test_plain_blocking_calls_take_it(ranks):
    ranks.run(2, plain_calls)


def unusual_tensors():
    one = torch.ones(3)
    for tensor, total in [(torch._neg_view(one.clone()), -2), (torch.nn.Parameter(one.clone()), 2)]:
        dist.all_reduce(tensor if dist.get_rank() else (plain := tensor.detach().resolve_neg().clone()))
        assert (tensor if dist.get_rank() else plain).tolist() == [total] * 3
    summed = torch.empty(1, dtype=torch.complex64)
    reduce_scatter_flat(summed, torch.full((2,), 1 + 2j).conj())
    assert summed.item() == 2 - 4j
    with pytest.raises(rw.InputError, match="one dtype"):
        dist.group.WORLD.allgather([[one.clone(), one.int()]], [one], blocking(dist.distributed_c10d.AllgatherOptions))


def freed_storage():
    whole = torch.ones(1000)
    view = whole[100:]
    whole.untyped_storage().resize_(0)
    for call in (dist.all_reduce, partial(dist.send, dst=1 - dist.get_rank())):
        with pytest.raises(rw.InputError, match="storage was freed"):
            call(view)


def test_a_view_of_freed_storage_is_refused(ranks):
    ranks.run(2, freed_storage)


def blocking(make_options):
    options = make_options()
    options.asyncOp = False
    return options


def test_it_declines_unusual_tensors(ranks):
    ranks.run(2, unusual_tensors)


def unknown_torch():
    with mock.patch.object(torch_abi, "_IS_NEG", "no_such_function"):
        arrays = torch_abi.probe_abi.__wrapped__(fastpath.region_of)
    assert arrays == ()
    with mock.patch.object(torch_abi, "probe_abi", (lambda _: arrays) if dist.get_rank() else torch_abi.probe_abi):
        group = dist.new_group()
    for collective in COLLECTIVES:
        Case(collective, (20_000,)).check(group)


def test_a_rank_without_it_works_with_one_that_has_it(ranks):
    ranks.run(2, unknown_torch)


def plain_messages():
    routes, rank = dist.group.WORLD.routes, dist.get_rank()
    sent, got = torch.arange(20_000.0), torch.empty(20_000)
    refusal = mock.Mock(side_effect=AssertionError("took the general path"))
    with mock.patch.multiple(routes, send=refusal, recv=refusal):
        dist.send(sent + rank, 1 - rank, tag=3)
        dist.barrier()
        work = dist.irecv(got, 1 - rank, tag=3)
    assert work.is_completed() and work.source_rank() == 1 - rank and work.get_future().wait()[0] is got
    assert torch.equal(got, sent + 1 - rank)


def test_plain_messages_take_it_when_the_rank_has_none_pending(ranks):
    ranks.run(2, plain_messages)
