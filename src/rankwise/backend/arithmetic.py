"""Reductions in torch operations, on any device, that give the same bits as the shared-memory kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

from rankwise.backend.calls import Reduction

_COMBINE: dict[Reduction, Callable[..., Tensor]] = {
    Reduction.SUM: torch.add,
    Reduction.AVG: torch.add,
    Reduction.PRODUCT: torch.mul,
    Reduction.MIN: torch.minimum,
    Reduction.MAX: torch.maximum,
    Reduction.BAND: torch.bitwise_and,
    Reduction.BOR: torch.bitwise_or,
    Reduction.BXOR: torch.bitwise_xor,
}
_WITHOUT_ARITHMETIC = (torch.uint16, torch.uint32, torch.uint64)
_TOP_BIT = -(2**63)


def reduce_in_order(op: Reduction, output: Tensor, terms: list[Tensor], count: int) -> None:
    """Combine the terms first to last in at least 32 bits, and round once. `output` may be one of them.

    An average divides by `count`.
    """
    dtype = output.dtype
    if dtype.is_complex:
        reduce_in_order(op, torch.view_as_real(output), [torch.view_as_real(term) for term in terms], count)
        return
    if dtype.is_floating_point:
        wide = torch.promote_types(dtype, torch.float32)
    else:
        wide = torch.int64 if op == Reduction.AVG or dtype in _WITHOUT_ARITHMETIC else dtype
    if dtype in _WITHOUT_ARITHMETIC:
        terms = [term.to(wide) for term in terms]
    # With the top bit flipped, int64 has the same order as uint64.
    flipped = dtype == torch.uint64 and op in (Reduction.MIN, Reduction.MAX)
    if flipped:
        terms = [term ^ _TOP_BIT for term in terms]

    total = terms[0].to(wide, copy=True)
    for term in terms[1:]:
        _COMBINE[op](total, term, out=total)
    if op == Reduction.AVG:  # given a plain number, CUDA would multiply by its rounded reciprocal
        total.div_(total.new_full((), count), rounding_mode=None if dtype.is_floating_point else "trunc")
    output.copy_(total ^ _TOP_BIT if flipped else total)
