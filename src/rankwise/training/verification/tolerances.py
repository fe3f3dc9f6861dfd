"""Tells a wrong gradient from a rounded one."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import torch
from torch import Tensor

# Errors are relative to a parameter's gradient, or to this share of the whole gradient where that is larger:
# some gradients, such as a key bias's, are zero in theory and only rounding in practice.
_FLOOR = 1e-3
TOLERANCE = 1e-3
_HALF_PRECISION_TOLERANCE = 0.25
_SCALE_TOLERANCE = 0.025
_NOISE_IN_SCALE = 0.5
_FEWEST_ELEMENTS = 16
_CHUNK = 1 << 20


class Difference(NamedTuple):
    """Sums over the elements of a gradient `got` and its reference `wanted`. Those of shards add up."""

    elements: float = 0
    wanted_squared: float = 0
    error_squared: float = 0
    error_times_wanted: float = 0

    @classmethod
    def of(cls, got: Tensor | None, wanted: Tensor | None) -> Self:
        """None is a gradient of zeros."""
        if got is None or wanted is None:
            given = got if wanted is None else wanted
            if given is None:
                return cls()
            got, wanted = (torch.zeros_like(given) if each is None else each for each in (got, wanted))
        chunks = (each.to_dense().flatten().split(_CHUNK) for each in (got, wanted))
        parts = []
        for ours, theirs in zip(*chunks, strict=True):
            wide = torch.promote_types(theirs.dtype, torch.float64)
            reference = theirs.to(wide)
            error = ours.to(wide) - reference
            sums = (torch.vdot(*pair).real for pair in ((reference, reference), (error, error), (error, reference)))
            parts.append(cls(len(error), *map(float, sums)))
        return cls.total(parts)

    @classmethod
    def total(cls, parts: Iterable["Difference"]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))


def relative_errors(differences: Mapping[str, Difference]) -> dict[str, float]:
    floor = _floor(differences)
    return {name: math.sqrt(each.error_squared / max(each.wanted_squared, floor)) for name, each in differences.items()}


def mismatches(differences: Mapping[str, Difference], is_half: bool) -> list[str]:
    """A phrase for each gradient that rounding does not explain."""
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else TOLERANCE
    found = [
        f"the gradient of {name} is off by {error:.2g} of its size, where {tolerance:g} is allowed"
        for name, error in relative_errors(differences).items()
        if not error <= tolerance
    ]
    if is_half:
        floor = _floor(differences)
        for name, difference in {"the whole model": Difference.total(differences.values()), **differences}.items():
            if (scale := _wrong_scale(difference, floor)) is not None:
                found.append(f"the gradient of {name} is {scale:.3f} times what it should be")
    return found


def _floor(differences: Mapping[str, Difference]) -> float:
    return _FLOOR**2 * Difference.total(differences.values()).wanted_squared or 1.0


def _wrong_scale(difference: Difference, floor: float) -> float | None:
    """Projected on the reference, rounding errors mostly cancel and a wrong scale does not."""
    if difference.elements < _FEWEST_ELEMENTS or difference.wanted_squared < floor:
        return None
    excess = difference.error_times_wanted / difference.wanted_squared
    noise = math.sqrt(max(difference.error_squared / difference.wanted_squared - excess**2, 0))
    return 1 + excess if abs(excess) > _SCALE_TOLERANCE + _NOISE_IN_SCALE * noise else None
