"""The forward of each kind of split layer. Each is a patch around the module's own forward, `inner`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed import rng
from rankwise.distributed.group import Group
from rankwise.errors import UnsupportedError
from rankwise.ops.patch import Forward
from rankwise.parallel.tensor.mappings import (
    Transform,
    copy_to_tp_region,
    gather_from_tp_region,
    reduce_from_tp_region,
    scatter_to_tp_region,
)
from rankwise.parallel.tensor.partition import even_range


class TPRegion:
    """The part of a forward pass from column-split layers to a row-split one, in which activations are split."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._device: torch.device | None = None  # while the region is open
        self._entered: list[tuple[Tensor, int, Tensor]] = []
        self._restore_rng: Callable[[], object] | None = None

    def enter(self, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.is_floating_point()):
            return value
        self._device = value.device
        if not (value.requires_grad and torch.is_grad_enabled()):
            return value
        # Layers that read the same input, as query, key and value do, share one all-reduce of its gradient.
        for original, version, copied in self._entered:
            if original is value and version == _compat.version(value):
                return copied
        copied = copy_to_tp_region(value, self.group)
        self._entered.append((value, _compat.version(value), copied))
        return copied

    def use_rank_rng(self) -> None:
        if self._restore_rng is None and self._device is not None:
            self._restore_rng = rng.enter_rank_stream(self.group.rank, self._device)

    def use_shared_rng(self) -> None:
        if self._restore_rng is not None:
            self._restore_rng()
            self._restore_rng = None

    def leave(self) -> None:
        self._device = None
        self._entered.clear()
        self.use_shared_rng()

    def require_closed(self, name: str, _module: nn.Module, _args: object, output: object) -> None:
        """A forward hook for the module that holds the region. `output` is None if that module raised."""
        is_open = self._device is not None
        self.leave()
        if is_open and output is not None:
            raise UnsupportedError(
                f"{name} returns activations that are still split: no rowwise layer follows its last colwise one. "
                "Make that layer 'colwise_gather_output'."
            )

    def refuse_inside(self, name: str, *_hook_arguments: object) -> None:
        """Refuse to run an unplanned layer here, where its replicas could get different gradients."""
        if self._device is not None:
            raise UnsupportedError(
                f"{name} has weights and runs between a colwise and a rowwise layer, but the plan does not name it. "
                "Name it 'replicated_with_grad_allreduce' if it reads split activations, or else 'replicate'."
            )


def column(module: nn.Module, is_lora: bool, region: TPRegion, inner: Forward, /, *args: Any, **kwargs: Any) -> Any:
    if not (module.training or torch.is_grad_enabled()):
        return inner(*args, **kwargs)
    if is_lora:  # LoRA's dropout acts on the input, which is still replicated
        region.use_shared_rng()
    args, kwargs = tuple(map(region.enter, args)), {key: region.enter(value) for key, value in kwargs.items()}
    if module.training and not is_lora:
        region.use_rank_rng()
    output = inner(*args, **kwargs)
    if module.training and is_lora:
        region.use_rank_rng()
    return output


def row(region: TPRegion, inner: Forward, /, *args: Any, **kwargs: Any) -> Tensor:
    try:
        return reduce_from_tp_region(inner(*args, **kwargs), region.group)
    finally:
        region.leave()


def column_then_row(
    module: nn.Module, is_lora: bool, region: TPRegion, inner: Forward, /, *args: Any, **kwargs: Any
) -> Tensor:
    return row(region, column, module, is_lora, region, inner, *args, **kwargs)


def gathered_column(group: Group, width: int, inner: Forward, features: Tensor) -> Tensor:
    return gather_from_tp_region(inner(copy_to_tp_region(features, group)), group, width)


def scattered_row(group: Group, inner: Forward, features: Tensor) -> Tensor:
    return reduce_from_tp_region(inner(scatter_to_tp_region(features, group)), group)


@dataclass(frozen=True)
class Vocabulary:
    """`size` tokens, sharded evenly over `group`."""

    size: int
    group: Group

    def locate(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's row on this rank, and whether this rank holds it."""
        start, stop = even_range(self.size, self.group.rank, self.group.size)
        held = (ids >= start) & (ids < stop)
        # Row -1 makes the lookup of an unknown token fail on every rank, as it does in one process.
        elsewhere = torch.where((ids < 0) | (ids >= self.size), -1, 0)
        return torch.where(held, ids - start, elsewhere), held


def vocabulary_embedding(vocabulary: Vocabulary, inner: Forward, ids: Tensor) -> Tensor:
    rows, held = vocabulary.locate(ids)
    return reduce_from_tp_region(inner(rows).masked_fill(~held[..., None], 0), vocabulary.group)


def substituting(
    substitutes: list[tuple[nn.Module, str, Transform]], inner: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    """Run `inner` with some parameters replaced by functions of them.

    They are looked up on each call, because loading and data parallelism replace the `Parameter` objects.
    """
    originals: list[tuple[nn.Module, str, Tensor]] = []
    try:
        for holder, name, transform in substitutes:
            parameters = _compat.own_parameters(holder)
            originals.append((holder, name, parameters[name]))
            parameters[name] = transform(parameters[name])
        return inner(*args, **kwargs)
    finally:
        for holder, name, original in originals:
            _compat.own_parameters(holder)[name] = original
            # Removing a parametrization, as LoRA on experts does, registers the substitute as a buffer.
            _compat.own_buffers(holder).pop(name, None)
