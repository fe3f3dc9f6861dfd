"""From one rank's share of a batch to microbatches, and to losses that sum to the mean over the global batch."""

import inspect
from collections.abc import Callable, Mapping
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise.errors import InputError
from rankwise.plan import Plan
from rankwise.tensor_parallel.cross_entropy import IGNORED
from rankwise.training.hf.loading import is_transformers_model

Batch = Mapping[str, Any]
TokenLoss = Callable[[Callable[[], Any], Tensor, Tensor], Tensor]


class Objective:
    def __init__(
        self, model: nn.Module, plan: Plan, token_loss: TokenLoss, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        self._model, self.plan, self._token_loss, self._device, self.dtype = model, plan, token_loss, device, dtype
        self._constants = {"use_cache": False} if is_transformers_model(model) else {}
        arguments = inspect.signature(model.forward).parameters.values()
        self._keywords = {argument.name for argument in arguments}
        self._takes_any_keyword = any(argument.kind is argument.VAR_KEYWORD for argument in arguments)
        self._required = {
            each.name for each in arguments if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
        }

    def microbatches(
        self, batch: Batch, count: int, group: dist.ProcessGroup | None
    ) -> tuple[list[dict[str, Any]], Tensor]:
        """`count` microbatches, and the number of valid tokens (samples, under a `Plan.loss`) over `group`."""
        rows = self._count_rows(batch)
        batch = {key: self._to_device(value) for key, value in batch.items()}
        # A microbatch that would be empty repeats the first row with no weight, so that all ranks run in step.
        bounds = [-(-rows * index // count) for index in range(count + 1)]
        spans = [slice(start, stop) if start < stop else None for start, stop in pairwise(bounds)]
        parts = [self._part(batch, span) for span in spans]
        total = torch.stack([part["units"] for part in parts]).sum()
        if group is not None:
            dist.all_reduce(total, group=group)
        scale = 1 / total.clamp(min=1)
        return [part | {"scale": scale} for part in parts], total

    def loss(self, microbatch: Mapping[str, Any]) -> Tensor:
        batch, units, scale = microbatch["batch"], microbatch["units"], microbatch["scale"]
        if self.plan.loss is not None:
            return self.plan.loss(self._call_model(batch), batch).float() * (units * scale)
        return self._token_loss(lambda: self._call_model(batch), microbatch["targets"], scale)

    def _part(self, batch: Batch, span: slice | None) -> dict[str, Any]:
        part = {key: value[span or slice(1)] if _has_rows(value) else value for key, value in batch.items()}
        if self.plan.loss is not None:
            samples = span.stop - span.start if span else 0
            return {"batch": part, "units": torch.full((), samples, device=self._device)}
        labels = part.pop("labels").long()
        targets = torch.full_like(labels, IGNORED)
        if span:
            targets[:, :-1] = labels[:, 1:]
        return {"batch": part, "targets": targets, "units": (targets != IGNORED).sum()}

    def _call_model(self, batch: Batch) -> Any:
        named = {key: value for key, value in batch.items() if self._takes_any_keyword or key in self._keywords}
        if named and self._required <= named.keys():
            return self._model(**{**self._constants, **named})
        # The model has another name for its input.
        first = "input_ids" if "input_ids" in batch else next(key for key in batch if key != "labels")
        named.pop(first, None)
        return self._model(batch[first], **named)

    def _to_device(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return value.to(self._device, self.dtype if value.is_floating_point() else None, non_blocking=value.is_cpu)

    def _count_rows(self, batch: Batch) -> int:
        if not isinstance(batch, Mapping):
            raise InputError(f'A batch is a dict such as {{"input_ids": ids, "labels": labels}}, not a {type(batch)}.')
        shapes = {key: tuple(value.shape) for key, value in batch.items() if _has_rows(value)}
        rows = {shape[0] for shape in shapes.values()}
        if len(rows) != 1 or 0 in rows:
            raise InputError(f"A batch's tensors need one and the same number of rows, at least 1. Got {shapes}.")
        labels = shapes.get("labels", ())
        if self.plan.loss is None and (len(labels) != 2 or labels != shapes.get("input_ids", labels)):
            raise InputError(
                f"The default loss needs unshifted labels shaped like input_ids, [sequences, length]. Got {shapes}. "
                "Add them, or give another loss with plan=Plan(loss=...)."
            )
        return rows.pop()


def _has_rows(value: Any) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0
