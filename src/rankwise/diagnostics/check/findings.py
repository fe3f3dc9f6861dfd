"""What one rank can tell, alone, from a wrong result."""

from dataclasses import dataclass

import torch

from rankwise.diagnostics.collectives import Case, Route
from rankwise.diagnostics.data import bits

BIT_FLIP = "bit flip"
STALE = "stale result"
MISSING = "missing contribution"
MISPLACED = "misplaced block"
ALTERED = "altered contribution"
UNKNOWN = "wrong values"
MALFORMED = "wrong shape or type"
DISAGREES = "ranks disagree"
UNREPEATABLE = "not repeatable"

RESULT = -1  # an origin beside the ranks: the finished result was spoiled, not one sender's data


@dataclass(frozen=True)
class Trace:
    """Whose data were spoiled in one output block."""

    route: Route
    origins: frozenset[int]  # those that would each explain it; empty if none does
    chance: float = 0.0  # that an innocent sender would explain it as well; 0 where the origin is certain
    whole: bool = False  # all of the block is wrong
    samples: tuple[tuple[float, ...], ...] = ()  # of a sum's wrong elements: each sender's value, and then the error


@dataclass(frozen=True)
class Finding:
    pattern: str
    detail: str
    traces: tuple[Trace, ...]
    got: float | str
    wanted: float | str
    index: int | None = None  # of the first wrong element, in the flattened output
    wrong: int = 0
    elements: int = 0
    of_repeat: bool = False  # found by comparing the call with its first run


def first_wrong(case: Case, got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor) -> dict:
    """The fields of a `Finding` that say where three [blocks, count] tensors part."""
    index = int(case.join(wrong).view(torch.uint8).flatten().argmax())
    found, right = (case.join(blocks).flatten()[index].item() for blocks in (got, wanted))
    count = int(torch.count_nonzero(wrong))
    return {"index": index, "got": found, "wanted": right, "wrong": count, "elements": wrong.numel()}


def bit_flips(values: torch.Tensor) -> torch.Tensor:
    """Each value with each of its bits flipped, along a new last dimension."""
    masks = (1 << torch.arange(8 * values.element_size())).to(bits(values).dtype)
    return (bits(values).unsqueeze(-1) ^ masks).view(values.dtype)


def difference(case: Case, route: Route, got: torch.Tensor, other: torch.Tensor, of_repeat: bool) -> Finding:
    """Two float sums, both within the bound, that should have had the same bits."""
    wrong = bits(got) != bits(other)
    one_bit_apart = (bits(bit_flips(got[wrong][:64])) == bits(other[wrong][:64]).unsqueeze(-1)).any(-1).all()
    pattern = BIT_FLIP if one_bit_apart else UNREPEATABLE if of_repeat else DISAGREES
    detail = f"within the bound, but not the bits of {'the first run of this call' if of_repeat else 'the other ranks'}"
    traces = (Trace(route, frozenset(), chance=1.0),)
    return Finding(pattern, detail, traces, of_repeat=of_repeat, **first_wrong(case, got, other, wrong))
