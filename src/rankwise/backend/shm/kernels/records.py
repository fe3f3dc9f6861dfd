"""The records and constants that kernels share with Python. Every field is a 64-bit integer."""

import numpy as np


def _record(*fields: str) -> np.dtype:
    return np.dtype([(field, np.int64) for field in fields], align=True)


def round_up(nbytes: int, unit: int) -> int:
    """`unit` is a power of two."""
    return (nbytes + unit - 1) & -unit


PAGE = 4096
LINE = 128  # two cache lines, since CPUs fetch them in pairs

# One cache line, so a peer that sees the step has the header too. Ranks use their two headers in turn.
HEADER = _record(
    "step",  # the flag: how many steps this rank has reached
    "number",  # of the call
    "word",
    "nbytes",
    "balance",  # a checksum of part sizes; the ranks' balances add up to 0 if every send fits its receive
    "longest",  # part
    "region",  # the identity of the `rw.empty` region that holds the input, minus that for the output, or 0
    "location",  # of the tensor within that region
)
SPAN = _record("address", "nbytes")
SEAT = 2 * LINE  # where a desk says which core its rank last ran on
TABLES = 3 * LINE  # where a desk's spans start: one received from each rank, then one sent to each
REGION = _record("identity", "nbytes")  # at the start of every `rw.empty` mapping

OPERANDS = ("word", "output", "output_bytes", "input", "input_bytes", "region")
LANE = _record(
    *("rank", "size", "index", "lanes", "step", "turn", "number"),
    *("desks", "desk_stride", "buffers_offset", "buffer_bytes", "tray_bytes", "bell", "failed"),
    "spin_ns",
    "thread",  # the only one that may spin for that long at the start of a call; 0 for any
    "watch",  # a Python callable
    "change_core",  # another, or 0 where ranks outnumber cores
    "reducer",  # a C function
    *("sources", "targets"),  # room for an address for each rank
    "longest",  # part on any rank, in the current call
    "busy",  # in a call, from which `watch` may run a signal handler
    *OPERANDS,  # of a call that wants threads
)

LISTED = -1  # in place of an address: the spans are already in the table
HEADERS_ONLY = -1  # in place of a region: compare headers, and move no data
IN_PLACE_BYTES = 32 << 10  # below it, trays are quicker than the second step that reading in place needs
FINISHED, MISMATCHED, OVERLAPPING, WANTS_THREADS, DECLINED, REENTERED = range(6)

TORCH = _record(
    *("tensor_type", "list_type"),
    *("get_device_type", "get_layout", "is_contiguous", "get_dtype", "get_data_ptr", "get_numel"),  # in C
    *("get_storage_offset", "is_neg", "bump_version"),  # likewise
    "version_counter",  # the word of a TensorImpl that points to it
    "region_of",  # a Python callable
    "options",  # an OPTIONS_FIELDS for each kind of call
    "dtypes",  # a DTYPE_FACTS for each of torch's dtype codes
)
OPTIONS_FIELDS = _record("type", "asynchronous", "op", "root")  # offsets within the struct, or -1
DTYPE_FACTS = _record("index", "itemsize", "ops")  # a bit for each operator that applies

MAIL = _record(
    *("rank", "bells", "rings", "rank_stride", "ring_stride", "capacity", "crate_bytes"),
    *("thread", "change_core"),  # as in a LANE
    "crates",  # a CRATES for each peer
)
CRATES = _record("newer", "older", "filling", "emptying")  # offsets from the first ring, or 0; the first two are spare
ENVELOPE = _record("tag", "word", "nbytes", "seat", "crate")
RING_DATA = 2 * LINE  # after the counts of bytes written and of bytes read
UNSTARTED = -1  # in place of the bytes moved: not even the envelope
WHOLE = -2  # likewise: all of them
