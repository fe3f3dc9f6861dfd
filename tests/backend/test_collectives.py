"""Every collective gives exact results for every legal tensor, on shared memory and on the fallback."""

import warnings
from itertools import product

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.opcodes import DTYPES, Reduction, can_reduce
from tests.backend.oracle import (
    COLLECTIVES,
    COPIES,
    REDUCTIONS,
    TRANSPORTS,
    Arena,
    Case,
    all_gather_flat,
    bits,
    combined,
    group_on,
    reduce_scatter_flat,
    values,
)

on_both_transports = pytest.mark.parametrize("transport", TRANSPORTS)


def every_length(transport):
    group, size = group_on(transport), dist.get_world_size()
    lengths = [0, 1, size - 1, 61, 4099]
    if transport == "shared memory":  # around a chunk, whether or not ranks outnumber cores, and several chunks
        lengths += [2**16 - 1, 2**16 + 1] + ([2**19 + 1] if size == 3 else [200_003])
    for seed, (collective, shape) in enumerate(product(COLLECTIVES, [(), *((length,) for length in lengths)])):
        Case(collective, shape, op="AVG", root=seed % size, seed=seed).check(group, async_op=seed % 3 == 0)


@pytest.mark.parametrize(("transport", "world"), [*product(TRANSPORTS[:1], range(1, 5)), ("gloo", 1), ("gloo", 3)])
def test_every_length(ranks, transport, world):
    ranks.run(world, every_length, transport)


def every_dtype(transport):
    warnings.simplefilter("ignore")  # complex32 is "experimental"
    group = group_on(transport)
    for seed, name in enumerate(DTYPES[:-1]):  # torch cannot make float4 values
        dtype = getattr(torch, name)
        Case(COPIES[seed % len(COPIES)], (131,), dtype, seed=seed).check(group)
        for op in filter(lambda op: can_reduce(name, op), Reduction):
            Case(REDUCTIONS[(seed + op) % len(REDUCTIONS)], (131,), dtype, op.name, seed=seed).check(group)


@on_both_transports
def test_every_dtype_and_operator(ranks, transport):
    ranks.run(3, every_dtype, transport)


def half_precision_sums():
    arena = Arena(8 << 20)
    for dtype, collective, length in product((torch.bfloat16, torch.float16), REDUCTIONS, (77, 150_001)):
        for place in (torch.clone, arena):
            Case(collective, (length,), dtype).check(place=place)


def test_half_precision_sums_round_once_in_every_algorithm(ranks):
    ranks.run(3, half_precision_sums)


def special_values(transport):
    group, rank, size = group_on(transport), dist.get_rank(), dist.get_world_size()
    for dtype in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        tiny = torch.finfo(dtype).smallest_normal / 4
        special = torch.tensor([-0.0, tiny, -tiny, torch.inf, -torch.inf, torch.nan], dtype=dtype).repeat(23)
        for odd_one in range(size):
            terms = [special if peer == odd_one else torch.full_like(special, -0.0) for peer in range(size)]
            copied = terms[rank].clone()
            dist.broadcast(copied, odd_one, group)
            assert torch.equal(bits(copied), bits(special))
            for op in ("SUM", "MIN", "MAX"):
                tensor = terms[rank].clone()
                dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group)
                torch.testing.assert_close(tensor, combined(op, terms), rtol=0, atol=0, equal_nan=True)


@on_both_transports
def test_special_values_survive(ranks, transport):
    ranks.run(3, special_values, transport)


class Strided:
    """Places each tensor in a larger one, in a way that differs from rank to rank and from tensor to tensor."""

    def __init__(self):
        self.turn, self.placed = dist.get_rank(), []

    def __call__(self, tensor):
        self.turn += 1
        shape, backwards = tensor.shape, list(reversed(range(tensor.dim())))
        whole = torch.full((2 * tensor.numel() + 1,), 7.0)
        view = [
            lambda: whole[1:].view(*shape, 2)[..., 1],
            lambda: whole[: tensor.numel()].view(shape[::-1]).permute(backwards),
            lambda: whole[1 : 1 + tensor.numel()].view(shape),
            lambda: whole[: tensor.numel()].view(shape[0], *shape[2:], shape[1]).movedim(-1, 1),  # channels last
        ][self.turn % 4]()
        self.placed.append((whole, view))
        return view.copy_(tensor)

    def assert_rest_untouched(self):
        for whole, view in self.placed:
            view.fill_(7)
            assert whole.eq(7).all()


