"""The instructions that a matmul or attention kernel is compiled for."""

from functools import cache
from typing import NamedTuple

from rankwise.errors import UnsupportedError


class Variant(NamedTuple):
    lanes: int
    """Floats in a vector."""
    is_paired: bool = False
    """Whether operands stay in bf16, two to a 32-bit word, for a dot product instruction."""
    is_emulated: bool = False
    """Whether two FMAs stand in for that instruction, so that any processor can test the variant."""

    @property
    def per_word(self) -> int:
        return 1 + self.is_paired

    @property
    def number(self) -> int:
        """Numba can cache a closure over this, and take it as a literal."""
        return self.lanes << 2 | self.is_paired << 1 | self.is_emulated

    @classmethod
    def from_number(cls, number: int) -> "Variant":
        return cls(number >> 2, bool(number & 2), bool(number & 1))


@cache
def native_variant(is_bf16: bool = False) -> Variant:
    """The fastest for these operands among the features that Numba compiles for."""
    from numba import config
    from numba.core.registry import cpu_target

    if vars(config)["DISABLE_JIT"]:
        raise UnsupportedError("Numba is switched off.")
    features = cpu_target.target_context.codegen().magic_tuple()[2].split(",")
    return Variant(16, is_bf16 and "+avx512bf16" in features) if "+avx512f" in features else Variant(8)
