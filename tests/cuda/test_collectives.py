"""Every CUDA path gives exact results, and orders itself with the caller's stream without making the host wait."""

import random
import weakref
from itertools import product

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from tests.backend.oracle import COLLECTIVES, REDUCTIONS, Case, all_gather_flat, combined, reduce_scatter_flat, values
from tests.cuda.rigs import COPY_ENGINE, IPC, NCCL, PATHS, mock_rig, needs_real_streams, on_paths, open_rig, world_for

ARITHMETIC = [
    (torch.bfloat16, "SUM"),
    (torch.float16, "AVG"),
    (torch.float32, "AVG"),
    (torch.float64, "PRODUCT"),
    (torch.float32, "MAX"),
    (torch.complex64, "SUM"),
    (torch.int16, "SUM"),
    (torch.int64, "MIN"),
    (torch.int32, "AVG"),
    (torch.uint8, "BXOR"),
    (torch.bool, "SUM"),
]


def every_collective(kind, path):
    with open_rig(kind, path) as rig:
        group, size = rig.group, dist.get_world_size()
        shapes = [(), (0,), (1031,)] + [(4_200_001,)] * (kind == "gpu")  # the last of each takes more than one step
        for seed, (collective, shape) in enumerate(product(COLLECTIVES, shapes)):
            Case(collective, shape, root=seed % size, seed=seed).check(group, rig.place, async_op=seed % 2 == 0)
        for seed, (dtype, op) in enumerate(ARITHMETIC if size > 1 else []):
            Case(REDUCTIONS[seed % len(REDUCTIONS)], (131,), dtype, op, seed=seed).check(group, rig.place)
        Case("all_gather", (7,), torch.float8_e4m3fn).check(group, rig.place)
        return rw.transport(group).partition("; CUDA tensors: ")[2]


@on_paths(*PATHS)
def test_every_collective(ranks, kind, path):
    said = ranks.run(world_for(kind, path), every_collective, kind, path, timeout=120)
    assert set(said) == {path}


@on_paths(IPC)
def test_one_rank(ranks, kind, path):
    assert ranks.run(1, every_collective, kind, path) == ["device copies"]


def awkward_tensors(kind, path):
    with open_rig(kind, path) as rig:
        group, rank, size = rig.group, dist.get_rank(), dist.get_world_size()
        everyone = values(0, (size, size, 1031), torch.float32)
        for slots in (range(size), [0] * size):
            whole = rig.place(everyone[rank])
            all_gather_flat(whole, whole[slots[rank]], group)
            assert torch.equal(rig.read(whole), torch.stack([everyone[peer, slots[peer]] for peer in range(size)]))
            whole = rig.place(everyone[rank])
            reduce_scatter_flat(whole[slots[rank]], whole, group=group)
            assert torch.equal(rig.read(whole)[slots[rank]], combined("SUM", list(everyone[:, rank])))

        whole = rig.place(everyone[rank])
        dist.all_reduce(whole[:, 5], group=group)
        wanted = everyone[rank].clone()
        wanted[:, 5] = combined("SUM", list(everyone[:, :, 5]))
        assert torch.equal(rig.read(whole), wanted)

        parts = [torch.arange(700 * peer) for peer in range(size)]
        got = [rig.place(torch.zeros_like(part)) for part in parts]
        dist.all_gather(got, rig.place(parts[rank]), group)
        dist.reduce_scatter(got[rank], got, group=group)
        assert torch.equal(rig.read(got[rank]), parts[rank] * size)

        with_nan = rig.place(torch.tensor([torch.nan if rank == 1 else 1.0, rank])).requires_grad_()
        dist.all_reduce(with_nan, dist.ReduceOp.MAX, group)
        assert str(rig.read(with_nan).tolist()) == str([torch.nan, size - 1.0])


@on_paths(IPC, NCCL)
def test_in_place_strided_uneven_and_nan(ranks, kind, path):
    ranks.run(world_for(kind, path), awkward_tensors, kind, path)


def extremes():
    with mock_rig(NCCL) as rig:
        group, rank, size = rig.group, dist.get_rank(), dist.get_world_size()
        everyone = values(0, (size, size, 4), torch.float32)
        everyone[1, :, 2], everyone[0, :, 3] = torch.nan, torch.inf
        for op, wanted in ((dist.ReduceOp.MIN, everyone.amin(0)), (dist.ReduceOp.MAX, everyone.amax(0))):
            everywhere, at_root, part = map(rig.place, (everyone[rank], everyone[rank], everyone[rank, 0]))
            reduce_scatter_flat(part, everywhere, op, group=group)
            dist.all_reduce(everywhere, op, group)
            dist.reduce(at_root, 2, op, group)
            got = [rig.read(each) for each in (everywhere, part, at_root)]
            expected = [wanted, wanted[rank], wanted if rank == 2 else everyone[rank]]
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
        return set(rig.gpu.nccl.launches)


def test_float_min_and_max_keep_nans_without_an_all_to_all(ranks):
    assert ranks.run(3, extremes)[0] == {"allreduce", "reduce", "_reduce_scatter_base"}


def without_the_host():
    with mock_rig(NCCL) as rig:
        rank, size, tensor = dist.get_rank(), dist.get_world_size(), rig.place(torch.ones(3))
        dist.all_reduce(tensor, group=rig.group)
        # Rank 0's host makes all its calls before the others make any, and each round of comparison ends elsewhere.
        for turn in range(size):
            for index in range(5 if turn == rank else 0):
                dist.all_reduce(tensor, group=rig.group)
                if index == rank:
                    rig.group.routes.headers.compare_some()
            dist.barrier()
        dist.barrier(rig.group)
        assert rig.read(tensor).eq(size**6).all() and not rig.group.routes.headers.entries


