"""All-reduce, by one of three algorithms that give the same bits:

one-shot   small tensors: every rank stages its whole tensor, and every rank reduces all of them
two-shot   chunk by chunk, a reduce-scatter and an all-gather through the staging buffers
in place   `rw.empty` tensors: every rank reduces its shard straight from and into all ranks' tensors
"""

from rankwise.backend.opcodes import arithmetic_of
from rankwise.backend.shm.kernels.barriers import (
    ALL_IN_REGION,
    HEADERS_DIFFER,
    NONE_IN_REGION,
    Channel,
    barrier,
    exchange_headers,
    header_of,
    in_region,
    needs_all_channels,
    region_id,
    shard_start,
)
from rankwise.backend.shm.kernels.records import FINISHED, HEADERS_ONLY, MISMATCHED, NEEDS_ALL_CHANNELS
from rankwise.backend.shm.kernels.staging import all_reduce_slot, common_slot, common_slot_bytes, copy, copy_both
from rankwise.ops.intrinsics import call_c, integers_at, jitable

_ONE_SHOT_BYTES = 64 << 10  # the most that a rank reads, over all peers


@jitable
def all_reduce(channel: Channel, active_channels: int, opcode: int, address: int, total_bytes: int, region: int) -> int:
    start = shard_start(total_bytes, channel.index, active_channels)
    nbytes = shard_start(total_bytes, channel.index + 1, active_channels) - start
    address += start
    moves_data = region != HEADERS_ONLY and channel.size > 1
    small = nbytes * channel.size <= _ONE_SHOT_BYTES and nbytes <= common_slot_bytes(channel)
    if small or not in_region(region, address, nbytes):
        region = 0
    chunk = channel.slot_bytes * channel.size

    # Staging the first chunk before the headers are compared saves a barrier. An in-place call stages nothing.
    if moves_data and small:
        copy(common_slot(channel, channel.rank, channel.round + 1), address, nbytes, False)
    elif moves_data and not region:
        _stage_shards(channel, address, min(nbytes, chunk))
    longest = total_bytes // channel.size
    agreement = exchange_headers(channel, opcode, total_bytes, 0, longest, region_id(region), address - region)
    if agreement == HEADERS_DIFFER:
        return MISMATCHED
    if not moves_data:
        return FINISHED
    if needs_all_channels(channel, active_channels):
        return NEEDS_ALL_CHANNELS

    if small:
        channel.round += 1
        _one_shot(channel, opcode, address, nbytes)
    elif agreement == ALL_IN_REGION:
        _reduce_in_place(channel, opcode, region, nbytes)
    else:
        staged = agreement == NONE_IN_REGION
        for offset in range(0, nbytes, chunk):
            length = min(chunk, nbytes - offset)
            if not staged:
                _stage_shards(channel, address + offset, length)
            if offset or not staged:
                barrier(channel)
            staged = offset + 2 * chunk <= nbytes
            _two_shot(channel, opcode, address + offset, length, staged)
    return FINISHED


@jitable
def _shard(channel: Channel, owner: int, nbytes: int) -> tuple[int, int]:
    """The start and length of the shard that `owner` reduces."""
    start = shard_start(nbytes, owner, channel.size)
    return start, shard_start(nbytes, owner + 1, channel.size) - start


@jitable
def _stage_shards(channel: Channel, address: int, nbytes: int) -> None:
    """Copy the shard that each peer reduces into the slot for that peer."""
    for peer in range(channel.size):
        if peer != channel.rank:
            start, length = _shard(channel, peer, nbytes)
            copy(all_reduce_slot(channel, channel.rank, peer), address + start, length, False)


@jitable
def _one_shot(channel: Channel, opcode: int, address: int, nbytes: int) -> None:
    """Every rank reduces the whole tensor, which saves the second barrier."""
    for peer in range(channel.size):
        integers_at(channel.sources)[peer] = common_slot(channel, peer, channel.round)
    integers_at(channel.sources)[channel.rank] = integers_at(channel.targets)[0] = address
    call_c(channel.reduce, arithmetic_of(opcode), channel.sources, channel.size, channel.targets, 1, 0, nbytes)


@jitable
def _two_shot(channel: Channel, opcode: int, address: int, nbytes: int, refills: bool) -> None:
    """Reduce this rank's shard of a chunk into its tensor and the peers' slots, then gather theirs from its own slots.

    With `refills`, the same pass stages the next chunk, which must be as long.
    """
    start, length = _shard(channel, channel.rank, nbytes)
    for peer in range(channel.size):
        integers_at(channel.sources)[peer] = all_reduce_slot(channel, peer, channel.rank)
    integers_at(channel.sources)[channel.rank] = address + start
    _reduce_into_all(channel, opcode, length)
    for peer in range(channel.size):
        if peer != channel.rank:
            start, length = _shard(channel, peer, nbytes)
            slot = all_reduce_slot(channel, channel.rank, peer)
            if refills:
                copy_both(address + start, slot, slot, address + nbytes + start, length, False)
            else:
                copy(address + start, slot, length, False)


@jitable
def _reduce_in_place(channel: Channel, opcode: int, region: int, nbytes: int) -> None:
    """Read this rank's shard of every rank's tensor, and write the result back to all of them."""
    start, length = _shard(channel, channel.rank, nbytes)
    for peer in range(channel.size):
        integers_at(channel.sources)[peer] = region + header_of(channel, peer, channel.phase).location + start
    _reduce_into_all(channel, opcode, length)


@jitable
def _reduce_into_all(channel: Channel, opcode: int, nbytes: int) -> None:
    """Overwrite each of `channel.sources` with their reduction, and wait until every rank has done so."""
    sources, size = channel.sources, channel.size
    call_c(channel.reduce, arithmetic_of(opcode), sources, size, sources, size, 0, nbytes)
    barrier(channel)
