"""The commonest calls: blocking, on plain contiguous CPU tensors, within one host.

Routes, the sequencer and the transport take a microsecond between them, which is as long as a small collective. This
is their work for that one case in one function. It declines anything else, errors included, before it has any effect.
"""

from collections.abc import Callable

from torch import Tensor

from rankwise.backend.calls import make_call
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.shm.transport import IN_PLACE_BYTES, SharedMemoryTransport, region_of
from rankwise.backend.transport import Transport

# (kind, operator, root, output, input, parts in the output, parts in the input) -> whether the call has been made
Shortcut = Callable[[int, int, int, Tensor, Tensor, int, int], bool]


def make_shortcut(transport: Transport, sequencer: Sequencer) -> Shortcut:
    if not isinstance(transport, SharedMemoryTransport):
        return lambda *_: False
    kernel, lane, health = transport.kernel, transport.first_lane, transport.health
    turn, queue = sequencer.turn, sequencer.queue

    def run(kind: int, op: int, root: int, output: Tensor, input: Tensor, output_parts: int, input_parts: int) -> bool:
        if type(input) is not Tensor or not input.is_cpu or not input.is_contiguous() or input.is_neg():
            return False
        dtype = input.dtype
        target = source = input.data_ptr()
        target_bytes = source_bytes = input.nbytes
        if output is not input:
            if type(output) is not Tensor or not output.is_cpu or not output.is_contiguous() or output.is_neg():
                return False
            target, target_bytes = output.data_ptr(), output.nbytes
            if output.dtype is not dtype or target_bytes * input_parts != source_bytes * output_parts:
                return False
        call = make_call(kind, dtype, op, root)
        region = region_of(input) if source_bytes >= IN_PLACE_BYTES else 0
        with turn:
            if queue or health.failure or not source or not target:
                return False
            try:
                status = kernel(lane, 1, call.word, target, target_bytes, source, source_bytes, region)
            except BaseException as error:
                transport.give_up(call, error)
                raise
            return not status or transport.follow_up(status, call, (target, target_bytes, source, source_bytes, region))

    return run
