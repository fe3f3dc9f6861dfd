"""Broken GPU links are found at start-up, all ranks fall back together, and faults are named on every path."""

import logging
import os
import time
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.backend.cuda import ipc
from rankwise.backend.errors import warn_once
from rankwise.backend.process_group import check_cuda_calls
from tests.backend.oracle import Case
from tests.backend.test_faults import die_after, failure_of
from tests.cuda.mock_gpu import Event, MockGpu
from tests.cuda.rigs import COPY_ENGINE, HOST, IPC, NCCL, mock_rig, on_paths, open_rig, world_for
from tests.internode.simulated_hosts import group_across


class FaultyGpu(MockGpu):
    """Rank 2's. Where the fault is in a link, it is the one from rank 1."""

    def __init__(self, identity, fault):
        super().__init__(identity)
        self._fault, self._link, self._copies = fault, None, 0

    def new_shared_buffer(self, nbytes, readers):
        if self._fault == "export":
            raise RuntimeError("expandable_segments cannot be shared\nand advice that nobody needs")
        return super().new_shared_buffer(nbytes, readers)

    def open_buffer(self, handle):
        if self._fault == "open":
            raise RuntimeError("peer access is not supported")
        buffer = super().open_buffer(handle)
        if handle[0] == 1:
            self._link = buffer.untyped_storage().data_ptr()
        return buffer

    def open_event(self, handle):
        return Event() if self._fault == "order" else super().open_event(handle)

    def new_stream(self):
        stream = super().new_stream()
        record = stream.record_event

        def record_or_fail(event=None):
            if self._fault == "launch" and event is not None:
                raise RuntimeError("invalid argument")
            return record(event)

        stream.record_event = record_or_fail
        return stream

    def execute(self, func, args, kwargs):
        if func is torch.ops.aten.copy_.default and args[1].untyped_storage().data_ptr() == self._link:
            self._copies += 1
            if self._fault == "order" and self._copies == 1:
                func(*args, **kwargs)
                dist.barrier()  # with `LateGpu`
                return args[0]
            if self._fault == "zeros":
                return args[0].zero_()
            if self._fault == "drop" and self._copies == 3:
                return args[0]
            self.stall_until(lambda: self._fault != "stall")
        if func is torch.ops.aten.add.out and self._fault == "sum":
            return kwargs["out"]
        return super().execute(func, args, kwargs)


class LateGpu(MockGpu):
    """Copies nothing until rank 2 has read from rank 1."""

    _has_waited = False

    def execute(self, func, args, kwargs):
        if func is torch.ops.aten.copy_.default and not self._has_waited:
            self._has_waited = True
            dist.barrier()
        return super().execute(func, args, kwargs)


def chosen(path, gpu=None, **options):
    """The path that the group ends up on, what this rank was told, and how many NCCL groups it made."""
    warn_once.cache_clear()
    with mock.patch.object(logging.getLogger("rankwise"), "warning") as warning, mock_rig(path, gpu, **options) as rig:
        for collective in ("all_gather", "all_reduce"):
            Case(collective, (1031,), torch.int32).check(rig.group, rig.place)
        said = [call.args[0] for call in warning.call_args_list]
        return rw.transport(rig.group).partition("CUDA tensors: ")[2], said, rig.gpu.nccl_groups


def with_fault(path, fault):
    rank = dist.get_rank()
    identity = "shared" if path == IPC else str(rank)
    usual = LateGpu if fault == "order" else MockGpu
    with mock.patch.object(ipc, "SELF_TEST_SECONDS", 1.5 if fault == "stall" else 20):
        return chosen(path, FaultyGpu(identity, fault) if rank == 2 else usual(identity))


@pytest.mark.parametrize(
    ("path", "fault", "reason"),
    [
        (IPC, "export", "On rank 2: RuntimeError: expandable_segments cannot be shared"),
        (COPY_ENGINE, "open", "On rank 2: RuntimeError: peer access is not supported"),
        (IPC, "launch", "On rank 2: RuntimeError: invalid argument"),
        (IPC, "zeros", "The link from rank 1 to rank 2 gave wrong bytes in the self-test."),
        (COPY_ENGINE, "drop", "The link from rank 1 to rank 2 gave wrong bytes in the self-test."),
        (COPY_ENGINE, "stall", "The link from rank 1 to rank 2 stalled for 1.5 s in the self-test."),
        (IPC, "order", "gave wrong bytes in the self-test."),
        (IPC, "sum", "The self-test's all-reduce gave a wrong sum on rank 0."),
    ],
)
def test_all_ranks_fall_back_together_and_say_why_once(ranks, path, fault, reason):
    paths, (said, *silent), nccl_groups = zip(*ranks.run(3, with_fault, path, fault), strict=True)
    assert (set(paths), set(nccl_groups)) == (({HOST}, {0}) if path == IPC else ({NCCL}, {1}))
    assert len(said) == 1 and said[0].endswith(reason) and silent == [[], []]


