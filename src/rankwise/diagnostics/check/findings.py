"""What one rank can tell alone from a wrong result, and the search for its values in the run's data."""

from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

import numpy as np
import torch

from rankwise.diagnostics.collectives import Case, Kind, Route
from rankwise.diagnostics.data import PERIOD, STRIDE, Data, bits

RESULT = -1  # an origin beside the ranks: the finished result was corrupted, not one sender's data
MIN_SAMPLE = 4  # fewer values than this match something by luck
_WHOLE_TABLE_SAMPLE, _FULL_SAMPLE = 12, 24
_RECENT_DRAWS = 1024
_DRAWS_PER_SHIFT = pow(STRIDE, -1, PERIOD)


class Pattern(StrEnum):
    BIT_FLIP = "bit flip"
    STALE = "stale result"
    MISSING = "missing contribution"
    MISPLACED = "misplaced block"
    ALTERED = "altered contribution"
    UNKNOWN = "wrong values"
    MALFORMED = "wrong shape or type"
    DISAGREES = "ranks disagree"
    UNREPEATABLE = "not repeatable"


@dataclass(frozen=True)
class BlockTrace:
    """Whose data were corrupted in one output block."""

    route: Route
    origins: frozenset[int]  # those that would each explain it; empty if none does
    chance: float = 0.0  # that a sound sender would explain it as well; 0 where the origin is certain
    whole: bool = False  # all of the block is wrong
    samples: tuple[tuple[float, ...], ...] = ()  # of a sum's wrong elements: each sender's value, and then the error


@dataclass(frozen=True)
class Finding:
    pattern: Pattern
    detail: str
    traces: tuple[BlockTrace, ...]
    got: float | str
    wanted: float | str
    index: int | None = None  # of the first wrong element, in the flattened output
    wrong: int = 0
    elements: int = 0
    of_repeat: bool = False  # found by comparing the call with its first run


def bit_flips(values: torch.Tensor) -> torch.Tensor:
    """Each value with each of its bits flipped, along a new last dimension."""
    masks = (1 << torch.arange(8 * values.element_size())).to(bits(values).dtype)
    return (bits(values).unsqueeze(-1) ^ masks).view(values.dtype)


class Explanation(NamedTuple):
    """What a run of wrong values turned out to be."""

    pattern: Pattern
    detail: str
    origins: tuple[int, ...] = (RESULT,)  # of a sum: all of them at once if `chance` is 0, otherwise any one
    chance: float = 0.0
    foreign: bool = False  # they are another sender's data
    misfit: float = 0.0  # the greatest difference between them and the data found


_EARLIER = Explanation(Pattern.STALE, "the values are those of an earlier call")


def find_match(
    case: Case, data: Data, route: Route, positions: torch.Tensor, values: torch.Tensor
) -> Explanation | None:
    """`values` came at `positions` of a block in place of what `route` names. Whose are they, and from when?"""
    offsets, sought = positions[:_FULL_SAMPLE].numpy() % PERIOD, values[:_FULL_SAMPLE].float().numpy()
    if len(sought) < MIN_SAMPLE or not np.isfinite(sought).all():
        return None
    start, rounded = data.start(case, route), case.entry.reduces and case.dtype.is_floating_point
    # A sum's rounding changes the values. Only a long sample can allow for that without matching by chance.
    tolerance = 0.4 * float(sought.std(dtype=np.float64)) if rounded and len(sought) == _FULL_SAMPLE else 0.0
    kinds: tuple[Kind, ...] = ("int", "float") if case.dtype.is_floating_point else ("int",)
    for kind in kinds:
        table = data.table(replace(case, kind=kind), reduced=route.sender is None).as_float32
        starts = _candidates(table, start, offsets, sought, tolerance)
        misfits = np.abs(table[starts[:, None] + offsets] - sought).max(axis=1)
        if np.count_nonzero(misfits <= tolerance) == 1:
            found = int(starts[misfits.argmin()])
            if found != start or kind != case.kind:
                match = _classify(case, data, route, found) if kind == case.kind else _EARLIER
                return match._replace(misfit=float(misfits.min()))
    return None


def _candidates(table: np.ndarray, start: int, offsets: np.ndarray, sought: np.ndarray, tolerance: float) -> np.ndarray:
    """Starts of windows that may hold the values. A short sample is sought only in the last few calls."""
    if len(sought) < _WHOLE_TABLE_SAMPLE:
        return (start - STRIDE * np.arange(-3, 9)) % PERIOD
    fits = np.ones(PERIOD, dtype=bool)
    for offset, value in zip(offsets[:6], sought[:6], strict=True):
        window = table[offset : offset + PERIOD]
        fits &= (window >= float(value) - tolerance) & (window <= float(value) + tolerance)
    return np.flatnonzero(fits)


def _classify(case: Case, data: Data, route: Route, found: int) -> Explanation:
    others = [] if route.sender is None else [rank for rank in range(data.world) if rank != route.sender]
    if any(found == data.start(case, Route(rank, route.block)) for rank in others):
        return Explanation(Pattern.MISPLACED, "another rank's block is in its place", foreign=True)
    shift = found - data.start(case, route)
    # A repeat has an older draw than the call before it.
    recent = -_RECENT_DRAWS <= _centred(shift * _DRAWS_PER_SHIFT) <= 3
    if not recent and abs(_centred(shift)) < case.count * case.input_blocks(data.world):
        return Explanation(Pattern.MISPLACED, "the values belong elsewhere in this call")
    return _EARLIER if recent else Explanation(Pattern.MISPLACED, "the values belong to another rank or call")


def _centred(shift: int) -> int:
    return (shift + PERIOD // 2) % PERIOD - PERIOD // 2
