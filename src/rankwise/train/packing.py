"""Packed rows, in which a position of 0 starts a document. Each document gets the loss that it would get alone."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.errors import UnsupportedError
from rankwise.hf import prefix_sharing
from rankwise.hf.attention import keeps_documents_apart
from rankwise.hf.attention_masks import RowMetadata
from rankwise.hf.balancing import balancing_coefficients
from rankwise.hf.long_rope import scale_by_document
from rankwise.hf.models import (
    carries_state,
    for_next_tokens,
    longest_packed_row,
    pad_token,
    takes_fixed_lengths,
    vocabulary_size,
)
from rankwise.hf.prefix_sharing import SAME_SHAPE_TOLERANCES
from rankwise.ops.attention import document_starts
from rankwise.ops.cross_entropy import IGNORED

Batch = dict[str, Any]

_PROBE_TOKENS = 4  # a document's first tokens are those that a leak changes most
_PADDED_TOLERANCES = (2e-5, 5e-2)  # relative, in fp32 and in 16 bits
_PACKING_KEYS = ("cu_seq", "max_length_", "max_seqlen", "seq_idx")  # prefixes of a flattening collator's keys


class Packing:
    """A row stays packed where the model is proved to keep documents apart. Otherwise each gets a padded row."""

    def __init__(self, model: nn.Module, device: torch.device, is_half: bool, may_share: bool) -> None:
        self._model, self._device = model, device
        self._is_half = is_half or any(each.is_floating_point() and each.itemsize < 4 for each in model.parameters())
        self._longest = longest_packed_row(model) or math.inf
        self._verdicts: dict[bool, bool] = {}
        """By whether our attention runs, which compiling the model changes."""
        self._may_share = may_share and device.type == "cpu" and prefix_sharing.install(model)
        self.shares_prefixes = False
        scale_by_document(model)

    def needs_proof(self, batch: Batch) -> bool:
        return not self.is_proved and _first_tokens(batch) is not None

    def in_place(self, batch: Batch) -> tuple[Batch, RowMetadata | None] | None:
        """As `prepare`, for a user's loss, which needs the rows and labels as they are. None if that cannot be done."""
        is_ours, visible = keeps_documents_apart(self._model), _visible(batch)
        if not self._stays_packed(batch, is_ours):
            return None
        if is_ours:
            return _described(batch)
        # transformers looks for documents only where there is no mask, so no token may follow its document's padding.
        if visible is not None and (visible & (batch["position_ids"] != 0))[:, 1:].gt(visible[:, :-1]).any():
            return None
        return {key: value for key, value in batch.items() if key != "attention_mask"}, None

    @property
    def is_proved(self) -> bool:
        return keeps_documents_apart(self._model) in self._verdicts

    def prove(self, global_loss: Callable[[Batch], float]) -> None:
        """Collective. A document must have one loss at the start of a row and after another, or else when padded."""
        if takes_fixed_lengths(self._model):
            raise UnsupportedError(
                f"{type(self._model).__name__} cannot take packed rows: it trains only on multiples of its chunk "
                "length. Give it one document a row, with no position of 0 after the first."
            )
        is_ours = keeps_documents_apart(self._model)
        is_half = self._is_half or torch.is_autocast_enabled(self._device.type)
        is_half |= self._device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        index = torch.arange(3 * _PROBE_TOKENS, device=self._device)[None]
        ids = (3 + 5 * index) % vocabulary_size(self._model)
        positions = index.where(index < _PROBE_TOKENS, index - _PROBE_TOKENS)
        row = {"input_ids": ids, "labels": ids.masked_fill(index >= _PROBE_TOKENS, IGNORED), "position_ids": positions}

        def agree(first: Batch, second: Batch, tolerance: float) -> bool:
            losses = [global_loss(for_next_tokens(self._model, batch)) for batch in (first, second)]
            return not abs(losses[0] - losses[1]) > tolerance * abs(losses[0])

        self._verdicts[is_ours], self.shares_prefixes = True, False  # for the proof's own passes
        try:
            swapped = {key: value.roll(-_PROBE_TOKENS, 1) for key, value in row.items()}
            if not (is_ours or balancing_coefficients(self._model)):  # attention with no mask is blind to the order
                swapped["input_ids"] = swapped["input_ids"].where(swapped["labels"] != IGNORED, ids[0, 0])
            # That proof moves a document behind another too, and so implies the next.
            shares = is_ours and self._may_share and prefix_sharing.prove(self._model, global_loss, is_half)
            stays_packed = shares or (
                not carries_state(self._model) and agree(row, swapped, SAME_SHAPE_TOLERANCES[is_half])
            )
            if not (stays_packed or balancing_coefficients(self._model)):  # some balancing losses count padding
                alone = {key: value[:, :_PROBE_TOKENS] for key, value in row.items()}
                padded = row | {"position_ids": index, "attention_mask": (index < _PROBE_TOKENS).long()}
                if not agree(alone, padded, _PADDED_TOLERANCES[is_half]):
                    raise UnsupportedError(
                        f"{type(self._model).__name__} cannot take packed rows: a document's loss depends on what "
                        "follows it, even padding. Give it one document a row, with no position of 0 after the first."
                    )
        finally:
            del self._verdicts[is_ours]
        self._verdicts[is_ours], self.shares_prefixes = stays_packed, shares

    def prepare(self, batch: Batch) -> tuple[Batch, RowMetadata | None]:
        """The microbatch as the model takes it, and what our attention must be told."""
        is_first = _first_tokens(batch)
        if is_first is None:
            return batch, None
        batch = dict(batch)
        for key, crosses in (("labels", is_first), ("shift_labels", is_first.roll(-1, 1))):
            if isinstance(batch.get(key), Tensor):
                batch[key] = batch[key].masked_fill(crosses, IGNORED)
        visible = _visible(batch)
        if visible is None and batch.get("attention_mask") is not None:
            return batch, None  # the user's own 4-D mask says who sees whom
        is_ours = keeps_documents_apart(self._model)
        if self._stays_packed(batch, is_ours) and is_ours:
            return _described(batch)
        if self._stays_packed(batch, is_ours) and (visible is None or visible.all()):
            batch.pop("attention_mask", None)  # transformers looks for documents only where there is no mask
            return batch, None
        return self._unpacked(batch, is_first, torch.ones_like(is_first) if visible is None else visible), None

    def _stays_packed(self, batch: Batch, is_ours: bool) -> bool:
        return self._verdicts[is_ours] and batch["position_ids"].shape[1] <= self._longest

    def _unpacked(self, batch: Batch, is_first: Tensor, visible: Tensor) -> Batch:
        """One document a row, padded on the right."""
        shape = is_first.shape
        is_first = is_first | (torch.arange(shape[1], device=is_first.device) == 0)
        row = is_first.flatten().cumsum(0) - 1
        column = (torch.arange(shape[1], device=is_first.device) - document_starts(~is_first)).flatten()
        # A document with no label is left out, unless its tokens count in a router's balancing loss.
        counts = visible
        if not balancing_coefficients(self._model):
            counts = batch["labels" if batch.get("shift_labels") is None else "shift_labels"] != IGNORED
        is_kept = row.bincount(counts.flatten().float()) > 0
        is_kept[0] |= ~is_kept.any()
        kept = is_kept[row]
        row, column = (is_kept.cumsum(0) - 1)[row[kept]], column[kept]
        size = int(row[-1]) + 1, int(column.max()) + 1

        batch = batch | {"attention_mask": visible.long(), "position_ids": batch["position_ids"].expand(shape)}
        fills = {"labels": IGNORED, "shift_labels": IGNORED, "input_ids": max(pad_token(self._model) or 0, 0)}
        unpacked = {key: value for key, value in batch.items() if not key.startswith(_PACKING_KEYS)}
        for key, value in unpacked.items():
            if isinstance(value, Tensor) and value.shape[:2] == shape:
                padded = value.new_full((*size, *value.shape[2:]), fills.get(key, 0))
                unpacked[key] = padded.index_put((row, column), value.flatten(0, 1)[kept])
        return unpacked


