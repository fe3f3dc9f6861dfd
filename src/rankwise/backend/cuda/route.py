"""A group's CUDA tensors: from a call to its launch. Read this file of the package first.

NCCL is launched at once by the calling thread, since it can deadlock unless all ranks launch in one order across
groups. Its headers are compared later, and a mismatch aborts it. The other transports meet their peers on the host
anyway, and compare headers first.
"""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from rankwise import _compat
from rankwise.backend.calls import Call, Kind, Parts, is_packed, run_packed
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.choice import TransportChoice, choose
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.header_log import HeaderLog
from rankwise.backend.cuda.p2p import CudaP2P
from rankwise.backend.cuda.stream_work import NcclWork, StreamOp, StreamTracker, StreamWork
from rankwise.backend.cuda.transports import CudaTransport, Nccl, Transfer
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.work import Work

SLOT_BYTES = 16 << 20  # large, since on a shared GPU every step costs a context switch
_COPIES = (Kind.ALL_GATHER, Kind.BROADCAST)


class CudaRoute:
    """Made at a rank's first CUDA tensor, which shows its GPU. The path is chosen at the first collective."""

    def __init__(self, device: Device, bootstrap: Bootstrap, sequencer: Sequencer, headers: HeaderLog) -> None:
        self.device, self._bootstrap, self._sequencer, self._host = device, bootstrap, sequencer, bootstrap.host
        self._headers = headers
        self._stream = device.new_stream()
        self.tracker = StreamTracker(device, bootstrap.host.watchdog, headers)
        self.p2p = CudaP2P(device, bootstrap, self.tracker)
        self.choice: TransportChoice | None = None
        self._nccl: Nccl | None = None  # if it carries everything
        self._last_copy: Work | None = None
        self._last_op: StreamOp | None = None
        self._batch: tuple[object, list[Transfer], StreamOp] | None = None
        self._finished = Work([])

    def start(self, call: Call, output: Parts, input: Parts, asynchronous: bool, result: list[Tensor]) -> Work:
        if not self.choice:
            self._sequencer.run(self._choose, call, output, input)
        assert self.choice
        transport = self.choice.for_copies if call.kind in _COPIES else self.choice.usual
        if transport.waits_for_peers:
            return self._start_after_headers(transport, call, output, input, asynchronous, result)
        self._host.watchdog.check()
        self._headers.append(call, output, input)
        # An operation on the side stream that nobody has waited for may still have to write this call's input.
        is_idle = self._last_op is None or self._last_op.held is None
        if self._nccl and is_idle and is_packed(output) and (input is output or is_packed(input)):
            try:
                work = self._nccl.launch(call, output, input)
            except BaseException as error:
                self._host.watchdog.give_up(error, call.kind.name.lower())
                raise
            if work is not None:
                self.tracker.unjoined = work
                if asynchronous:
                    return NcclWork(work, self.tracker, self._stream, result)
                self.tracker.join(work)
                return self._finished
        op = self.tracker.begin((output, input))
        job = partial(run_packed, transport.collective, self._bootstrap.rank, call, output, input)
        self._launch_in_order(op, call.kind.name.lower(), job)
        if asynchronous:
            return StreamWork(op, self._finished, result)
        op.join()
        return self._finished

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._add_to_batch(Transfer(True, tensor, peer), tag) or self.p2p.send(tensor, peer, tag)

    def recv(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        batched = None if peer is None else self._add_to_batch(Transfer(False, tensor, peer), tag)
        return batched or self.p2p.recv(tensor, peer, tag)

    def _add_to_batch(self, transfer: Transfer, tag: int) -> Work | None:
        """The transfers of one `batch_isend_irecv` go to NCCL together, with the last. It has no tags."""
        if not self._nccl or tag or not (running := _compat.running_p2p_batch()):
            return None
        frame, operations = running
        self.p2p.require_other(transfer.peer)
        if not self._batch or self._batch[0] is not frame:
            held: list[Transfer] = []
            self._batch = frame, held, self.tracker.begin(held)
        _, transfers, op = self._batch
        transfers.append(transfer)
        if len(transfers) == sum(not each.tag and each.tensor.device == self.device.place for each in operations):
            self._batch = None
            self.p2p.check_later(transfers)
            self._launch_in_order(op, "batch_isend_irecv", partial(self._nccl.exchange, transfers))
        on_host = Work([])
        on_host.source = transfer.peer
        return StreamWork(op, on_host, [transfer.tensor])

    def _launch_in_order(self, op: StreamOp, name: str, job: Callable[[], None]) -> None:
        """On the side stream, after all of the group's earlier calls."""

        def after_nccl() -> None:
            if (earlier := self.tracker.unjoined) is not None:
                earlier.wait()
            job()

        if self._last_copy:
            self._last_copy.wait()  # it must reach the stream first
        self._last_copy, self._last_op = None, op
        with self.tracker.reporting_errors(name):
            op.launch(self._stream, after_nccl)

    def _start_after_headers(
        self,
        transport: CudaTransport,
        call: Call,
        output: Parts,
        input: Parts,
        asynchronous: bool,
        result: list[Tensor],
    ) -> Work:
        op = self.tracker.begin((output, input))
        self._headers.compare_all()

        def agree_and_launch(call: Call, output: Parts, input: Parts) -> None:
            self._host.agree(call, output, input)
            with self.tracker.reporting_errors(call.kind.name.lower()):
                job = partial(run_packed, transport.collective, self._bootstrap.rank, call, output, input)
                op.launch(self._stream, job)

        if asynchronous:
            self._last_copy = self._sequencer.submit(agree_and_launch, call, output, input, [])
            work = StreamWork(op, self._last_copy, result)
            if self.choice and transport is self.choice.usual:  # nothing overtakes it, and it would hold the tensors
                self._last_copy = None
            return work
        self._sequencer.run(agree_and_launch, call, output, input)
        op.join()
        return self._finished

    def _choose(self, call: Call, output: Parts, input: Parts) -> None:
        self._host.agree(call, output, input)
        with self.tracker.reporting_errors("the choice of a CUDA path"), self.device.on(self._stream):
            self.choice = choose(self.device, self._bootstrap, SLOT_BYTES)
        self.tracker.transports.update((self.choice.usual, self.choice.for_copies))
        self._nccl = self.choice.for_copies if isinstance(self.choice.for_copies, Nccl) else None
