"""Tells a wrong gradient from a rounded one."""

import math
from collections.abc import Iterable, Iterator, Mapping
from statistics import median
from typing import NamedTuple, Self

import torch
from torch import Tensor

# Errors are relative to a parameter's gradient, or to this share of the whole gradient where that is larger:
# some gradients, such as a key bias's, are zero in theory and only rounding in practice.
_FLOOR = 1e-3
TOLERANCE = 1e-3
_FP32_ROUNDING = 1e-5
_HALF_PRECISION_TOLERANCE = 0.25
_SCALE_TOLERANCE = 0.025
_MAX_FAR_OFF = 0.2
# In bf16, SmolLM2-135M's worst gradient is off by up to 0.8, where the usual spread of its elements is 0.03.
_NOISE_IN_NORM = 50
_MAX_TOLERANCE = 2
_MIN_ELEMENTS = 8
_SAMPLES = 1 << 16
_CHUNK = 1 << 20

Gradients = Mapping[str, Tensor]


class Difference(NamedTuple):
    """Sums over the elements of a gradient `got` and its reference `wanted`. Those of shards add up."""

    wanted_squared: float = 0
    error_squared: float = 0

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
            parts.append(cls(float(reference.norm()) ** 2, float(error.norm()) ** 2))
        return cls.total(parts)

    @classmethod
    def total(cls, parts: Iterable["Difference"]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))


def relative_errors(sums: Mapping[str, Difference]) -> dict[str, float]:
    floor = _floor(sums)
    return {name: math.sqrt(each.error_squared / max(each.wanted_squared, floor)) for name, each in sums.items()}


def differences(got: Gradients, wanted: Gradients) -> dict[str, Difference]:
    return {name: Difference.of(got.get(name), wanted.get(name)) for name in dict.fromkeys([*wanted, *got])}


def mismatches(got: Gradients, wanted: Gradients, is_half: bool) -> list[str]:
    """A phrase for each gradient that rounding does not explain."""
    sums = differences(got, wanted)
    errors, found, tolerance = relative_errors(sums), [], TOLERANCE
    if is_half:
        floor = _floor(sums)
        ratios = {name: _Ratio.of(got.get(name), wanted[name]) for name in wanted if sums[name].wanted_squared > floor}
        found = list(_wrong_ratios(ratios))
        noise = median([ratio.spread for ratio in ratios.values()] or [0])
        tolerance = max(_HALF_PRECISION_TOLERANCE, min(_NOISE_IN_NORM * noise, _MAX_TOLERANCE))
    return found + [
        f"the gradient of {name} is off by {error:.2g} of its size, where {tolerance:.2g} is allowed"
        for name, error in errors.items()
        if not error <= tolerance
    ]


def follows_microbatches(got: Gradients, whole: Gradients, microbatched: Gradients) -> bool:
    """Whether `got` is clearly closer to the gradient of the microbatches than to the whole batch's."""
    pairs = (got, whole), (got, microbatched), (microbatched, whole)
    to_whole, to_microbatched, between = (Difference.total(differences(*pair).values()) for pair in pairs)
    differs = between.error_squared > _FP32_ROUNDING**2 * between.wanted_squared
    return differs and to_microbatched.error_squared < to_whole.error_squared / 2


def _floor(sums: Mapping[str, Difference]) -> float:
    return _FLOOR**2 * Difference.total(sums.values()).wanted_squared or 1.0


class _Ratio(NamedTuple):
    """Of a gradient's elements to the larger half of its reference's.

    A median, and not a least-squares projection: in a pretrained model a few outlier channels hold most of some
    gradients' norm, and bf16 gets those wrong by half.
    """

    elements: int
    median: float
    spread: float
    """The median distance from the median."""
    far_off: float
    """The share of elements that are about 100% off, or more."""

    @classmethod
    def of(cls, got: Tensor | None, wanted: Tensor) -> Self:
        wanted = wanted.to_dense().flatten()
        got = torch.zeros_like(wanted) if got is None else got.to_dense().flatten()
        sampled = slice(None, None, int(wanted.count_nonzero()) // _SAMPLES | 1)
        got, wanted = got[sampled], wanted[sampled]
        sizes = wanted.abs()
        larger = sizes >= sizes[sizes > 0].median()
        ratios = (got[larger] / wanted[larger]).real
        middle = ratios.median()
        far_off = ((ratios - 1).abs() > 0.9).float().mean()
        return cls(len(ratios), float(middle), float((ratios - middle).abs().median()), float(far_off))


def _wrong_ratios(ratios: Mapping[str, _Ratio]) -> Iterator[str]:
    """Rounding scatters the ratios around 1, and a wrong scale moves them all."""
    if ratios:
        scale = median(ratio.median for ratio in ratios.values())
        spread = median(ratio.spread for ratio in ratios.values())
        if abs(scale - 1) > _SCALE_TOLERANCE + spread / math.sqrt(len(ratios)):
            yield f"the gradient of the whole model is {scale:.3f} times what it should be"
    for name, ratio in ratios.items():
        if ratio.elements >= _MIN_ELEMENTS and abs(ratio.median - 1) > _SCALE_TOLERANCE + ratio.spread:
            yield f"the gradient of {name} is {ratio.median:.3f} times what it should be"
        elif ratio.elements >= _MIN_ELEMENTS and ratio.far_off > _MAX_FAR_OFF:
            yield f"{ratio.far_off:.0%} of the gradient of {name} is wrong"
