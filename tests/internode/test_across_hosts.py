"""Collectives on groups that span hosts: right values, the same bits everywhere, and each byte on the wire once."""

from itertools import product
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.gloo import COLLECTIVE_TAG, Connections
from rankwise.backend.internode import hierarchical
from tests.backend import oracle
from tests.backend.oracle import COLLECTIVES, REDUCTIONS, Case, combined
from tests.internode.simulated_hosts import group_across
from tests.internode.traffic import bytes_for, calls_on


def host_by_host(placement):
    """The order of arithmetic across hosts: each host's ranks, and then the hosts."""

    def combine(op, terms):
        dtype = terms[0].dtype
        if op == "AVG" and not dtype.is_floating_point:
            return combined(op, terms)
        if dtype == torch.float16:
            return combine(op, [term.float() for term in terms]).half()
        step = "SUM" if op == "AVG" else op
        by_host = [[term for term, its in zip(terms, placement, strict=True) if its == host] for host in set(placement)]
        partials = [combined(step, each) for each in by_host]
        if op != "AVG":
            return combined(op, partials)
        return (combined("SUM", [partial.float() for partial in partials]) / len(terms)).to(dtype)

    def outermost(op, terms):
        with mock.patch.object(oracle, "combined", combined):  # it calls itself
            return combine(op, terms)

    return mock.patch.object(oracle, "combined", outermost)


def every_collective(placement, group=None):
    size = len(placement)
    assert rw.transport(group) == "shared memory + gloo"
    small_pieces = mock.patch.multiple(
        hierarchical, _TERMS_BYTES=4096, _SMALLEST_TERM_BYTES=0, _SCATTERED_BROADCAST_BYTES=99, _SMALL_BYTES=300
    )
    with host_by_host(placement), small_pieces:
        for seed, (collective, length) in enumerate(product(COLLECTIVES, (0, 1, 1031))):
            Case(collective, (length,), root=seed // 3 % size, seed=seed).check(group, async_op=seed % 2 == 0)
        for root in range(size):
            Case("broadcast", (1031,), root=root).check(group)
        dtypes = (torch.float32, torch.bfloat16, torch.float16, torch.int8)
        for seed, (dtype, op) in enumerate(product(dtypes, ("SUM", "AVG", "MAX"))):
            Case(REDUCTIONS[seed % len(REDUCTIONS)], (33,), dtype, op, seed % size, seed).check(group)
    for collective in ("all_reduce", "reduce_scatter", "all_gather"):
        Case(collective, (600_001,), torch.int32).check(group)
    dist.barrier(group)


@pytest.mark.parametrize("placement", [(0, 0, 1, 1), (0, 1, 1, 1)])
def test_every_collective_in_namespaces(ranks, hosts, placement):
    hosts.run(ranks, placement, every_collective, placement)


def three_uneven_hosts(placement):
    group, rank, size = group_across(placement), dist.get_rank(), len(placement)
    every_collective(placement, group)

    largest = torch.full((3,), 60000.0, dtype=torch.float16)
    dist.all_reduce(largest, dist.ReduceOp.AVG, group)
    assert largest.eq(60000).all()
    for length in (3, 100_000):  # two ranks of one host have each sign, so both hosts' sums are beyond fp16
        cancelling = torch.full((length,), (60000, -60000, 60000, 0, -60000, 0)[rank], dtype=torch.float16)
        dist.all_reduce(cancelling, group=group)
        assert not cancelling.any()

    parts = [torch.arange(100 * (peer % 3)) + peer for peer in range(size)]
    got = [torch.empty_like(part) for part in parts]
    dist.all_gather(got, parts[rank], group)
    assert all(map(torch.equal, got, parts))
    dist.reduce_scatter(got[rank], got, group=group)
    assert torch.equal(got[rank], parts[rank] * size)


def test_three_uneven_hosts_with_interleaved_ranks(ranks):
    placement = (0, 1, 0, 2, 1, 0)
    ranks.run(len(placement), three_uneven_hosts, placement)


def messages_sent(placement):
    group, counts = group_across(placement), []
    for collective in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "reduce"):
        with mock.patch.object(Connections, "send", autospec=True, side_effect=Connections.send) as send:
            Case(collective, (5,), torch.int32, root=3).check(group)
        counts.append(sum(call.args[3] == COLLECTIVE_TAG for call in send.call_args_list))
    return max(counts)


def test_headers_and_small_messages_take_log_rounds(ranks):
    placement = (0, 1, 2, 3, 4, 5, 6, 6)
    assert ranks.run(8, messages_sent, placement) == [3 + 3] * 7 + [0]


def subgroups():
    rank = dist.get_rank()
    near, far = (dist.new_subgroups_by_enumeration(pairs)[0] for pairs in ([[0, 1], [2, 3]], [[0, 2], [1, 3]]))
    for group, collective in product((near, far), ("all_reduce", "all_to_all")):
        Case(collective).check(group)
    tensor = rw.empty(9).fill_(rank)
    dist.all_reduce(tensor)
    got = torch.empty(2)
    sending = dist.isend(torch.full((2,), float(rank)), (rank + 1) % 4)
    source = dist.recv(got)
    sending.wait()
    return rw.transport(near), rw.transport(far), tensor[0].item(), source, got[0].item()


def test_only_ranks_that_see_each_other_share_memory_though_the_host_name_is_one(ranks, hosts):
    wanted = [("shared memory", "gloo", 6, (rank - 1) % 4, (rank - 1) % 4) for rank in range(4)]
    assert hosts.run(ranks, (0, 0, 1, 1), subgroups) == wanted


def traffic():
    """Bytes on the cable for each collective, as a multiple of the whole tensor's."""
    whole, groups = torch.ones(1 << 20), (None, dist.new_group(backend="gloo"))
    return {name: [bytes_for(call, group) / whole.nbytes for group in groups] for name, call in calls_on(whole).items()}


def test_each_byte_crosses_the_cable_once(ranks, hosts):
    measured = hosts.run(ranks, (0, 1, 0, 1), traffic)[0]
    for name, (ours, gloo) in measured.items():
        least = 2 if name == "all_reduce" else 1
        assert least <= ours < 1.25 * least, measured
        assert gloo > 2 * ours or name == "broadcast", measured  # here Gloo's tree happens to cross once too
