"""Cuts a rank's share of a batch into microbatches, and calls the model on each with its loss traced."""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rankwise import _compat
from rankwise._compat import tree_map_only
from rankwise.errors import InputError
from rankwise.hf.models import NO_CACHE, is_transformers_model, unwrapped
from rankwise.module_names import ancestors
from rankwise.parallel.tensor.loss import output_field

Batch = Mapping[str, Any]

# The document bounds of a packed row, which variable-length attention takes.
_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "cu_seqlens")


def to_device(batch: Batch, device: torch.device, dtype: torch.dtype | None) -> dict[str, Any]:
    def move(tensor: Tensor) -> Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=tensor.is_cpu)

    return tree_map_only(Tensor, move, dict(batch))


def count_rows(batch: Batch) -> int:
    if not isinstance(batch, Mapping):
        raise InputError(f'A batch is a dict such as {{"input_ids": ids, "labels": labels}}, not a {type(batch)}.')
    shapes = {key: tuple(value.shape) for key, value in batch.items() if _is_array(value) and key not in _BOUNDS}
    shapes = shapes or {key: (len(value),) for key, value in batch.items() if isinstance(value, list)}
    rows = {shape[0] for shape in shapes.values()}
    if len(rows) != 1 or 0 in rows:
        raise InputError(f"A batch's tensors need one and the same number of rows, at least 1. Got {shapes}.")
    return rows.pop()


def cut(batch: Batch, rows: int, count: int) -> list[tuple[dict[str, Any], int]]:
    """`count` microbatches, each with its number of rows. One of 0 rows repeats the first, to keep ranks in step."""
    if rows > 1 and count > 1 and (bounds := [key for key in _BOUNDS if batch.get(key) is not None]):
        raise InputError(
            f"{bounds[0]} describes all {rows} rows of the batch, so they cannot be cut into {count} microbatches. "
            "Pack the batch into one row, or mark the documents with position_ids alone."
        )
    spans = pairwise(-(-rows * index // count) for index in range(count + 1))
    return [
        (_take(batch, rows, slice(start, stop) if start < stop else slice(1)), stop - start) for start, stop in spans
    ]


def _take(value: Any, rows: int, span: slice) -> Any:
    if isinstance(value, dict):
        return {key: each if key in _BOUNDS else _take(each, rows, span) for key, each in value.items()}
    has_length = _is_array(value) or type(value) in (list, tuple)
    return value[span] if has_length and len(value) == rows else value


def _is_array(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


class ModelCall:
    """A model that `takes_labels` may return its own loss. With `keeps_labels`, any other is not given them."""

    def __init__(self, model: nn.Module, blocks: str | None, keeps_labels: bool) -> None:
        self._model = model
        # PEFT's wrapper around one's own model takes any keyword, and passes it on.
        called = _compat.uncompiled(model) if is_transformers_model(model) else unwrapped(model)
        arguments = inspect.signature(called.forward).parameters.values()
        self._keywords = {argument.name for argument in arguments}
        self._takes_any_keyword = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
        self._required = {
            each.name for each in arguments if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        }
        self._constants = self._accepted(NO_CACHE) if is_transformers_model(model) else {}
        passes_labels_on = self._takes_any_keyword and any(map(is_transformers_model, model.modules()))
        self.takes_labels = "labels" in self._keywords or is_transformers_model(model) or passes_labels_on
        self._withheld = ("labels", "shift_labels") if keeps_labels and not self.takes_labels else ()
        paths = [blocks, *ancestors(blocks)] if blocks else [""]
        self._block_ancestors = [model.get_submodule(path) for path in reversed(paths)]
        self._last_block = [] if blocks is None else list(self._block_ancestors[-1].children())[-1:]

    def hides_loss(self) -> bool:
        """Whether the model may make its loss in compiled code, which cannot be traced."""
        return self.takes_labels and any(map(_compat.is_compiled, self._block_ancestors))

    def __call__(self, batch: Batch, tracer: TorchFunctionMode, stack: ExitStack, is_compiled: bool) -> Any:
        """The model's output. `tracer` is entered into `stack` after the blocks, so that it costs them nothing."""
        is_tracing = False

        def start_tracing(*_: Any) -> None:
            nonlocal is_tracing
            if not (torch.compiler.is_compiling() or is_tracing):
                is_tracing = True
                stack.enter_context(tracer)

        with ExitStack() as hooks:
            if self.takes_labels and not (self._last_block or is_compiled):
                start_tracing()
            elif self.takes_labels and not is_compiled:
                ends = [block for block in self._last_block if not _compat.is_compiled(block)]
                for module in (*self._block_ancestors[1:], *ends):
                    hooks.enter_context(module.register_forward_hook(start_tracing))
            output = self._forward({key: value for key, value in batch.items() if key not in self._withheld})
        start_tracing()
        return output

    def _accepted(self, inputs: Batch) -> dict[str, Any]:
        return {key: value for key, value in inputs.items() if self._takes_any_keyword or key in self._keywords}

    def _forward(self, batch: Batch) -> Any:
        named = self._accepted(batch)
        if named and self._required <= named.keys():
            return self._model(**{**self._constants, **named})
        # The model has another name for its input.
        first = "input_ids" if "input_ids" in batch else next(key for key in batch if key != "labels")
        named.pop(first, None)
        return self._model(batch[first], **named)


def own_loss(output: Any) -> Tensor | None:
    """The loss in a model's output: its `loss` field, or a scalar that it is or starts with."""
    if (loss := output_field(output, "loss")) is not None:
        return loss
    first = output[0] if isinstance(output, tuple | list) and output else output
    return first if isinstance(first, Tensor) and first.dim() == 0 else None
