"""Refuses a tensor-parallel plan under which the model's code mixes split activations, or whole ones with them.

A plan cannot show what the code between its layers does, so the first batch is run both split and unsplit.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rankwise._compat import tensors_in
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.distributed.agreement import gather_from_all
from rankwise.errors import UnsupportedError
from rankwise.parallel.tensor.unsplit import Unsplit
from rankwise.train.verify.tolerances import Difference, relative_errors

# By whether the step is in half precision. A module's two outputs come from the same input, so they are close.
# Gradients are not: rounding in one layer can send a token to another expert in the next.
_OUTPUT_TOLERANCE = {False: 2e-3, True: 2e-2}
_GRADIENT_TOLERANCE = {False: 0.05, True: 0.4}
# In a pretrained model, rounding puts the worst gradient up to 25 times further off than the best tenth.
_NOISE_IN_WORST = 50


def check_plan(
    unsplit: Unsplit,
    sharded_state: ShardedState,
    forward: Callable[[], object],
    backward: Callable[[], object],
    is_half: bool,
) -> bool:
    """Collective. Both passes run one batch without dropout. False if its gradient is 0 or not finite: try another."""
    outputs: dict[str, Difference] = defaultdict(Difference)

    def compare(name: str, *results: Any) -> None:
        got, wanted = (next(iter(tensors_in(each)), None) for each in results)
        if got is not None and wanted is not None and got.shape == wanted.shape:
            outputs[name] = Difference.total([outputs[name], Difference.of(got, wanted)])

    with torch.compiler.set_stance("force_eager"):
        backward()
        split = {
            local.name: grad.clone() for local in sharded_state.parameters if (grad := local.tensor.grad) is not None
        }
        with unsplit.running(compare):
            forward()
        _refuse(
            _of_all_ranks(outputs),
            _OUTPUT_TOLERANCE[is_half],
            "the output of {name} changes by {error:.2g} of its size when it is split. Code between its layers mixes "
            "features, as a softmax or a norm over all of them does",
        )
        with unsplit.running():
            backward()
    gradients = _of_all_ranks(
        {local.name: Difference.of(split.get(local.name), local.tensor.grad) for local in sharded_state.parameters}
    )
    errors = sorted(error for error in relative_errors(gradients).values() if error > 0)
    noise = errors[len(errors) // 10] if is_half and errors else 0
    _refuse(
        gradients,
        max(_GRADIENT_TOLERANCE[is_half], _NOISE_IN_WORST * noise),
        "the gradient of {name} changes by {error:.2g} of its size when the model is split. Code between a colwise and "
        "a rowwise layer mixes features or brings in a whole activation, or a weight there has the wrong style",
    )
    total = Difference.total(gradients.values())
    return total.wanted_squared > 0 and math.isfinite(total.error_squared)


def _of_all_ranks(own: Mapping[str, Difference]) -> dict[str, Difference]:
    parts = defaultdict(list)
    for of_rank in gather_from_all(dict(own)):
        for name, difference in of_rank.items():
            parts[name].append(difference)
    return {name: Difference.total(each) for name, each in parts.items()}


def _refuse(differences: Mapping[str, Difference], tolerance: float, finding: str) -> None:
    errors = relative_errors(differences)
    if wrong := [name for name, error in errors.items() if error > tolerance]:
        name = max(wrong, key=errors.__getitem__)
        finding = finding.format(name=name, error=errors[name])
        raise UnsupportedError(
            f"The tp plan does not fit the model, so nothing was updated: {finding}. "
            "Give those layers the styles 'colwise_gather_output' and 'rowwise_split_input', or use tp=1."
        )
