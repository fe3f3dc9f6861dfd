"""What Python and the kernels agree on: block sizes, and the record that describes a call."""

from rankwise.ops.variant import Variant

QUERY_BLOCK = KEY_BLOCK = 64
ROW_GAP = 64  # bytes after each packed row, so that a column does not fall into a few cache sets

TENSORS = ("query", "key", "value", "out", "out_grad", "query_grad", "key_grad", "value_grad")
"""Each takes five integers of the record: its address; its strides in bytes by row, head and token; its item size."""
INTEGERS = (
    *("rows", "heads", "key_heads", "queries", "keys", "width", "value_width"),
    *("parts", "ranges", "ranges_stride", "visible", "visible_stride", "sinks", "statistics"),
    *("scale", "softcap", "keep_scale", "drop_below", "seed", "next_unit"),
)
"""These follow the tensors. `scale`, `softcap` and `keep_scale` are the bits of a float."""


def strip_size(variant: Variant) -> int:
    """Queries in a register tile. Head widths are multiples of this."""
    return 2 * variant.lanes


def padded(size: int, multiple: int) -> int:
    return size + -size % multiple


def scratch_bytes(keys: int, width: int, value_width: int) -> int:
    """The most that one thread needs, in either direction."""
    row = 4 * max(width, value_width) + ROW_GAP
    return padded(keys, KEY_BLOCK) * (5 * row + 4) + QUERY_BLOCK * (8 * row + 16 * KEY_BLOCK + 64)
