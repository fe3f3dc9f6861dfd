"""Turns the masks that a transformers model asks for into key ranges. They become dense only if it reads them."""

import inspect
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise._compat import tree_map_only
from rankwise.ops.attention import Mask, causal_mask, document_starts
from rankwise.ops.attention.mask import mark_cached
from rankwise.scoped import setting

_BLANK, _CONSECUTIVE = "_rankwise_blank", "_rankwise_consecutive"
_KNOWN_TERMS = {"causal", "sliding_window", "chunk_size", "left_padding", "packed_sequence_mask", "position_ids"}


@dataclass(frozen=True)
class PrefixTree:
    """Documents laid end to end, and the row that holds each of their distinct prefixes once, as a node."""

    nodes: Tensor
    """For each token of the documents."""
    firsts: Tensor
    """For each node, the first such token."""
    positions: Tensor
    """For each token of the documents."""
    fallbacks: list[nn.Module] = field(default_factory=list)
    """The layers that have run their own attention function on it, and not our operator."""


@dataclass(frozen=True)
class RowMetadata:
    """What transformers cannot be told about the rows of one forward pass."""

    positions: Tensor
    """[rows or 1, length]. A position of 0 starts a document."""
    visible: Tensor | None = None
    """[rows, length], and False for padding."""
    tree: PrefixTree | None = None
    """Set where the one row holds a tree's nodes. A mask's ranges are then over the documents' tokens."""


_ROWS: ContextVar[RowMetadata | None] = ContextVar("rows", default=None)
current_rows = _ROWS.get


def describing(rows: RowMetadata | None) -> AbstractContextManager[None]:
    """The masks made in this block follow `rows`, and carry them into any recomputation."""
    return setting(_ROWS, rows)


class LazyMask(Tensor):
    """Stands for the model's own 4-D mask, which any operation on it builds."""

    ranges: Mask
    rows: RowMetadata | None
    built: Tensor | None

    __torch_function__ = _compat.disabled_torch_function_impl

    @staticmethod
    def __new__(cls, ranges: Mask, rows: RowMetadata | None, shape: tuple[int, ...], dtype: torch.dtype) -> "LazyMask":
        mask = _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=ranges.start.device)
        mask.ranges, mask.rows, mask.built = ranges, rows, None
        return mask

    def dense(self) -> Tensor:
        if self.built is None:
            tree = self.rows.tree if self.rows else None
            seen = self.ranges.dense(slice(None), range(len(tree.nodes) if tree else self.shape[3]))
            seen = (seen.new_zeros(self.shape).index_add_(3, tree.nodes, seen) if tree else seen).expand(self.shape)
            if self.dtype != torch.bool:
                seen = torch.where(seen, seen.new_zeros((), dtype=self.dtype), torch.finfo(self.dtype).min)
            self.built = mark_cached(seen.contiguous())
        return self.built

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def mark_consecutive(positions: Tensor) -> None:
    """Note that each position is one more than the last, so that nobody need search them for documents."""
    vars(positions)[_CONSECUTIVE] = True


def with_blank_mask(arguments: dict[str, Any]) -> dict[str, Any]:
    """Adds a mask of ones. Given none, transformers would wait for the GPU to search the positions for documents."""
    tokens = next((arguments[key] for key in ("input_ids", "inputs_embeds") if arguments.get(key) is not None), None)
    is_plain = all(arguments.get(key) is None for key in ("attention_mask", "past_key_values"))
    is_plain &= (positions := arguments.get("position_ids")) is None or hasattr(positions, _CONSECUTIVE)
    if tokens is None or tokens.is_cpu or not is_plain or "attention_mask" not in arguments:
        return arguments
    blank = tokens.new_ones(tokens.shape[:2], dtype=torch.bool)
    vars(blank)[_BLANK] = True
    return arguments | {"attention_mask": blank}


