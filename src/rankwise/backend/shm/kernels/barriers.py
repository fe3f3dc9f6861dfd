"""The one way in which ranks synchronise: a barrier on the flags in their headers. Its phase counts barriers.

A rank has two headers, and uses them in turn, by the parity of the phase. What it writes for barrier n, its peers read
between barriers n and n + 1. It writes there again for n + 2, having passed n + 1, by when they have finished.
Counters never reset.
"""

from typing import Any

from rankwise.backend.opcodes import Kind
from rankwise.backend.shm.kernels.records import CHANNEL, CPU_OFFSET, HEADER, LINE, REGION
from rankwise.backend.shm.kernels.waiting import (
    SLEEP_NS,
    SLEEPERS,
    avoid_cpu,
    cpu_tag,
    futex_wait,
    in_background,
    is_this_cpu,
    now_ns,
    sched_yield,
    spin_until,
    wake,
)
from rankwise.ops.intrinsics import atomic_add, atomic_load, atomic_store, call_python, jitable, pointer_cast

Channel = Any  # a records.CHANNEL
channel_at, _header_at, _region_at = map(pointer_cast, (CHANNEL, HEADER, REGION))

# What `exchange_headers` finds: a mismatch, or whether no, some or all ranks have their tensor in one region.
HEADERS_DIFFER, NONE_IN_REGION, SOME_IN_REGION, ALL_IN_REGION = range(4)

_POLL_NS = 1_000
_BACKGROUND_SPIN_NS = 10_000  # a background thread that spins takes the core from its own rank's computation
_LONGEST_GAP_NS = 6 * SLEEP_NS  # a longer sleep means that the process was paused, as in `rankwise.clock`
_MULTI_CHANNEL_BYTES = 4 << 20
_ALL_REDUCE = Kind.ALL_REDUCE.value


@jitable
def control_block(channel: Channel, peer: int) -> int:
    return channel.control_blocks + peer * channel.rank_stride


@jitable
def _flag_address(channel: Channel, peer: int, phase: int) -> int:
    """A peer's flag is the first field of its header for that phase."""
    return control_block(channel, peer) + (phase & 1) * LINE


@jitable
def _cpu_address(channel: Channel, peer: int) -> int:
    return control_block(channel, peer) + CPU_OFFSET


@jitable
def header_of(channel: Channel, peer: int, phase: int) -> Any:
    return _header_at(_flag_address(channel, peer, phase))


@jitable
def barrier(channel: Channel) -> None:
    """A barrier within a call. Even a background thread spins in full, since one sleeper makes its peers sleep."""
    _arrive_and_wait(channel, channel.spin_ns)


@jitable
def _arrive_and_wait(channel: Channel, spin_ns: int) -> None:
    channel.phase += 1
    if atomic_load(_cpu_address(channel, channel.rank)) != cpu_tag(channel):
        atomic_store(_cpu_address(channel, channel.rank), cpu_tag(channel))
    atomic_store(_flag_address(channel, channel.rank, channel.phase), channel.phase)
    if atomic_load(channel.futex + SLEEPERS) and _all_arrived(channel):
        wake(channel.futex)  # only the last to arrive wakes the others, so they wake once a barrier
    for peer in range(channel.size):
        if not spin_until(_flag_address(channel, peer, channel.phase), channel.phase, _POLL_NS):
            if not _spin_for(channel, peer, spin_ns):
                _sleep_until_all_arrive(channel)
            avoid_cpu(channel, atomic_load(_cpu_address(channel, peer)))
    if atomic_load(channel.failed):
        call_python(channel.watchdog, 0)


@jitable
def _spin_for(channel: Channel, peer: int, spin_ns: int) -> bool:
    """Whether the peer arrives in that time."""
    deadline = now_ns() + spin_ns - _POLL_NS
    while now_ns() < deadline:
        if _blocks_late_peer(channel):
            sched_yield()
        if spin_until(_flag_address(channel, peer, channel.phase), channel.phase, _POLL_NS):
            return True
    return False


@jitable
def _blocks_late_peer(channel: Channel) -> bool:
    """Whether a late rank needs this CPU. Linux sometimes puts two ranks on one even when there are enough."""
    for peer in range(channel.size):
        if is_this_cpu(atomic_load(_cpu_address(channel, peer))) and _is_late(channel, peer):
            return True
    return False


@jitable
def _is_late(channel: Channel, peer: int) -> bool:
    return atomic_load(_flag_address(channel, peer, channel.phase)) < channel.phase


@jitable
def _all_arrived(channel: Channel) -> bool:
    for peer in range(channel.size):  # noqa: SIM110 (Numba has no generators here)
        if _is_late(channel, peer):
            return False
    return True


@jitable
def _sleep_until_all_arrive(channel: Channel) -> None:
    waited, read_at = 0, now_ns()
    while True:
        seen = atomic_load(channel.futex)
        atomic_add(channel.futex + SLEEPERS, 1)
        if not _all_arrived(channel) and not atomic_load(channel.failed):
            futex_wait(channel.futex, seen)
        atomic_add(channel.futex + SLEEPERS, -1)
        if _all_arrived(channel):
            return
        previous, read_at = read_at, now_ns()
        waited += min(read_at - previous, _LONGEST_GAP_NS)
        if atomic_load(channel.futex) == seen:
            call_python(channel.watchdog, waited)


@jitable
def exchange_headers(
    channel: Channel, opcode: int, nbytes: int, checksum: int, longest: int, identity: int, location: int
) -> int:
    """The first barrier of every call: publish this rank's header, and compare it with all the others."""
    channel.sequence += 1
    own = header_of(channel, channel.rank, channel.phase + 1)
    own.sequence, own.opcode, own.nbytes, own.checksum = channel.sequence, opcode, nbytes, checksum
    own.longest, own.region, own.location = longest, identity, location
    spin_ns = min(channel.spin_ns, _BACKGROUND_SPIN_NS) if in_background(channel) else channel.spin_ns
    _arrive_and_wait(channel, spin_ns)

    agreed, same_region, any_region, total = True, True, False, 0
    for peer in range(channel.size):
        header = header_of(channel, peer, channel.phase)
        agreed &= header.opcode == opcode and (opcode & 0xF != _ALL_REDUCE or header.nbytes == nbytes)
        same_region &= header.region == identity
        any_region |= header.region != 0
        total += header.checksum
        longest = max(longest, header.longest)
    channel.longest = longest
    if not agreed or total != 0:
        return HEADERS_DIFFER
    if not any_region:
        return NONE_IN_REGION
    return ALL_IN_REGION if same_region else SOME_IN_REGION


@jitable
def needs_all_channels(channel: Channel, active_channels: int) -> bool:
    """Whether the call is large enough to restart on all channels. All ranks give the same answer."""
    return active_channels < channel.channel_count and channel.longest * channel.size >= _MULTI_CHANNEL_BYTES


@jitable
def region_id(region: int) -> int:
    return _region_at(region).identity if region > 0 else 0


@jitable
def in_region(region: int, address: int, nbytes: int) -> bool:
    return region > 0 and region <= address and address + nbytes <= region + _region_at(region).nbytes


@jitable
def shard_start(nbytes: int, index: int, count: int) -> int:
    """Where shard `index` starts, when `nbytes` are cut at cache lines into `count` shards."""
    return min(nbytes, index * (((nbytes + count - 1) // count + 63) & -64))
