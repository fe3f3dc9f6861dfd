"""The entry point of every collective: it dispatches on the opcode."""

from rankwise.backend import opcodes
from rankwise.backend.opcodes import Kind, kind_of
from rankwise.backend.shm.kernels.all_reduce import all_reduce
from rankwise.backend.shm.kernels.all_to_all_v import all_to_all_v
from rankwise.backend.shm.kernels.barriers import HEADERS_DIFFER, channel_at, exchange_headers
from rankwise.backend.shm.kernels.records import FINISHED, MISMATCHED, NEEDS_ALL_CHANNELS, REENTERED
from rankwise.ops.intrinsics import jitable

for _function in (opcodes.opcode_of, opcodes.kind_of, opcodes.arithmetic_of, opcodes.root_of, opcodes.patterns):
    jitable(_function)  # registered here, since `opcodes.py` must import without Numba


@jitable
def collective(
    channel_address: int,
    active_channels: int,
    opcode: int,
    output: int,
    output_bytes: int,
    input: int,
    input_bytes: int,
    region: int,
) -> int:
    """Run this channel's part of a call that is split over `active_channels`.

    `region` is the address of the `rw.empty` mapping that holds the input or an all-gather's output, or 0.
    """
    channel = channel_at(channel_address)
    if channel.busy:
        return REENTERED
    channel.busy = 1
    if kind_of(opcode) == Kind.BARRIER.value:
        status = MISMATCHED if exchange_headers(channel, opcode, 0, 0, 0, 0, 0) == HEADERS_DIFFER else FINISHED
    elif kind_of(opcode) == Kind.ALL_REDUCE.value:
        status = all_reduce(channel, active_channels, opcode, output, output_bytes, region)
    else:
        status = all_to_all_v(channel, active_channels, opcode, output, output_bytes, input, input_bytes, region)
    if status == NEEDS_ALL_CHANNELS:
        channel.opcode, channel.output, channel.output_bytes = opcode, output, output_bytes
        channel.input, channel.input_bytes, channel.region = input, input_bytes, region
    channel.busy = 0
    return status