def make_mask(impl: str, /, **request: Any) -> Any:
    """Our entry in `AttentionMaskInterface`, for a model whose attention implementation is `impl`."""
    from transformers import masking_utils

    if hasattr(request.get("attention_mask"), _BLANK):
        request["attention_mask"] = None
    build_own, rows = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[impl], current_rows()
    length, padding = request.get("q_length", 0), request.get("attention_mask")
    is_whole = length == request["kv_length"] and not (request.get("q_offset") or request.get("kv_offset"))
    is_whole = is_whole and (padding is None or padding.shape == (request["batch_size"], length))
    terms = _terms(request["mask_function"]) if is_whole else {}
    if "unknown" in terms or "causal" not in terms:
        if rows is not None and is_whole:
            starts = document_starts(rows.positions, rows.visible).expand(request["batch_size"], -1)
            function = masking_utils.and_masks(
                request["mask_function"], masking_utils.packed_sequence_mask_function(starts)
            )
            request |= {"mask_function": function, "allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return build_own(**request)

    ranges = _ranges(terms, rows, padding, torch.arange(request["kv_length"], device=request["device"]))
    if impl == "sdpa" and ranges.is_triangle and request.get("allow_is_causal_skip", True):
        return None
    if impl == "eager" and rows is None and _has_blind_query(ranges):
        return build_own(**request)  # eager attention spreads such a query over all keys
    shape = (request["batch_size"], 1, length, length)
    return LazyMask(ranges, rows, shape, torch.bool if impl == "sdpa" else request["dtype"])


def _ranges(terms: dict[str, Any], rows: RowMetadata | None, visible: Tensor | None, index: Tensor) -> Mask:
    if rows is not None and (tree := rows.tree):
        whole = _ranges(terms, RowMetadata(tree.positions[None]), None, torch.arange(len(tree.nodes)))
        return Mask(whole.start[:, tree.firsts], whole.stop[:, tree.firsts])
    starts, positions = None, terms.get("position_ids")
    if rows is not None:
        positions, visible = rows.positions, visible if rows.visible is None else rows.visible
        starts = document_starts(positions, rows.visible)
    if "packed_sequence_mask" in terms:
        numbers = terms["packed_sequence_mask"]
        found = document_starts(numbers == numbers.roll(1, -1))
        starts = found if starts is None else torch.maximum(starts, found)
    if visible is not None and visible.is_cpu and visible.all():
        visible = None
    window = terms.get("sliding_window")
    mask = causal_mask(index, starts, window, visible)
    if "chunk_size" in terms:
        offsets = index - terms["left_padding"][:, None] if positions is None else positions
        return replace(mask, start=torch.maximum(mask.start, index - offsets % terms["chunk_size"]))
    return replace(mask, is_triangle=starts is None and visible is None and (window is None or window >= len(index)))


def _has_blind_query(mask: Mask) -> bool:
    if mask.visible is None:
        return False
    last_visible = (mask.stop * mask.visible).cummax(-1).values
    return bool((last_visible <= mask.start).any())


def _terms(function: Any) -> dict[str, Any]:
    """The values that a conjunction of transformers' own mask functions closes over; "unknown" for any other."""
    if getattr(function, "__code__", None) not in _stock_code():
        return {"unknown": True}
    values: dict[str, Any] = (
        dict(inspect.getclosurevars(function).nonlocals) if function.__closure__ else {"causal": True}
    )
    parts = [*values.pop("mask_functions", ()), *filter(None, [values.pop("mask_function", None)])]
    for terms in map(_terms, parts):
        values |= terms | ({"unknown": True} if values.keys() & terms.keys() else {})
    return values if values.keys() <= _KNOWN_TERMS else {"unknown": True}


@cache
def _stock_code() -> set[object]:
    from transformers import masking_utils

    makers = {
        "and_masks": (),
        "sliding_window_overlay": (None,),
        "chunked_overlay": (None, None),
        "packed_sequence_mask_function": (None,),
        "remap_positions_for_packed_sequence": (None, None),
    }
    made = [getattr(masking_utils, name)(*args) for name, args in makers.items() if hasattr(masking_utils, name)]
    return {function.__code__ for function in (masking_utils.causal_mask_function, *made)}
