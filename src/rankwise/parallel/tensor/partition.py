"""Which features of a split dimension each rank holds. Pure arithmetic; shares may be uneven and are never padded."""

from dataclasses import dataclass

from rankwise.errors import UnsupportedError
from rankwise.plan import Heads, Split
from rankwise.shards import Range


class SplitError(UnsupportedError):
    """Tensor parallelism cannot split this model. A command joins `fault` to a remedy of its own, which names flags."""

    def __init__(self, fault: str, remedy: str = "", flag_remedy: str = "") -> None:
        super().__init__(f"{fault} {remedy}".rstrip())
        self.fault, self.flag_remedy = fault, flag_remedy or remedy


@dataclass(frozen=True)
class HeadShare:
    """One rank's heads. A rank holds whole groups of heads, or else part of one group and a copy of its key/value."""

    query: Range
    key_value: Range
    owns_key_value: bool


@dataclass(frozen=True)
class Cut:
    """One rank's part of one dimension of a parameter."""

    dim: int
    ranges: tuple[Range, ...]
    owned: tuple[Range, ...]
    copied: tuple[Range, ...] = ()
    """Where, in this rank's shard, lies a key/value head that other ranks may hold too."""
    copied_head: int = 0
    key_value_heads: int = 0


def even_range(count: int, rank: int, size: int) -> Range:
    base, extra = divmod(count, size)
    start = rank * base + min(rank, extra)
    return start, start + base + (rank < extra)


def share_heads(heads: Heads, rank: int, size: int) -> HeadShare:
    group = heads.query // heads.key_value
    if size <= heads.key_value:
        start, stop = even_range(heads.key_value, rank, size)
        return HeadShare((start * group, stop * group), (start, stop), owns_key_value=True)
    holders = [even_range(size, head, heads.key_value) for head in range(heads.key_value)]
    head, (first, last) = next((head, ranks) for head, ranks in enumerate(holders) if rank < ranks[1])
    start, stop = even_range(group, rank - first, last - first)
    return HeadShare((head * group + start, head * group + stop), (head, head + 1), owns_key_value=rank == first)


def cut_features(name: str, length: int, dim: int, split: Split, rank: int, size: int) -> Cut:
    """Cut each of `split.parts` equal parts evenly."""
    if not isinstance(split.parts, int):
        raise UnsupportedError(f"{name} has the parts {split.parts}, so Plan.heads must name its attention module.")
    units, remainder = divmod(length, split.parts * split.unit)
    if remainder:
        raise SplitError(
            f"{name} has {length} features, which are not {split.parts} equal parts in units of {split.unit}.",
            "Correct its Split in the plan.",
        )
    if units < size:
        fault, remedy = f"tp={size} cannot split {name}: it has {units} features.", f"Use tp of {units} or less"
        raise SplitError(fault, f"{remedy}, or pp.", f"{remedy}, or --pp.")
    start, stop = even_range(units, rank, size)
    ranges = tuple(
        ((part * units + start) * split.unit, (part * units + stop) * split.unit) for part in range(split.parts)
    )
    return Cut(dim, ranges, ranges)


def cut_heads(name: str, length: int, dim: int, split: Split, heads: Heads, rank: int, size: int) -> Cut:
    """Cut each fused part between its heads."""
    parts = ("q",) * split.parts if isinstance(split.parts, int) else split.parts
    counts = [heads.query if part == "q" else heads.key_value for part in parts]
    width, remainder = divmod(length, sum(counts))
    if remainder:
        raise SplitError(
            f"{name} has {length} features, which are not {' + '.join(map(str, counts))} heads of one width.",
            "Correct its parts or its Heads in the plan.",
        )
    share = share_heads(heads, rank, size)
    ranges, owned, copied = [], [], []
    offset = local_offset = 0
    for part, count in zip(parts, counts, strict=True):
        start, stop = (width * head for head in (share.query if part == "q" else share.key_value))
        ranges.append((offset + start, offset + stop))
        if part == "q" or share.owns_key_value:
            owned.append(ranges[-1])
        if part == "kv" and size > heads.key_value:
            copied.append((local_offset, local_offset + width))
        offset += count * width
        local_offset += stop - start
    return Cut(dim, tuple(ranges), tuple(owned), tuple(copied), share.key_value[0], heads.key_value)
