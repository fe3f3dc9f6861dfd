"""The loss of a global batch as one plain process computes it. As the step's oracle, this shares no code with it."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rankwise import _compat
from rankwise.hf.balancing import balancing_coefficients
from rankwise.hf.models import (
    NO_CACHE,
    can_generate,
    is_causal_language_model,
    is_transformers_model,
    pad_token,
    unscaled_context,
)
from rankwise.plan import Plan

Batch = Mapping[str, Any]

_IGNORED = -100
_PER_TOKEN = frozenset(
    """input_ids inputs_embeds attention_mask token_type_ids position_ids labels shift_labels decoder_input_ids
    decoder_attention_mask""".split()  # noqa: SIM905
)
_PACKING = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


@dataclass(frozen=True)
class Reference:
    model: Any
    plan: Plan
    """As the user gave it."""

    def whole(self, shares: Sequence[Batch]) -> Sequence[Batch]:
        """The dp ranks' shares as one batch; or as they are, where no single call could take them."""
        if len(shares) == 1 or any(share.keys() != shares[0].keys() for share in shares):
            return shares
        # Only a transformers model's own loss is known to ignore padding.
        padded = self._padded(shares) if is_transformers_model(self.model) and self.plan.loss is None else shares
        try:
            return [_joined(padded, [rows_of(share) for share in shares])]
        except _NotJoinableError:
            return shares

    def weighted(self, batches: Sequence[Batch]) -> Iterator[tuple[float, Batch]]:
        """Each batch that counts, with its weight in the mean over all."""
        batches = [each for batch in batches for each in self._documents_alone(batch)]
        counts = [self._count(batch) for batch in batches] if len(batches) > 1 else [1]
        return ((count / sum(counts), batch) for count, batch in zip(counts, batches, strict=True) if count)

    def run(self, batch: Batch) -> tuple[Tensor, Any]:
        """The loss, and the model's output."""
        output = self._call(batch if self.plan.loss is None else self._unmasked_if_packed(batch))
        if self.plan.loss is not None:
            return self.plan.loss(output, batch), output
        auxiliary = self.plan.auxiliary_loss and self.plan.auxiliary_loss(output)
        loss = _field(output, "loss")
        leading = output[0] if isinstance(output, tuple | list) else output
        if loss is None and isinstance(leading, Tensor) and leading.dim() == 0:
            loss = leading
        if loss is None:
            logits = _field(output, "logits")
            logits = leading if logits is None else logits
            loss = F.cross_entropy(logits.flatten(0, -2), _next_tokens(batch).flatten().long())
        return loss if auxiliary is None else loss + auxiliary, output

    def _unmasked_if_packed(self, batch: Batch) -> Batch:
        """transformers keeps a row's documents apart only where it is given no mask."""
        positions, mask = batch.get("position_ids"), batch.get("attention_mask")
        if not (isinstance(positions, Tensor) and isinstance(mask, Tensor) and mask.shape == positions.shape):
            return batch
        is_packed = any(0 in row[seen != 0][1:] for row, seen in zip(positions, mask, strict=True))
        is_packed = is_packed and is_causal_language_model(self.model)
        return {key: value for key, value in batch.items() if not (is_packed and key == "attention_mask")}

    def _documents_alone(self, batch: Batch) -> Sequence[Batch]:
        """A packed batch as one batch for each document; or one row for each, if a balancing loss spans them all."""
        positions, mask = batch.get("position_ids"), batch.get("attention_mask")
        if self.plan.loss is not None or not is_causal_language_model(self.model) or not isinstance(positions, Tensor):
            return [batch]
        if positions.dim() != 2:
            return [batch]
        has_mask = isinstance(mask, Tensor) and mask.shape == positions.shape
        visible = mask if isinstance(mask, Tensor) and has_mask else torch.ones_like(positions)
        starts = [(row, at + 1) for row, at in ((positions == 0) & (visible != 0))[:, 1:].nonzero().tolist()]
        if not (starts or (len(positions) > 1 and unscaled_context(self.model))):
            return [batch]
        batch = {key: value.clone() if key.endswith("labels") else value for key, value in batch.items()}
        for row, at in starts:
            for key in batch.keys() & {"labels", "shift_labels"}:
                batch[key][row, at - (key == "shift_labels")] = _IGNORED
        tokens = {key: value for key, value in batch.items() if key in _PER_TOKEN and isinstance(value, Tensor)}
        others = {key: value for key, value in batch.items() if key not in tokens and key not in _PACKING}
        if (mask is not None and not has_mask) or any(isinstance(value, Tensor) for value in others.values()):
            return [batch]  # such as images, which cannot be dealt out
        documents = [
            {key: value[row, None, slice(*span)] for key, value in (tokens | {"attention_mask": visible}).items()}
            for row in range(len(positions))
            for span in pairwise([0, *(at for owner, at in starts if owner == row), positions.shape[1]])
        ]
        documents = [each | others for each in documents]
        if balancing_coefficients(self.model):
            return self.whole(documents)
        # Shortest first, since dynamic RoPE keeps the frequencies of the longest document that it has seen.
        return sorted(documents, key=lambda document: int(document["position_ids"].max()))

    def _call(self, batch: Batch) -> Any:
        if is_transformers_model(self.model) and self.plan.loss is None:
            return self.model(**{**NO_CACHE, **batch} if can_generate(self.model) else batch)
        arguments = inspect.signature(_compat.uncompiled(self.model).forward).parameters
        takes_all = any(argument.kind is argument.VAR_KEYWORD for argument in arguments.values())
        given = {key: value for key, value in batch.items() if takes_all or key in arguments}
        takes_labels = "labels" in arguments or any(map(is_transformers_model, self.model.modules()))
        if self.plan.loss is None and not takes_labels:
            given.pop("labels", None)
        first = next(iter(arguments.values()))
        if first.name in given or (first.default is not first.empty and given) or first.kind is first.VAR_KEYWORD:
            return self.model(**{**NO_CACHE, **given} if is_causal_language_model(self.model) else given)
        key = "input_ids" if "input_ids" in batch else next(key for key in batch if key != "labels")
        return self.model(batch[key], **{name: value for name, value in given.items() if name != key})

    def _count(self, batch: Batch) -> float:
        if self.plan.count is not None:
            return float(self.plan.count(batch))
        labels = batch.get("labels", batch.get("shift_labels"))
        if self.plan.loss is not None or not isinstance(labels, Tensor) or labels.is_floating_point():
            return rows_of(batch)
        if labels.dim() == 2 and (is_causal_language_model(self.model) or not is_transformers_model(self.model)):
            labels = _next_tokens(batch)
        return int((labels != _IGNORED).sum())

    def _padded(self, shares: Sequence[Batch]) -> list[Batch]:
        """Padded on the right to one length, as a collator would."""
        padded = [dict(share) for share in shares]
        inputs = "input_ids" if "input_ids" in shares[0] else "inputs_embeds"
        is_ragged = inputs in shares[0] and len({share[inputs].shape[1] for share in shares}) > 1
        # A mask would switch off the packing that position_ids describe, and a causal model needs none.
        if is_ragged and not ("position_ids" in shares[0] and is_causal_language_model(self.model)):
            for share in padded:
                share.setdefault("attention_mask", share[inputs].new_ones(share[inputs].shape[:2], dtype=torch.long))
        token = pad_token(self.model)
        for key in _PER_TOKEN & padded[0].keys():
            if all(
                isinstance(share[key], Tensor) and share[key].dim() == 2 + key.endswith("embeds") for share in padded
            ):
                length = max(share[key].shape[1] for share in padded)
                fill = _IGNORED if key.endswith("labels") else max(token or 0, 0) if key.endswith("input_ids") else 0
                for share in padded:
                    widths = (0, 0) * (share[key].dim() - 2) + (0, length - share[key].shape[1])
                    share[key] = F.pad(share[key], widths, value=fill)
        return list(padded)


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def rows_of(batch: Batch) -> int:
    values = [batch.get("input_ids"), batch.get("labels"), *batch.values()]
    return next((len(value) for value in values if isinstance(value, Tensor) and value.dim()), 1)


