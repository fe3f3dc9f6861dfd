"""Two ways to copy bytes: through the caches, and past them."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from rankwise.backend.shm.kernels.intrinsics import I64, finish_streaming, helper, pointer, store_streaming, words_at

# Calls that touch this much would only push each other out of the cache, and a streamed line is not read first.
STREAMED_BYTES = 12 << 20

_SHORT = 2048
_LINE = ir.VectorType(I64, 8)
_memcpy = types.ExternalFunction("memcpy", types.int64(*[types.int64] * 3))


def _line_mover(streams: bool) -> Any:
    @intrinsic
    def move(_typing: Any, target: Any, source: Any) -> Any:
        def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> None:
            line, place = builder.load(pointer(builder, args[1], _LINE), align=1), pointer(builder, args[0], _LINE)
            if streams:
                store_streaming(builder, line, place)
            else:
                builder.store(line, place, align=1)

        return types.void(types.int64, types.int64), emit

    return move


_copy_line, _stream_line = _line_mover(False), _line_mover(True)


@helper
def copy(target: int, source: int, nbytes: int, streams: bool) -> None:
    # memcpy's string instruction is many times slower on AMD CPUs unless both ends are aligned.
    if nbytes < _SHORT or not (streams or (target | source) & 63):
        _memcpy(target, source, nbytes)
        return
    start = -target & 63
    stop = start + (nbytes - start & -64)
    _memcpy(target, source, start)
    _memcpy(target + stop, source + stop, nbytes - stop)
    if streams:
        for offset in range(start, stop, 64):
            _stream_line(target + offset, source + offset)
        finish_streaming()
    else:
        for offset in range(start, stop, 64):
            _copy_line(target + offset, source + offset)


@helper
def copy_both(target: int, source: int, second_target: int, second_source: int, nbytes: int, streams: bool) -> None:
    """Two copies in step, so that their waits overlap. Only the first may stream. The second may overwrite `source`."""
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
        finish_streaming()


@helper
def release(address: int, nbytes: int) -> None:
    """Spoil bytes that have been read. Their writer takes a written cache line back far sooner than a shared one."""
    for offset in range(0, nbytes, 64):
        words_at(address + offset)[0] = 0


@helper
def take(target: int, source: int, nbytes: int, streams: bool) -> None:
    """`copy` and `release`, in one pass where it can be."""
    whole = 0 if streams else nbytes & -64
    for offset in range(0, whole, 64):
        _copy_line(target + offset, source + offset)
        words_at(source + offset)[0] = 0
    copy(target + whole, source + whole, nbytes - whole, streams)
    release(source + whole, nbytes - whole)
