"""A call packed into one 64-bit opcode, which tells a kernel what to do and lets ranks compare their calls."""

from enum import IntEnum


class Kind(IntEnum):
    ALL_REDUCE = 0
    REDUCE = 1
    REDUCE_SCATTER = 2
    ALL_GATHER = 3
    BROADCAST = 4
    GATHER = 5
    SCATTER = 6
    ALL_TO_ALL = 7
    BARRIER = 8


class Reduction(IntEnum):
    """Numbered as in `torch.distributed.ReduceOp`."""

    SUM = 0
    AVG = 1
    PRODUCT = 2
    MIN = 3
    MAX = 4
    BAND = 5
    BOR = 6
    BXOR = 7
    PREMUL_SUM = 8


class Pattern(IntEnum):
    """Which part of a tensor goes to, or comes from, each peer."""

    WHOLE = 0  # all of it for each peer
    SPLIT = 1  # an equal part for each peer
    ROOT = 2  # all of it for the root, and nothing for the others
    WHOLE_IF_ROOT = 3  # as WHOLE on the root, and nothing on other ranks


FLOATS = ("float32", "float64", "bfloat16", "float16")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
COMPLEX = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_COPIED = ("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn_x2")
DTYPES = (*FLOATS, *INTEGERS, "bool", *COMPLEX, *_COPIED)

_FIELD_BITS = (4, 4, 8, 2, 22, 23)  # kind, op, dtype, place, root, following


def encode(*fields: int) -> int:
    opcode = 0
    for field, bits in zip(reversed(fields), reversed(_FIELD_BITS), strict=True):
        opcode = opcode << bits | field
    return opcode


def decode(opcode: int) -> list[int]:
    fields = []
    for bits in _FIELD_BITS:
        opcode, field = divmod(opcode, 1 << bits)
        fields.append(field)
    return fields


def opcode_of(kind: int, op: int, dtype: int, root: int) -> int:
    """`encode` for kernels."""
    return kind | op << 4 | dtype << 8 | root << 18


def kind_of(opcode: int) -> int:
    return opcode & 0xF


def arithmetic_of(opcode: int) -> int:
    """The reduction and the dtype together, which select the loop in `shm/kernels/reductions.py`."""
    return opcode >> 4 & 0xFFF


def root_of(opcode: int) -> int:
    return opcode >> 18 & 0x3FFFFF


def patterns(kind: int) -> tuple[int, int]:
    """The patterns of a collective's output and of its input."""
    if kind == Kind.ALL_GATHER.value:
        return Pattern.SPLIT.value, Pattern.WHOLE.value
    if kind == Kind.REDUCE_SCATTER.value:
        return Pattern.WHOLE.value, Pattern.SPLIT.value
    if kind == Kind.ALL_TO_ALL.value:
        return Pattern.SPLIT.value, Pattern.SPLIT.value
    if kind == Kind.BROADCAST.value or kind == Kind.SCATTER.value:
        return Pattern.ROOT.value, Pattern.WHOLE_IF_ROOT.value
    if kind == Kind.REDUCE.value or kind == Kind.GATHER.value:
        return Pattern.WHOLE_IF_ROOT.value, Pattern.ROOT.value
    return Pattern.WHOLE.value, Pattern.WHOLE.value


def can_reduce(dtype: str, op: Reduction) -> bool:
    if dtype in COMPLEX:
        return op <= Reduction.AVG
    if dtype in FLOATS:
        return op <= Reduction.MAX
    return op <= Reduction.BXOR and (dtype in INTEGERS or (dtype == "bool" and op != Reduction.AVG))
