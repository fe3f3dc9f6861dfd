"""Speeds up TRL's fused head on CPUs, where it scores every position, even padding, and multiplies with MKL.

Its forward returns nothing of the positions that have no label, so the decoder may skip them too.
"""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rankwise.hf import prefix_sharing
from rankwise.hf.prefix_sharing import Needs
from rankwise.module_state import evaluating
from rankwise.ops import patch
from rankwise.ops.eligibility import is_readable
from rankwise.ops.matmul import matmul_into
from rankwise.ops.patch import Level

_TILE_ELEMENTS = 1 << 19  # TRL makes some twenty passes over each tile of logits, which should stay in cache
_MIN_TILE_WIDTH = 256


def optimize_fused_head(utils: Any) -> None:
    """`utils` is `trl.trainer.utils`, before the trainers import from it. Releases with no such head are left alone."""
    import trl

    function = getattr(getattr(trl, "kernels", None), "ChunkedLogProbFunction", None)
    if function is None or not hasattr(utils, "add_fused_lm_head"):
        return
    add_head = utils.add_fused_lm_head

    @wraps(add_head)
    def add_fused_lm_head(model: nn.Module, *args: Any, **kwargs: Any) -> None:
        shares = is_readable(*model.parameters()) and prefix_sharing.install(model) and _proves(model)
        add_head(model, *args, **kwargs)
        if shares:
            patch.wrap(model, Level.FUSED_LOSS, _forward)

    utils.add_fused_lm_head = add_fused_lm_head
    function.apply = staticmethod(partial(_score_distinct_rows, function.apply))
    for name in ("forward", "backward"):
        setattr(function, name, staticmethod(_with_our_matmul(getattr(function, name))))


def _proves(model: nn.Module) -> bool:
    def loss_of(batch: dict[str, Tensor]) -> float:
        return model(**batch, use_cache=False).loss.item() if "labels" in batch else torch.nan

    with torch.no_grad(), evaluating(model):
        return prefix_sharing.prove(model, loss_of, any(each.itemsize < 4 for each in model.parameters()))


def _forward(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    has_labels = any(isinstance(kwargs.get(key), Tensor) for key in ("labels", "shift_labels"))
    if torch.compiler.is_compiling() or not (kwargs.get("fused_lm_head") and has_labels):
        return forward(*args, **kwargs)
    with prefix_sharing.computing_only(Needs.of(kwargs)):
        return forward(*args, **kwargs)


def _score_distinct_rows(
    apply: Callable[..., Any], hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *settings: Any
) -> Any:
    """Once for each node and target among the needed tokens. The others get the first's, which TRL then masks."""
    needs = None if torch.compiler.is_compiling() else prefix_sharing.current_needs()
    if needs is None or not hidden.is_cpu or any(isinstance(each, Tensor) for each in settings):
        return apply(hidden, weight, bias, targets, *settings)
    rows, length = needs.tokens.shape
    is_needed = needs.tokens[:, : len(hidden) // rows].flatten()
    if len(hidden) not in (rows * length, rows * (length - 1)) or not is_needed.any():
        return apply(hidden, weight, bias, targets, *settings)
    needed = is_needed.nonzero().squeeze(1)
    nodes = needed if needs.nodes is None else needs.nodes[:, : len(hidden) // rows].flatten()[needed]
    distinct, inverse = (nodes * len(weight) + targets[needed]).unique(return_inverse=True)
    chosen = torch.empty_like(distinct).scatter_reduce(0, inverse, needed, "amin", include_self=False)
    temperature, width, *rest = settings
    width = min(width, max(_TILE_ELEMENTS // len(chosen) // _MIN_TILE_WIDTH, 1) * _MIN_TILE_WIDTH)
    results = apply(hidden.index_select(0, chosen), weight, bias, targets[chosen], temperature, width, *rest)
    spread = inverse.new_zeros(len(hidden)).masked_scatter(is_needed, inverse)
    return tuple(None if each is None else each.index_select(0, spread) for each in results)


def _with_our_matmul(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def run(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not all(each.is_cpu for each in args if isinstance(each, Tensor)):
            return method(*args, **kwargs)
        with _OurMatmul():
            return method(*args, **kwargs)

    return run


class _OurMatmul(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.mm and kwargs.keys() == {"out"}:
            args = (kwargs["out"], *args)
        elif func is not Tensor.addmm_ or kwargs:
            return func(*args, **kwargs)
        matmul_into(*args, add=func is Tensor.addmm_)
        return args[0]
