"""The small Python values in optimizers and schedulers as JSON, since a checkpoint is never pickled."""

from collections import Counter
from typing import Any

import torch

from rankwise.errors import CheckpointError


def encode(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case dict():
            pairs = [[encode(key), encode(item)] for key, item in value.items()]
            return {"counter" if isinstance(value, Counter) else "dict": pairs}
        case torch.Tensor():
            return {"tensor": value.tolist(), "dtype": dtype_name(value.dtype)}
        case torch.dtype():
            return {"dtype": dtype_name(value)}
    raise CheckpointError(
        f"Cannot save a {type(value).__name__} in a checkpoint: optimizer, scheduler and extra state may hold only "
        "numbers, strings, tensors, lists, tuples and dicts."
    )


def decode(value: Any) -> Any:
    match value:
        case list():
            return [decode(item) for item in value]
        case {"tuple": items}:
            return tuple(decode(items))
        case {"dict": pairs}:
            return dict(decode(pairs))
        case {"counter": pairs}:
            return Counter(dict(decode(pairs)))
        case {"tensor": numbers, "dtype": name}:
            return torch.tensor(numbers, dtype=getattr(torch, name))
        case {"dtype": name}:
            return getattr(torch, name)
    return value


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
