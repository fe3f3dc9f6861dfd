"""Tells whether a step takes a router's balancing loss over the whole batch or over each microbatch.

Its coefficient is usually so small that rounding would hide the difference, so it is raised for this comparison.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from rankwise.train.verify.tolerances import Difference

_COEFFICIENT = 100.0
_ROUNDING = 1e-5


@contextmanager
def amplified(model: nn.Module) -> Iterator[None]:
    holders = [holder for module in model.modules() for holder in (module, vars(module).get("config"))]
    tables = [getattr(holder, "__dict__", {}) for holder in holders]
    found = [
        (table, key, table[key]) for table in tables for key in table if key.endswith("aux_loss_coef") and table[key]
    ]
    try:
        for table, key, _ in found:
            table[key] = _COEFFICIENT
        yield
    finally:
        for table, key, coefficient in found:
            table[key] = coefficient


def follows_microbatches(step_to_whole: Difference, step_to_cut: Difference, cut_to_whole: Difference) -> bool:
    """Whether the step's gradient is clearly closer to that of the microbatches than to the whole batch's."""
    differs = cut_to_whole.error_squared > _ROUNDING**2 * cut_to_whole.wanted_squared
    return differs and step_to_cut.error_squared < step_to_whole.error_squared / 2