def test_a_blocking_nccl_call_waits_for_no_other_host(ranks):
    ranks.run(3, without_the_host)


def many_in_flight(kind, path):
    """Later calls use what earlier ones give, with no wait in between."""
    with open_rig(kind, path) as rig:
        chance, rank, size = random.Random(0), dist.get_rank(), dist.get_world_size()
        cases = [
            Case(chance.choice(COLLECTIVES), (chance.randrange(1500),), root=chance.randrange(size), seed=seed)
            for seed in range(25)
        ]
        for check in [case.start(rig.group, rig.place, async_op=True) for case in cases]:
            check()
        whole = rig.place(torch.ones(size, 1031))
        for _ in range(3):
            reduce_scatter_flat(whole[rank], whole, group=rig.group, async_op=True)
            last = all_gather_flat(whole, whole[rank], rig.group, async_op=True)
        assert rig.read(last.get_future().wait()[0]).eq(size**3).all()


@on_paths(IPC, NCCL, COPY_ENGINE)
def test_asynchronous_calls_keep_their_order(ranks, kind, path):
    ranks.run(world_for(kind, path), many_in_flight, kind, path)


def host_runs_ahead(kind, path):
    with open_rig(kind, path) as rig:
        group, rank, size = rig.group, dist.get_rank(), dist.get_world_size()
        Case("all_reduce").check(group, rig.place)
        first, second = rig.place(torch.ones(1031)), rig.place(torch.ones(1031))
        dist.barrier()
        with rig.busy():
            dist.all_reduce(first, group=group)
            if rank == 0:  # an asynchronous call does not even wait for its peers
                work = dist.all_reduce(second, group=group, async_op=True)
            dist.barrier()
            if rank != 0:
                work = dist.all_reduce(second, group=group, async_op=True)
            work.wait()
            assert not work.is_completed()
        assert rig.read(first).eq(size).all() and rig.read(second).eq(size).all() and work.is_completed()

        alive = weakref.ref(first)
        del first
        assert alive() is None


@on_paths(IPC, NCCL)
def test_waiting_orders_streams_and_does_not_block_the_host(ranks, kind, path):
    needs_real_streams(kind)
    ranks.run(world_for(kind, path), host_runs_ahead, kind, path)


def dropped_input():
    with open_rig("gpu", IPC) as rig:
        gathered = torch.zeros(2, 1 << 20, device="cuda")
        all_gather_flat(gathered, torch.zeros(1 << 20, device="cuda"), rig.group)
        with rig.busy():
            all_gather_flat(gathered, torch.ones(1 << 20, device="cuda"), rig.group, async_op=True)
            squatters = [torch.full((1 << 20,), 7.0, device="cuda") for _ in range(8)]
        dist.barrier(rig.group)
        torch.cuda.synchronize()
        assert gathered.eq(1).all() and squatters


@pytest.mark.gpu
def test_an_input_outlives_the_callers_last_reference(ranks):
    ranks.run(2, dropped_input)


def messages(kind, path):
    """Every rank sends before it receives, tags cross, and no collective has set the group up."""
    with open_rig(kind, path) as rig:
        group, rank, size = rig.group, dist.get_rank(), dist.get_world_size()
        after, before = (rank + 1) % size, (rank - 1) % size
        lengths = {1: 1_100_000 if kind == "gpu" else 2500, 2: 0, 3: 5}
        sends = [dist.isend(rig.place(torch.arange(n) + rank), after, group, tag) for tag, n in lengths.items()]
        for tag in (3, 2, 1):
            got = rig.place(torch.zeros(lengths[tag], 2, dtype=torch.int64))
            assert dist.recv(got[:, 1], None if tag == 1 else before, group, tag) == before
            assert torch.equal(rig.read(got)[:, 1], torch.arange(lengths[tag]) + before)
            assert not rig.read(got)[:, 0].any()
        for send in sends:
            send.wait()

        got = rig.place(torch.zeros(3))
        if rank == 0:
            dist.isend(rig.place(torch.ones(3)), 1, group)  # and nobody waits for it
        elif rank == 1:
            dist.recv(got, 0, group)
            assert rig.read(got).eq(1).all()


@on_paths(*PATHS)
def test_sends_and_receives(ranks, kind, path):
    ranks.run(world_for(kind, path), messages, kind, path)


def batches(kind, path):
    """Each rank exchanges messages with both neighbours. One is strided, one empty, and one has a tag."""
    with open_rig(kind, path) as rig:
        group, rank, size = rig.group, dist.get_rank(), dist.get_world_size()
        for step in (1, -1, 1):  # the first batch comes before any collective
            target, source, lengths = (rank + step) % size, (rank - step) % size, (2500, 0, 7)
            got = [rig.place(torch.zeros(length, 2, dtype=torch.int64))[:, 1] for length in lengths]
            sent = [rig.place(torch.arange(length) + rank) for length in lengths]
            operations = [
                dist.P2POp(start, tensor, peer, group, tag=int(len(tensor) == 7))
                for start, tensors, peer in ((dist.isend, sent, target), (dist.irecv, got, source))
                for tensor in tensors
            ]
            for work in dist.batch_isend_irecv(operations):
                work.wait()
            assert all(torch.equal(rig.read(each), torch.arange(len(each)) + source) for each in got)
            Case("all_reduce").check(group, rig.place)
        if kind == "mock" and path == NCCL:
            assert (rig.gpu.nccl_groups, rig.gpu.nccl.launches["batch"]) == (1, 2)


@on_paths(IPC, NCCL)
def test_crossed_batches_use_the_groups_one_communicator(ranks, kind, path):
    ranks.run(world_for(kind, path), batches, kind, path)
