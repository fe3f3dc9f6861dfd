"""The staging buffers, and the copies into and out of them. A buffer is divided into slots, one for each peer.

In one round, every rank fills its slots, passes a barrier, and reads its peers'. A rank has two buffers, for even and
odd rounds. What is written for round r is read before the barrier of round r + 1, and overwritten only after it. So
calls need no other barrier between them. All-reduce has a third buffer, outside the rounds.

Every second round two ranks swap their slots, so that each writes cache lines that it has just read and still holds.
Reacquiring a line from the core that read it is two to seven times slower.
"""

from llvmlite import ir
from numba import types

from rankwise.backend.shm.kernels.barriers import Channel, barrier, control_block
from rankwise.ops.intrinsics import I64, integers_at, jitable, llvm_function, pointer, sfence, store_nontemporal

# A call that touches this much would only evict its own data, so it streams: it writes with non-temporal stores.
STREAMED_BYTES = 12 << 20

_MEMCPY_BELOW = 2048
_LINE = ir.VectorType(I64, 8)
_memcpy = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))


@jitable
def _buffer(channel: Channel, owner: int, round: int) -> int:
    return control_block(channel, owner) + channel.buffers_offset + (round & 1) * channel.buffer_bytes


@jitable
def pair_slot(channel: Channel, sender: int, receiver: int, round: int) -> int:
    """The `channel.slot_bytes` that `sender` writes and `receiver` reads in that round."""
    owner, other = (receiver, sender) if round & 2 else (sender, receiver)
    return _buffer(channel, owner, round) + (other - owner - 1) % channel.size * channel.slot_bytes


@jitable
def all_reduce_slot(channel: Channel, sender: int, receiver: int) -> int:
    """`sender` writes its input for `receiver`'s shard here, and `receiver` overwrites it with the result."""
    start = control_block(channel, sender) + channel.buffers_offset + 2 * channel.buffer_bytes
    return start + (receiver - sender - 1) % channel.size * channel.slot_bytes


@jitable
def common_slot(channel: Channel, sender: int, round: int) -> int:
    """The sender's whole buffer as one slot that all ranks read. A round uses these or pair slots, never both."""
    return _buffer(channel, (sender + (round >> 1 & 1)) % channel.size, round)


@jitable
def common_slot_bytes(channel: Channel) -> int:
    return channel.slot_bytes * max(1, channel.size - 1)


@jitable
def finish_round(channel: Channel) -> None:
    """Having filled this rank's slots for the next round, wait until every rank has."""
    barrier(channel)
    channel.round += 1


@llvm_function
def _copy_line(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    builder.store(builder.load(pointer(builder, source, _LINE), align=1), pointer(builder, target, _LINE), align=1)


@llvm_function
def _stream_line(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    store_nontemporal(builder, builder.load(pointer(builder, source, _LINE), align=1), pointer(builder, target, _LINE))


@jitable
def copy(target: int, source: int, nbytes: int, streams: bool) -> None:
    # memcpy's string instruction is many times slower on AMD CPUs unless both ends are aligned.
    if nbytes < _MEMCPY_BELOW or not (streams or (target | source) & 63):
        _memcpy(target, source, nbytes)
        return
    start = -target & 63
    stop = start + (nbytes - start & -64)
    _memcpy(target, source, start)
    _memcpy(target + stop, source + stop, nbytes - stop)
    if streams:
        for offset in range(start, stop, 64):
            _stream_line(target + offset, source + offset)
        sfence()
    else:
        for offset in range(start, stop, 64):
            _copy_line(target + offset, source + offset)


@jitable
def copy_both(target: int, source: int, second_target: int, second_source: int, nbytes: int, streams: bool) -> None:
    """Two interleaved copies, whose cache misses overlap. Only the first streams. The second may overwrite `source`."""
    if (target | second_target | nbytes) & 63:
        copy(target, source, nbytes, streams)
        copy(second_target, second_source, nbytes, False)
        return
    for offset in range(0, 0 if streams else nbytes, 64):
        _copy_line(target + offset, source + offset)
        _copy_line(second_target + offset, second_source + offset)
    for offset in range(0, nbytes if streams else 0, 64):
        _stream_line(target + offset, source + offset)
        _copy_line(second_target + offset, second_source + offset)
    if streams:
        sfence()


@jitable
def dirty_lines(address: int, nbytes: int) -> None:
    """Write to each consumed cache line, which the producer then reacquires faster than a shared one."""
    for offset in range(0, nbytes, 64):
        integers_at(address + offset)[0] = 0


@jitable
def copy_and_dirty(target: int, source: int, nbytes: int, streams: bool) -> None:
    """`copy` and `dirty_lines`, in one pass where possible."""
    whole = 0 if streams else nbytes & -64
    for offset in range(0, whole, 64):
        _copy_line(target + offset, source + offset)
        integers_at(source + offset)[0] = 0
    copy(target + whole, source + whole, nbytes - whole, streams)
    dirty_lines(source + whole, nbytes - whole)