def strided_tensors(transport):
    group, place = group_on(transport), Strided()
    for seed, collective in product(range(4), COLLECTIVES):
        Case(collective, (2, 3, 4, 5), root=1, seed=seed).check(group, place, async_op=seed == 0)
    place.assert_rest_untouched()

    expanded = torch.ones(1).expand(4) if dist.get_rank() == 0 else torch.zeros(4, requires_grad=True)
    dist.broadcast(expanded, 0, group)
    assert expanded.tolist() == [1] * 4


@on_both_transports
def test_strided_tensors(ranks, transport):
    ranks.run(3, strided_tensors, transport)


def misaligned(tensor):
    raw = bytearray(tensor.nbytes + 1)
    return torch.frombuffer(raw, dtype=tensor.dtype, offset=1).view(tensor.shape).copy_(tensor)


def unusual_memory():
    arena = Arena(16 << 20)
    one_plain = torch.clone if dist.get_rank() == 1 else arena
    for collective, place, length in product(COLLECTIVES, (misaligned, arena, one_plain), (3, 70_001)):
        Case(collective, (length,), root=1).check(place=place)


@pytest.mark.parametrize("world", [2, 3])
def test_misaligned_shared_and_partly_shared_tensors(ranks, world):
    ranks.run(world, unusual_memory)


def aliased_tensors(transport):
    group, rank, size = group_on(transport), dist.get_rank(), dist.get_world_size()
    everyone = values(0, (size, size, 100_003), torch.float32)
    for place in (torch.clone, Arena(4 << 20)):
        for slots in (range(size), [0] * size):
            whole = place(everyone[rank])
            all_gather_flat(whole, whole[slots[rank]], group)
            assert torch.equal(whole, torch.stack([everyone[peer, slots[peer]] for peer in range(size)]))
            whole = place(everyone[rank])
            reduce_scatter_flat(whole[slots[rank]], whole, group=group)
            assert torch.equal(whole[slots[rank]], combined("SUM", list(everyone[:, rank])))
        whole = place(everyone[rank])
        dist.all_to_all_single(whole, whole, group=group)
        assert torch.equal(whole, everyone[:, rank])


@on_both_transports
def test_input_may_be_part_of_the_output(ranks, transport):
    ranks.run(3, aliased_tensors, transport)


def uneven_parts(transport):
    group, rank, size = group_on(transport), dist.get_rank(), dist.get_world_size()
    rows = [[0, 90_001, 2], [0, 0, 0], [5, 1, 70_000]]
    parts = [
        [values(3 * sender + to, (rows[sender][to], 3), torch.int32) for to in range(size)] for sender in range(size)
    ]
    wanted = [parts[sender][rank] for sender in range(size)]
    for place in (torch.clone, Arena(8 << 20)):
        whole = torch.empty_like(torch.cat(wanted))
        dist.all_to_all_single(whole, place(torch.cat(parts[rank])), [len(part) for part in wanted], rows[rank], group)
        assert torch.equal(whole, torch.cat(wanted))

        got = [torch.empty_like(part) for part in wanted]
        dist.all_to_all(got, [place(part) for part in parts[rank]], group)
        assert all(map(torch.equal, got, wanted))

        got = [torch.empty_like(part) for part in parts[0]]
        dist.all_gather(got, place(parts[0][rank]), group)
        assert all(map(torch.equal, got, parts[0]))

        dist.reduce_scatter(got[rank], [place(part) for part in parts[0]], group=group)
        assert torch.equal(got[rank], parts[0][rank] * size)


@on_both_transports
def test_uneven_and_empty_parts(ranks, transport):
    ranks.run(3, uneven_parts, transport)