def topologies():
    rank, two_hosts = dist.get_rank(), partial(group_across, (0, 0, 1))
    outcomes = [
        chosen(IPC, MockGpu(str(rank // 2))),
        chosen(IPC, MockGpu(str(rank // 2)), new_group=two_hosts),
        chosen(COPY_ENGINE, new_group=two_hosts),
        chosen(COPY_ENGINE if rank != 1 else NCCL),
    ]
    return [(path, "".join(said).partition("used. ")[2], nccl_groups) for path, said, nccl_groups in outcomes]


def test_nccl_is_never_given_a_shared_gpu_and_the_copy_engine_needs_every_rank(ranks):
    assert ranks.run(3, topologies)[0] == [
        (IPC, "", 0),
        (HOST, "The ranks span hosts, and some share a GPU.", 0),
        (NCCL, "", 1),
        (NCCL, "RANKWISE_COPY_ENGINE is not 1 on rank 1.", 1),
    ]


def expandable_segments():
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"
    with open_rig("gpu", IPC) as rig:
        Case("all_gather", (1031,)).check(rig.group, rig.place)
        return rw.transport(rig.group)


@pytest.mark.gpu
def test_expandable_segments_work_or_fall_back(ranks):
    assert len(set(ranks.run(2, expandable_segments, fresh=True))) == 1


def captured():
    with mock_rig(IPC) as rig:
        with mock.patch.object(rig.gpu, "is_capturing"), pytest.raises(rw.UnsupportedError, match="CUDA graph"):
            dist.all_reduce(torch.ones(1), group=rig.group)
        Case("all_reduce").check(rig.group, rig.place)


def test_graph_capture_is_refused_and_leaves_the_group_usable(ranks):
    ranks.run(2, captured)


def mismatches(kind, path):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    with open_rig(kind, path) as rig:
        Case("all_reduce").check(rig.group, rig.place)
        dist.barrier()
        work = dist.all_reduce(rig.place(torch.ones(4 + (rank == last))), group=rig.group, async_op=True)
        error = failure_of(lambda: (work.wait(), check_cuda_calls()))
        assert isinstance(error, rw.MismatchError) and f"rank {last}: all_reduce(count=5" in str(error)
        assert rig.read(rig.place(torch.ones(1))).item() == 1  # the caller's stream goes on
    with open_rig(kind, path) as rig:
        dist.barrier()  # or rank 2 may meet the error while it is still making the group
        if rank < 2:
            start = dist.recv if rank else dist.send
            error = failure_of(start, rig.place(torch.ones(4 + rank)), 1 - rank, rig.group)
            assert "rank 0: send(count=4" in str(error) and "rank 1: recv(count=5" in str(error)
        dist.barrier()


@on_paths(IPC, NCCL)
def test_mismatches_are_named(ranks, kind, path):
    ranks.run(world_for(kind, path), mismatches, kind, path)


def late_mismatches():
    rank, errors = dist.get_rank(), []

    def uneven_all_to_all(rig):
        parts = [[rig.place(torch.ones(1 + (rank == 2 and wrong))) for _ in range(3)] for wrong in (False, True)]
        dist.all_to_all(*parts, rig.group)

    def swapped(rig):
        for count in (1, 2, 3, 4) if rank else (1, 3, 2, 4):
            dist.all_reduce(rig.place(torch.ones(count)), group=rig.group)

    def on_cpu(rig):
        if rank == 1:
            dist.barrier(rig.group)
        dist.all_reduce(rig.place(torch.ones(1)), group=rig.group)

    def message(rig, count=1, batched=True):
        tensor = rig.place(torch.ones(count if rank else 1))
        if rank == 0 or (rank == 1 and batched):
            dist.batch_isend_irecv([dist.P2POp(dist.irecv if rank else dist.isend, tensor, 1 - rank, rig.group)])
        elif rank == 1:
            dist.recv(tensor, 0, rig.group)

    def run(fault, rig):
        fault(rig)
        for _ in range(2000):  # with no further call, only the group's own threads can find it
            rig.group.routes.cpu_transport.watchdog.check()
            time.sleep(0.01)

    for fault in (uneven_all_to_all, swapped, on_cpu, partial(message, count=2), partial(message, batched=False)):
        with mock_rig(NCCL) as rig:
            Case("all_reduce").check(rig.group, rig.place)
            dist.barrier(rig.group)
            dist.barrier()  # or a slow rank may meet the error in the barrier above
            errors.append(failure_of(run, fault, rig))
            assert isinstance(failure_of(check_cuda_calls), rw.MismatchError)
            dist.barrier()
    return [(type(error), error.ranks, str(error)) for error in errors]


def test_mismatches_behind_nccl_are_named_with_no_further_call(ranks):
    first, *others = ranks.run(3, late_mismatches)
    kinds, culprits, texts = zip(*first, strict=True)
    assert others == [first, first] and set(kinds) == {rw.MismatchError}
    assert list(map(list, culprits)) == [[2], [0], [1], [0, 1], [0, 1]]
    wanted = ["sends 2 elements", "rank 0: all_reduce(count=3", "rank 1: barrier()", "recv(count=2", "only rank 0"]
    assert all(part in text for part, text in zip(wanted, texts, strict=True)), texts


def dies_after_its_header():
    with mock.patch.object(logging.getLogger("rankwise"), "error") as logged, mock_rig(NCCL) as rig:
        Case("all_reduce").check(rig.group, rig.place)
        tensor = rig.place(torch.ones(4))
        if dist.get_rank() == 1:
            with rig.busy():
                dist.all_reduce(tensor, group=rig.group)
                dist.barrier(rig.group)
                die_after(0.1)
                time.sleep(60)
        dist.all_reduce(tensor, group=rig.group)
        dist.barrier(rig.group)  # which compares the headers
        rig.read(tensor)  # the host is now waiting for its GPU, and making no call that could notice
        return logged.call_args.args[0], str(failure_of(dist.all_reduce, tensor, group=rig.group))


def test_a_rank_that_dies_while_its_peers_wait_for_the_gpu_is_named(ranks):
    (logged, raised), _ = ranks.run(2, dies_after_its_header, fresh=True)
    assert raised == "rank 1 died, so the work queued on the GPU cannot finish." and logged.endswith(raised)