def has_several_documents(batch: Batch) -> bool:
    """Whether a document follows another in a row, not just padding, and no 4-D mask says who sees whom."""
    positions = batch.get("position_ids")
    tokens = batch.get("input_ids", batch.get("inputs_embeds"))
    if not (isinstance(positions, Tensor) and isinstance(tokens, Tensor) and positions.shape == tokens.shape[:2]):
        return False
    if (visible := _visible(batch)) is None:
        return batch.get("attention_mask") is None and bool((positions[:, 1:] == 0).any())
    return bool(((positions == 0) & visible & (visible.cumsum(1) > 1)).any())


def _described(batch: Batch) -> tuple[Batch, RowMetadata]:
    positions, visible = batch["position_ids"], _visible(batch)
    mask = {"attention_mask": torch.ones_like(positions)} if visible is None else {}  # as in the proof
    return batch | mask, RowMetadata(positions, visible)


def _visible(batch: Batch) -> Tensor | None:
    mask = batch.get("attention_mask")
    return mask.bool() if isinstance(mask, Tensor) and mask.shape == batch["position_ids"].shape else None


def _first_tokens(batch: Batch) -> Tensor | None:
    """Where a document starts within a row, or None if none does."""
    positions, labels = batch.get("position_ids"), batch.get("labels", batch.get("shift_labels"))
    if not (isinstance(positions, Tensor) and isinstance(labels, Tensor) and positions.shape == labels.shape):
        return None
    visible = _visible(batch)
    is_first = positions == 0 if visible is None else (positions == 0) & visible
    is_first[:, 0] = False
    return is_first if is_first.any() else None