def coalesced_forms():
    warnings.simplefilter("ignore", FutureWarning)
    rank, size = dist.get_rank(), dist.get_world_size()
    tensors = [torch.full((length,), rank + 1.0) for length in (2, 6)]
    gathered = [[torch.empty_like(tensor) for tensor in tensors] for _ in range(size)]
    dist.all_gather_coalesced(gathered, tensors)
    assert [[part.tolist() for part in parts] for parts in gathered] == [[[1] * 2, [1] * 6], [[2] * 2, [2] * 6]]
    summed = dist.all_reduce_coalesced(tensors, async_op=True).wait()
    assert [tensor.tolist() for tensor in summed] == [[3] * 2, [3] * 6]

    parts = [torch.empty(len(tensor) // size) for tensor in tensors]
    with dist._coalescing_manager(async_ops=True) as manager:
        for part, tensor in zip(parts, tensors, strict=True):
            reduce_scatter_flat(part, tensor)
    manager.wait()
    with dist._coalescing_manager():
        for part, tensor in zip(parts, tensors, strict=True):
            all_gather_flat(tensor, part.add_(rank))
    assert [tensor.tolist() for tensor in tensors] == [[6, 7], [6, 6, 6, 7, 7, 7]]


def test_coalesced_forms(ranks):
    ranks.run(2, coalesced_forms)


def object_forms():
    rank = dist.get_rank()
    gathered, at_root, scattered, broadcast, received = [None] * 2, [None] * 2, [None], [{"from": rank}], [None]
    dist.all_gather_object(gathered, "x" * rank)
    dist.gather_object(rank, at_root if rank == 0 else None)
    dist.scatter_object_list(scattered, ["a", "bb"] if rank == 0 else None)
    dist.broadcast_object_list(broadcast, src=1)
    if rank == 0:
        dist.send_object_list(["hello"], dst=1)
    else:
        dist.recv_object_list(received, src=0)
    return gathered, at_root, scattered, broadcast, received


def test_object_forms(ranks):
    assert ranks.run(2, object_forms) == [
        (["", "x"], [0, 1], ["a"], [{"from": 1}], [None]),
        (["", "x"], [None, None], ["bb"], [{"from": 1}], ["hello"]),
    ]


def short_forms():
    group, tensors = dist.group.WORLD, [torch.full((2,), dist.get_rank() + 1.0) for _ in range(3)]
    group.allreduce(tensors[0]).wait()
    group.allreduce([tensors[1]], dist.ReduceOp.MIN).wait()
    group.broadcast(tensors[2], 1).wait()
    return [tensor.tolist() for tensor in tensors]


def test_the_groups_own_short_forms(ranks):
    assert ranks.run(2, short_forms) == [[[3, 3], [1, 1], [2, 2]]] * 2


def sparse_sum():
    tensor = torch.eye(3)[dist.get_rank()].to_sparse()
    dist.all_reduce(tensor)
    return tensor.to_dense().tolist()


def test_sparse_all_reduce(ranks):
    assert ranks.run(2, sparse_sum) == [[1, 1, 0]] * 2


def bad_arguments():
    freed = torch.ones(4)
    freed.untyped_storage().resize_(0)
    refusals = {
        "cannot apply BAND to float32": lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BAND),
        "wider dtype": lambda: dist.all_reduce(torch.ones(1).to(torch.float8_e5m2)),
        "needs a whole of 4, not 5": lambda: all_gather_flat(torch.ones(5), torch.ones(2)),
        "one dtype": lambda: reduce_scatter_flat(torch.ones(1), torch.ones(2).double()),
        "list of 2 tensors": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
        "cannot split 3 rows": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        "no rank 2": lambda: dist.broadcast(torch.ones(1), group_src=2),
        "storage was freed": lambda: dist.all_reduce(freed),
        "on meta": lambda: dist.all_reduce(torch.ones(1, device="meta")),
    }
    for message, call in refusals.items():
        with pytest.raises(rw.InputError, match=message):
            call()
    Case("all_reduce").check()


def test_bad_arguments_are_refused_and_leave_the_group_usable(ranks):
    ranks.run(2, bad_arguments)
