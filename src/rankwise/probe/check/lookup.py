"""Finds where in the run's data a stretch of wrong values belongs."""

from dataclasses import replace
from typing import NamedTuple

import torch

from rankwise.probe.check.findings import MISPLACED, STALE
from rankwise.probe.collectives import Case, Kind, Route
from rankwise.probe.data import PERIOD, STRIDE, Data

_SAMPLE = 24
_RECENT = 256  # draws
_DRAWS_PER_SHIFT = pow(STRIDE, -1, PERIOD)


class Home(NamedTuple):
    pattern: str
    detail: str
    foreign: bool = False  # they are another sender's data


def find_home(case: Case, data: Data, route: Route, positions: torch.Tensor, values: torch.Tensor) -> Home | None:
    """`values` came at `positions` of a block in place of what `route` names. Whose are they, and from when?"""
    positions, values = positions[:_SAMPLE], values[:_SAMPLE].double()
    kinds: tuple[Kind, ...] = ("int", "float") if case.dtype.is_floating_point else ("int",)
    start = data.start(case, route)
    # A sum's rounding blurs the values. Only a long sample bears that without matching by chance.
    blurs = (0.0, 0.4 * float(values.std())) if len(values) == _SAMPLE and case.entry.reduces else (0.0,)
    for blur in blurs:
        for kind in kinds:
            table = data.table(replace(case, kind=kind), reduced=route.sender is None).values
            for found in _matches(table, start, positions, values, blur):
                if found != start:
                    return _describe(case, data, route, found, same_kind=kind == case.kind)
    return None


def _matches(table: torch.Tensor, start: int, positions: torch.Tensor, values: torch.Tensor, blur: float) -> list[int]:
    """The starts of the windows that hold the values. Too short a sample is sought only in the last few calls."""
    if len(values) < 3:
        return []
    starts = torch.arange(PERIOD) if len(values) >= 8 else (start - STRIDE * torch.arange(-3, 9)) % PERIOD
    for position, value in zip(positions.tolist(), values.tolist(), strict=True):
        window = table[position % PERIOD :]
        there = window[:PERIOD] if len(starts) == PERIOD else window[starts]
        starts = starts[(there.double() - value).abs_() <= blur]
        if not len(starts):
            break
    return starts.tolist() if len(starts) <= 2 else []


def _describe(case: Case, data: Data, route: Route, found: int, same_kind: bool) -> Home:
    shift = found - data.start(case, route)
    if same_kind and abs(_centred(shift * _DRAWS_PER_SHIFT)) > _RECENT:
        span = case.count * case.input_blocks(data.world)
        others = [] if route.sender is None else [rank for rank in range(data.world) if rank != route.sender]
        if any(_centred(found - data.start(case, Route(rank, route.block))) == 0 for rank in others):
            return Home(MISPLACED, "another rank's block is in its place", foreign=True)
        if abs(_centred(shift)) < span:
            return Home(MISPLACED, "the values belong elsewhere in this call")
        if any(abs(_centred(found - data.start(case, Route(rank)))) < span for rank in others):
            return Home(MISPLACED, "the values belong to another rank", foreign=True)
    return Home(STALE, "the values are those of an earlier call")


def _centred(shift: int) -> int:
    return (shift + PERIOD // 2) % PERIOD - PERIOD // 2
