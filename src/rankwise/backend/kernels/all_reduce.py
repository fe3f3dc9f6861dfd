"""All-reduce, in three forms that give the same bits."""

from rankwise.backend.kernels.intrinsics import call_c, copy, header_at, helper, words_at
from rankwise.backend.kernels.records import FINISHED, HEADERS_ONLY, MISMATCHED
from rankwise.backend.kernels.steps import (
    ALL_SHARED,
    DISAGREED,
    SOME_SHARED,
    Lane,
    flag,
    in_region,
    meet,
    share_start,
    staging,
    take_step,
)
from rankwise.backend.kernels.words import arithmetic_of

_ONE_STEP_BYTES = 32 << 10  # read by each rank


@helper
def all_reduce(lane: Lane, lanes: int, word: int, address: int, total_bytes: int, region: int) -> int:
    start = share_start(total_bytes, lane.index, lanes)
    nbytes = share_start(total_bytes, lane.index + 1, lanes) - start
    address += start
    moves_data = region != HEADERS_ONLY and lane.size > 1
    small = nbytes * lane.size <= _ONE_STEP_BYTES
    if small or not in_region(region, address, nbytes):
        region = 0

    # The first chunk travels with the header, unless it may not need to travel at all.
    if moves_data and small:
        copy(staging(lane, lane.rank, lane.step + 1), address, nbytes)
    elif moves_data and not region:
        _stage_for_peers(lane, address, min(nbytes, lane.chunk))
    found = meet(lane, word, total_bytes, 0, 0, region, address - region)
    if found == DISAGREED:
        return MISMATCHED
    if not moves_data:
        return FINISHED

    if small:
        _reduce_staged(lane, word, address, 0, nbytes, 1)
    elif found == ALL_SHARED:
        _reduce_in_place(lane, word, region, nbytes)
    else:
        for offset in range(0, nbytes, lane.chunk):
            length = min(lane.chunk, nbytes - offset)
            if offset or found == SOME_SHARED:
                _stage_for_peers(lane, address + offset, length)
                take_step(lane)
            _reduce_and_gather(lane, word, address + offset, length)
    return FINISHED


@helper
def _stage_for_peers(lane: Lane, address: int, nbytes: int) -> None:
    """Stage all of a chunk but the share that this rank reduces."""
    buffer = staging(lane, lane.rank, lane.step + 1)
    start, stop = share_start(nbytes, lane.rank, lane.size), share_start(nbytes, lane.rank + 1, lane.size)
    copy(buffer, address, start)
    copy(buffer + stop, address + stop, nbytes - stop)


@helper
def _reduce_staged(lane: Lane, word: int, address: int, start: int, stop: int, copies: int) -> None:
    """Reduce a range of the staged chunks into the tensor and, with two copies, into the next staging buffer too."""
    sources, targets = words_at(lane.sources), words_at(lane.targets)
    for peer in range(lane.size):
        sources[peer] = staging(lane, peer, lane.step) + start
    sources[lane.rank] = targets[0] = address + start
    targets[1] = staging(lane, lane.rank, lane.step + 1)
    call_c(lane.reducer, (arithmetic_of(word), lane.sources, lane.size, lane.targets, copies, stop - start))


@helper
def _reduce_and_gather(lane: Lane, word: int, address: int, nbytes: int) -> None:
    """Each rank reduces its share of a staged chunk, then copies the others' results."""
    start, stop = share_start(nbytes, lane.rank, lane.size), share_start(nbytes, lane.rank + 1, lane.size)
    _reduce_staged(lane, word, address, start, stop, 2)
    take_step(lane)
    for distance in range(1, lane.size):
        peer = (lane.rank + distance) % lane.size
        start, stop = share_start(nbytes, peer, lane.size), share_start(nbytes, peer + 1, lane.size)
        copy(address + start, staging(lane, peer, lane.step), stop - start)


@helper
def _reduce_in_place(lane: Lane, word: int, region: int, nbytes: int) -> None:
    """Each rank reads its share of every rank's tensor, and writes the result back to all of them."""
    start, stop = share_start(nbytes, lane.rank, lane.size), share_start(nbytes, lane.rank + 1, lane.size)
    for peer in range(lane.size):
        words_at(lane.sources)[peer] = region + header_at(flag(lane, peer, lane.step)).location + start
    call_c(lane.reducer, (arithmetic_of(word), lane.sources, lane.size, lane.sources, lane.size, stop - start))
    take_step(lane)
