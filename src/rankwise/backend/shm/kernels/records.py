"""The structs and constants that kernels share with Python. Every field is a 64-bit integer."""

import numpy as np


def record(*fields: str) -> np.dtype:
    return np.dtype([(field, np.int64) for field in fields], align=True)


def round_up(nbytes: int, unit: int) -> int:
    """`unit` is a power of two."""
    return (nbytes + unit - 1) & -unit


PAGE = 4096
LINE = 128  # two cache lines, since CPUs fetch them in pairs

# What a rank publishes about its call. It fills one cache line, so a peer that sees the flag has the rest too.
HEADER = record(
    "phase",  # the flag: how many barriers this rank has reached
    "sequence",  # how many calls this rank has begun
    "opcode",
    "nbytes",
    "checksum",  # of the span sizes; the ranks' checksums add up to 0 if every send is as long as its receive
    "longest",  # the bytes in the longest span
    "region",  # the id of the region that holds the input, the negated id if it holds the output, or 0
    "location",  # plus a peer's own address of the region, this gives its address of the tensor or of a span
)
SPAN = record("address", "nbytes")  # what a rank sends to one peer, or receives from it
REGION = record("identity", "nbytes")  # at the start of a region: the mapping that one `rw.empty` call makes
CPU_OFFSET = 2 * LINE  # in a control block, after its two headers: the CPU that the rank last ran on
SPANS_OFFSET = 3 * LINE  # in a control block: a SPAN received from each rank, then one sent to each

OPERANDS = ("opcode", "output", "output_bytes", "input", "input_bytes", "region")
CHANNEL = record(  # private to its rank
    *("rank", "size", "index", "channel_count"),
    *("sequence", "phase", "round"),  # counts of calls, of barriers, and of those barriers that switch staging buffers
    *("control_blocks", "rank_stride", "buffers_offset", "buffer_bytes", "slot_bytes", "futex", "failed"),
    "spin_ns",
    "thread",  # the rank's main thread, or 0; any other spins only briefly at the start of a call
    "watchdog",  # a Python callable that raises if the group has failed
    "migrate",  # a Python callable that moves the thread off a CPU, or 0 where ranks outnumber CPUs
    "reduce",  # the address of `reductions.reduce`
    *("sources", "targets"),  # its arguments: arrays with an address for each rank
    "longest",  # the bytes in any rank's longest span, in the current call
    "busy",  # set during a call, since `watchdog` may run a signal handler that makes another
    "streamed_calls",  # how many calls wrote their output with non-temporal stores
    *OPERANDS,  # of the call that returned NEEDS_ALL_CHANNELS
)

LISTED = -1  # in place of an address: the operand is a list, whose spans are already in the control block
HEADERS_ONLY = -1  # in place of a region: compare headers, and move no data
IN_PLACE_BYTES = 32 << 10  # below it, staging is quicker than the second barrier that reading in place needs
# What a collective kernel returns.
FINISHED, MISMATCHED, OVERLAPPING, NEEDS_ALL_CHANNELS, DECLINED, REENTERED = range(6)

P2P_STATE = record(  # private to its rank
    *("rank", "futexes", "rings", "rank_stride", "ring_stride", "capacity", "bounce_bytes"),
    *("thread", "migrate"),  # as in a CHANNEL
    "peers",  # a PEER_STATE for each
)
PEER_STATE = record(
    *("written", "seen_read"),  # the counters of the ring to the peer: this rank's, and the peer's when last loaded
    *("read", "seen_written"),  # and of the ring from it
    *("send_stop", "receive_stop"),  # where in their messages the current fragments end
    *("sending", "receiving"),  # their bounce buffers, as offsets from the first ring, or 0
    *("newer", "older"),  # the free bounce buffers that this rank owns, likewise
)
ENVELOPE = record("tag", "opcode", "nbytes", "cpu", "bounce")  # precedes each fragment in a ring
RING_DATA = 2 * LINE  # where a ring's data starts, after its counts of bytes written and of bytes read
UNSTARTED = -1  # in place of the bytes moved: not even the envelope has been
WHOLE = -2  # in place of the bytes moved: all of them
