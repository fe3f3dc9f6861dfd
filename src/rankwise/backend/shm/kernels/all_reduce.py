"""All-reduce, in three forms that give the same bits."""

from rankwise.backend.shm.kernels.copies import copy, copy_both
from rankwise.backend.shm.kernels.intrinsics import call_c, header_at, helper, words_at
from rankwise.backend.shm.kernels.opcodes import arithmetic_of
from rankwise.backend.shm.kernels.records import FINISHED, HEADERS_ONLY, MISMATCHED, WANTS_THREADS
from rankwise.backend.shm.kernels.staging import common_tray, common_tray_bytes, lent_tray
from rankwise.backend.shm.kernels.steps import (
    ALL_SHARED,
    DISAGREED,
    NONE_SHARED,
    Lane,
    flag,
    identity_of,
    in_region,
    meet,
    share_start,
    take_step,
    wants_threads,
)

_ONE_STEP_BYTES = 64 << 10  # read by each rank


@helper
def all_reduce(lane: Lane, lanes: int, word: int, address: int, total_bytes: int, region: int) -> int:
    start = share_start(total_bytes, lane.index, lanes)
    nbytes = share_start(total_bytes, lane.index + 1, lanes) - start
    address += start
    moves_data = region != HEADERS_ONLY and lane.size > 1
    small = nbytes * lane.size <= _ONE_STEP_BYTES and nbytes <= common_tray_bytes(lane)
    if small or not in_region(region, address, nbytes):
        region = 0
    chunk = lane.tray_bytes * lane.size

    # The first chunk travels with the header, unless it may not need to travel at all.
    if moves_data and small:
        copy(common_tray(lane, lane.rank, lane.turn + 1), address, nbytes, False)
    elif moves_data and not region:
        _fill_trays(lane, address, min(nbytes, chunk))
    found = meet(lane, word, total_bytes, 0, total_bytes // lane.size, identity_of(region), address - region)
    if found == DISAGREED:
        return MISMATCHED
    if not moves_data:
        return FINISHED
    if wants_threads(lane, lanes):
        return WANTS_THREADS

    if small:
        lane.turn += 1
        _reduce_all(lane, word, address, nbytes)
    elif found == ALL_SHARED:
        _reduce_in_place(lane, word, region, nbytes)
    else:
        filled = found == NONE_SHARED
        for offset in range(0, nbytes, chunk):
            length = min(chunk, nbytes - offset)
            if not filled:
                _fill_trays(lane, address + offset, length)
            if offset or not filled:
                take_step(lane)
            filled = offset + 2 * chunk <= nbytes
            _reduce_and_gather(lane, word, address + offset, length, filled)
    return FINISHED


@helper
def _share(lane: Lane, owner: int, nbytes: int) -> tuple[int, int]:
    """The start and length of the part that a rank reduces."""
    start = share_start(nbytes, owner, lane.size)
    return start, share_start(nbytes, owner + 1, lane.size) - start


@helper
def _fill_trays(lane: Lane, address: int, nbytes: int) -> None:
    for peer in range(lane.size):
        if peer != lane.rank:
            start, length = _share(lane, peer, nbytes)
            copy(lent_tray(lane, lane.rank, peer), address + start, length, False)


@helper
def _reduce_all(lane: Lane, word: int, address: int, nbytes: int) -> None:
    """Every rank does the whole sum, which saves a step."""
    for peer in range(lane.size):
        words_at(lane.sources)[peer] = common_tray(lane, peer, lane.turn)
    words_at(lane.sources)[lane.rank] = words_at(lane.targets)[0] = address
    call_c(lane.reducer, (arithmetic_of(word), lane.sources, lane.size, lane.targets, 1, 0, nbytes))


@helper
def _reduce_and_gather(lane: Lane, word: int, address: int, nbytes: int, refills: bool) -> None:
    """Each rank reduces its share of a chunk into its tensor and the trays lent to it, then empties its own.

    With `refills` the next chunk, which must be as long, goes into them in the same pass.
    """
    start, length = _share(lane, lane.rank, nbytes)
    for peer in range(lane.size):
        words_at(lane.sources)[peer] = address + start if peer == lane.rank else lent_tray(lane, peer, lane.rank)
    _reduce_into_all(lane, word, length)
    for peer in range(lane.size):
        if peer != lane.rank:
            start, length = _share(lane, peer, nbytes)
            tray = lent_tray(lane, lane.rank, peer)
            if refills:
                copy_both(address + start, tray, tray, address + nbytes + start, length, False)
            else:
                copy(address + start, tray, length, False)


@helper
def _reduce_in_place(lane: Lane, word: int, region: int, nbytes: int) -> None:
    """Each rank reads its share of every rank's tensor, and writes the result back to all of them."""
    start, length = _share(lane, lane.rank, nbytes)
    for peer in range(lane.size):
        words_at(lane.sources)[peer] = region + header_at(flag(lane, peer, lane.step)).location + start
    _reduce_into_all(lane, word, length)


@helper
def _reduce_into_all(lane: Lane, word: int, nbytes: int) -> None:
    call_c(lane.reducer, (arithmetic_of(word), lane.sources, lane.size, lane.sources, lane.size, 0, nbytes))
    take_step(lane)
