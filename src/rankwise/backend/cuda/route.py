"""A group's CUDA tensors: from a call to its launch on a side stream. Read this file of the package first."""

from functools import partial

from torch import Tensor

from rankwise.backend.calls import Call, Kind, Parts, run_packed
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.choice import TransportChoice, choose
from rankwise.backend.cuda.device import Device
from rankwise.backend.cuda.p2p import CudaP2P
from rankwise.backend.cuda.stream_work import StreamTracker, StreamWork
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.work import Work

SLOT_BYTES = 16 << 20  # large, since on a shared GPU every step costs a context switch


class CudaRoute:
    """Made at a rank's first CUDA tensor, which shows its GPU. The path is chosen at the first collective."""

    def __init__(self, device: Device, bootstrap: Bootstrap, sequencer: Sequencer) -> None:
        self.device, self._bootstrap, self._sequencer, self._host = device, bootstrap, sequencer, bootstrap.host
        self._stream = device.new_stream()
        self.tracker = StreamTracker(device, bootstrap.host.watchdog)
        self.p2p = CudaP2P(device, bootstrap, self.tracker)
        self.choice: TransportChoice | None = None
        self._last_copy: Work | None = None
        self._finished = Work([])

    def start(self, call: Call, output: Parts, input: Parts, asynchronous: bool, result: list[Tensor]) -> Work:
        if not self.choice:
            self._sequencer.run(self._choose, call, output, input)
        assert self.choice
        transport = self.choice.for_copies if call.kind in (Kind.ALL_GATHER, Kind.BROADCAST) else self.choice.usual
        op = self.tracker.begin((output, input))

        def launch() -> None:
            with self.tracker.reporting_errors(call.kind.name.lower()):
                job = partial(run_packed, transport.collective, self._bootstrap.rank, call, output, input)
                op.launch(self._stream, job)

        def agree_and_launch(call: Call, output: Parts, input: Parts) -> None:
            self._host.agree(call, output, input)
            launch()

        if not asynchronous:
            self._sequencer.run(agree_and_launch, call, output, input)
            op.join()
            return self._finished
        if transport.waits_for_peers:
            on_host = self._sequencer.submit(agree_and_launch, call, output, input, [])
            self._last_copy = None if transport is self.choice.usual else on_host
        else:
            # NCCL can deadlock unless all ranks launch in one order across groups, so this thread launches it.
            # The headers follow. If they differ, the wait raises and the tracker aborts the kernel.
            if self._last_copy:
                self._last_copy.wait()  # it must reach the stream first
            on_host, self._last_copy = self._sequencer.submit(self._host.agree, call, output, input, []), None
            launch()
        return StreamWork(op, on_host, result)

    def _choose(self, call: Call, output: Parts, input: Parts) -> None:
        self._host.agree(call, output, input)
        with self.tracker.reporting_errors("the choice of a CUDA path"), self.device.on(self._stream):
            self.choice = choose(self.device, self._bootstrap, SLOT_BYTES)
        self.tracker.transports.update((self.choice.usual, self.choice.for_copies))