def microbatches(shares: Sequence[Batch], count: int) -> list[Batch]:
    """The calls that a step makes of these shares."""
    parts = []
    for share in shares:
        rows = rows_of(share)
        bounds = sorted({-(-rows * index // count) for index in range(count + 1)})
        parts += [_cut(share, rows, slice(*span)) for span in pairwise(bounds)]
    return parts


def _next_tokens(batch: Batch) -> Tensor:
    if "shift_labels" in batch:
        return batch["shift_labels"]
    return F.pad(batch["labels"][:, 1:], (0, 1), value=_IGNORED)


def _has_rows(value: Any, rows: int) -> bool:
    is_sequence = value.dim() > 0 if isinstance(value, Tensor) else isinstance(value, list | tuple)
    return is_sequence and len(value) == rows


def _cut(value: Any, rows: int, span: slice) -> Any:
    if isinstance(value, Mapping):
        return {key: _cut(inner, rows, span) for key, inner in value.items()}
    return value[span] if _has_rows(value, rows) else value


class _NotJoinableError(Exception):
    pass


def _joined(values: Sequence[Any], rows: Sequence[int]) -> Any:
    first = values[0]
    if isinstance(first, Mapping):
        return {key: _joined([value[key] for value in values], rows) for key in first}
    if all(map(_has_rows, values, rows)):
        if not isinstance(first, Tensor):
            return type(first)(row for value in values for row in value)
        if len({value.shape[1:] for value in values}) == 1:
            return torch.cat(list(values))
    elif isinstance(first, Tensor):
        if first.dim() == 0 and all(map(first.equal, values)):
            return first
    elif isinstance(first, str | float | int | None) and all(value == first for value in values):
        return first
    raise _NotJoinableError
