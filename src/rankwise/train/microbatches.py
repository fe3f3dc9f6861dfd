"""Cuts one rank's share of a batch into microbatches, by rows."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rankwise._compat import tree_map_only
from rankwise.errors import InputError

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
