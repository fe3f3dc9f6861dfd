"""Finds where in the run's data a stretch of wrong values belongs."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from rankwise.diagnostics.check.findings import MISPLACED, STALE
from rankwise.diagnostics.collectives import Case, Kind, Route
from rankwise.diagnostics.data import PERIOD, STRIDE, Data

LEAST_SAMPLE = 4  # fewer values than this match something by luck
_WHOLE_TABLE_SAMPLE, _FULL_SAMPLE = 12, 24
_RECENT_DRAWS = 1024
_DRAWS_PER_SHIFT = pow(STRIDE, -1, PERIOD)


class Home(NamedTuple):
    pattern: str
    detail: str
    foreign: bool = False  # they are another sender's data
    misfit: float = 0.0  # the greatest difference between them and the data found


_EARLIER = Home(STALE, "the values are those of an earlier call")


def find_home(case: Case, data: Data, route: Route, positions: torch.Tensor, values: torch.Tensor) -> Home | None:
    """`values` came at `positions` of a block in place of what `route` names. Whose are they, and from when?"""
    places, sought = positions[:_FULL_SAMPLE].numpy() % PERIOD, values[:_FULL_SAMPLE].float().numpy()
    if len(sought) < LEAST_SAMPLE or not np.isfinite(sought).all():
        return None
    start, rounded = data.start(case, route), case.entry.reduces and case.dtype.is_floating_point
    # A sum's rounding blurs the values. Only a long sample bears that without matching by chance.
    blur = 0.4 * float(sought.std(dtype=np.float64)) if rounded and len(sought) == _FULL_SAMPLE else 0.0
    kinds: tuple[Kind, ...] = ("int", "float") if case.dtype.is_floating_point else ("int",)
    for kind in kinds:
        table = data.table(replace(case, kind=kind), reduced=route.sender is None).as_float32
        starts = _candidates(table, start, places, sought, blur)
        misfits = np.abs(table[starts[:, None] + places] - sought).max(axis=1)
        if np.count_nonzero(misfits <= blur) == 1:
            found = int(starts[misfits.argmin()])
            if found != start or kind != case.kind:
                home = _describe(case, data, route, found) if kind == case.kind else _EARLIER
                return home._replace(misfit=float(misfits.min()))
    return None


def _candidates(table: np.ndarray, start: int, places: np.ndarray, sought: np.ndarray, blur: float) -> np.ndarray:
    """Starts of windows that may hold the values. A short sample is sought only in the last few calls."""
    if len(sought) < _WHOLE_TABLE_SAMPLE:
        return (start - STRIDE * np.arange(-3, 9)) % PERIOD
    fits = np.ones(PERIOD, dtype=bool)
    for place, value in zip(places[:6], sought[:6], strict=True):
        window = table[place : place + PERIOD]
        fits &= (window >= float(value) - blur) & (window <= float(value) + blur)
    return np.flatnonzero(fits)


def _describe(case: Case, data: Data, route: Route, found: int) -> Home:
    others = [] if route.sender is None else [rank for rank in range(data.world) if rank != route.sender]
    if any(found == data.start(case, Route(rank, route.block)) for rank in others):
        return Home(MISPLACED, "another rank's block is in its place", foreign=True)
    shift = found - data.start(case, route)
    # A repeat has an older draw than the call before it.
    recent = -_RECENT_DRAWS <= _centred(shift * _DRAWS_PER_SHIFT) <= 3
    if not recent and abs(_centred(shift)) < case.count * case.input_blocks(data.world):
        return Home(MISPLACED, "the values belong elsewhere in this call")
    return _EARLIER if recent else Home(MISPLACED, "the values belong to another rank or call")


def _centred(shift: int) -> int:
    return (shift + PERIOD // 2) % PERIOD - PERIOD // 2
