"""Runs a model's blocks on this rank's tokens.

Embeddings, masks, rotary tables and the loss function see whole rows, so positions, documents and label shifts are the
model's own. Each rank's loss is 1 / size of the whole, and gradients are summed over the ranks like data parallelism's.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.distributed import rng
from rankwise.distributed.group import Group
from rankwise.distributed.launch.resources import release_freed_memory
from rankwise.errors import UnsupportedError
from rankwise.ops import patch
from rankwise.ops.cross_entropy import Logits, cross_entropy
from rankwise.ops.patch import Forward, Level
from rankwise.parallel.context.plan import (
    Attend,
    Boundary,
    ContextPlan,
    Family,
    Place,
    input_shape,
    map_arguments,
    map_tensors,
)
from rankwise.parallel.context.zigzag import Zigzag

_LONG_ROW = 16384  # from here on, faulting pages in again takes no time beside attention


class ContextParallel:
    """Patches the model by `plan`. The patches act only within `splitting`: other calls run on whole rows.

    Attributes:
        gathered: the names of the modules that run on whole rows, on every rank.
    """

    def __init__(self, model: nn.Module, plan: ContextPlan, group: Group, family: Family) -> None:
        self._plan, self._group, self._family = plan, group, family
        self._names = {module: name or type(module).__name__ for name, module in model.named_modules()}
        self.gathered = [self._names[module] for module in plan.gathered]
        self._is_active, self._attended = False, 0
        self._zigzag: Zigzag | None = None
        for module in plan.callers:
            patch.wrap(module, Level.CONTEXT, partial(self._run_caller, module is plan.entry))
        for module, boundary in plan.local.items():
            patch.wrap(module, Level.CONTEXT, partial(self._run_local, module, boundary))
        for module, boundary in plan.gathered.items():
            patch.wrap(module, Level.CONTEXT, partial(self._run_gathered, boundary))
        for module in plan.unseen:
            patch.wrap(module, Level.CONTEXT, partial(self._run_unseen, module))

    @contextmanager
    def splitting(self) -> Iterator[None]:
        """Surrounds forward and backward passes. Compiled code would keep the model's own attention, so none runs."""
        layers = [layer for layers in self._plan.attention.values() for layer in layers]
        self._is_active = True
        try:
            with torch.compiler.set_stance("force_eager"), self._family.around_attention(layers, self._attend):
                yield
        finally:
            self._is_active, self._zigzag = False, None

    def _run_caller(self, is_entry: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_active:
            return forward(*args, **kwargs)
        if is_entry:
            if kwargs.get("encoder_hidden_states") is not None:
                raise UnsupportedError("cp cannot split cross-attention to encoder_hidden_states. Use tp, dp or pp.")
            zigzag = Zigzag(self._group, *input_shape(args, kwargs))
            self._zigzag = zigzag if zigzag.local_length < zigzag.length else None
        output = forward(*args, **kwargs)
        if self._zigzag is not None:
            for name, dim in self._family.collected(output):
                output[name] = map_tensors(partial(_gather_collected, self._zigzag, dim), output[name])
        return output

    def _run_local(self, module: nn.Module, boundary: Boundary, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        zigzag, attended = self._zigzag, self._attended
        if zigzag is None:
            return self._restoring(forward(*args, **kwargs), None)
        args, kwargs = map_arguments(partial(_cut, zigzag, boundary.arguments), args, kwargs)
        leave_stream = rng.enter_rank_stream(self._group.rank, self._group.device)
        try:
            output = forward(*args, **kwargs)
        finally:
            leave_stream()
        if module in self._plan.attention and self._attended == attended:
            raise UnsupportedError(
                f"{self._names[module]} no longer calls the attention that cp splits, so nothing was updated. "
                "Choose the model's attention implementation before parallelize."
            )
        return map_tensors(partial(_gather, zigzag, boundary.results), self._restoring(output, zigzag))

    def _restoring(self, output: Any, zigzag: Zigzag | None) -> Any:
        """Backward may recompute a block after a microbatch of another length has run."""

        def restore(_gradient: Tensor) -> None:
            self._zigzag = zigzag
            self._defragment()

        def watch(_place: Place, tensor: Tensor) -> Tensor:
            if tensor.grad_fn is not None:
                tensor.register_hook(restore)
            return tensor

        self._defragment()
        return map_tensors(watch, output) if self._is_active else output

    def _defragment(self) -> None:
        """Each recomputed block leaves holes in the heap, several times the size of what it keeps."""
        if self._zigzag is not None and self._zigzag.length >= _LONG_ROW and self._group.device.type == "cpu":
            release_freed_memory()

    def _run_gathered(self, boundary: Boundary, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        zigzag = self._zigzag
        if zigzag is None:
            return forward(*args, **kwargs)
        was_local = False

        def gather(place: Place, tensor: Tensor) -> Tensor:
            nonlocal was_local
            whole = _gather(zigzag, boundary.arguments, place, tensor)
            was_local |= whole is not tensor
            return whole

        args, kwargs = map_arguments(gather, args, kwargs)
        output = forward(*args, **kwargs)
        return map_tensors(partial(_cut, zigzag, boundary.results), output) if was_local else output

    def _run_unseen(self, module: nn.Module, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_active:
            raise UnsupportedError(
                f"{self._names[module]} does not run on text alone, so cp could not trace it. Use tp, dp or pp instead."
            )
        return forward(*args, **kwargs)

    def _attend(self, layer: nn.Module, attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
        zigzag = self._zigzag
        if zigzag is None or query.shape[2] == zigzag.length:
            return attend(query, key, value, mask)
        if not query.shape[2] == key.shape[2] == zigzag.local_length:
            raise UnsupportedError(
                f"{self._names[layer]} has keys from outside the row, as from a cache or prefix tuning, which cp "
                "cannot split. Use tp, dp or pp instead."
            )
        self._attended += 1
        with zigzag.gathered((key, value), dim=2) as (keys, values):
            return attend(query, keys, values, mask, zigzag.index)

    def cross_entropy(
        self, logits: Logits, targets: Tensor, extra: Tensor, scale: Tensor | float, may_defer: bool = True
    ) -> Tensor:
        """`ops.cross_entropy` of whole rows, for which each rank makes every size-th token's logits.

        With `may_defer`, the result is only added up, so it is enough that its mean over the ranks is right.
        """
        rank, size = self._group.rank, self._group.size
        source = logits.source.reshape(targets.numel(), logits.source.shape[-1])[rank::size].contiguous()
        own = replace(logits, source=source, parts=size), targets.reshape(-1)[rank::size], extra / size
        if may_defer:
            return cross_entropy(*own, scale * size)
        part = cross_entropy(*own, scale, may_defer=False)
        # Every rank has the same loss, and so the sum's gradient needs no collective.
        return self._group.all_reduce(part.detach().clone()) + (part - part.detach()) * size


def _cut(zigzag: Zigzag, dims: dict[Place, int], place: Place, tensor: Tensor) -> Tensor:
    is_whole = place in dims and tensor.shape[dims[place]] == zigzag.length
    return zigzag.cut(tensor, dims[place]) if is_whole else tensor


def _gather(zigzag: Zigzag, dims: dict[Place, int], place: Place, tensor: Tensor) -> Tensor:
    is_local = place in dims and tensor.shape[dims[place]] == zigzag.local_length
    return zigzag.gather(tensor, dims[place]) if is_local else tensor


def _gather_collected(zigzag: Zigzag, dim: int | None, place: Place, tensor: Tensor) -> Tensor:
    if dim is not None:
        return _gather(zigzag, {place: dim % tensor.dim()}, place, tensor) if tensor.dim() > abs(dim) else tensor
    if tensor.dim() != 2 or len(tensor) != zigzag.rows * zigzag.local_length:
        return tensor
    return zigzag.gather(tensor.unflatten(0, (zigzag.rows, -1)), 1).flatten(0, 1)
