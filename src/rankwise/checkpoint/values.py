"""The small Python values in optimizers, schedulers and extra state as JSON, since a checkpoint is never pickled."""

from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch

from rankwise.errors import CheckpointError
from rankwise.tables import dtype_name


def encode(value: Any) -> Any:
    match value:
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": encode(list(value))}
        case set():
            return {"set": encode(list(value))}
        case deque():
            return {"deque": encode(list(value)), "maxlen": value.maxlen}
        case bytes():
            return {"bytes": value.hex()}
        case dict():
            kind = "counter" if isinstance(value, Counter) else "ordered" if isinstance(value, OrderedDict) else "dict"
            return {kind: [[encode(key), encode(item)] for key, item in value.items()]}
        case np.ndarray() | np.generic() if value.dtype.kind in "biuf":
            return {"numpy": value.tolist(), "dtype": value.dtype.name, "shape": list(value.shape)}
        case torch.Tensor() if value.is_complex():
            return {"complex": encode(torch.view_as_real(value.resolve_conj()))}
        case torch.Tensor():
            shape = {} if value.numel() else {"shape": list(value.shape)}
            return {"tensor": value.to_dense().tolist(), "dtype": dtype_name(value.dtype), **shape}
        case torch.dtype():
            return {"dtype": dtype_name(value)}
    raise CheckpointError(
        f"Cannot save a {type(value).__name__} in a checkpoint: optimizer, scheduler and extra state may hold only "
        "numbers, strings, bytes, tensors, arrays, lists, tuples, sets, deques and dicts."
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
        case {"ordered": pairs}:
            return OrderedDict(decode(pairs))
        case {"set": items}:
            return set(decode(items))
        case {"deque": items, "maxlen": maxlen}:
            return deque(decode(items), maxlen)
        case {"bytes": digits}:
            return bytes.fromhex(digits)
        case {"numpy": numbers, "dtype": name, "shape": shape}:
            return np.array(numbers, name).reshape(shape)[()]
        case {"complex": parts}:
            return torch.view_as_complex(decode(parts))
        case {"tensor": numbers, "dtype": name}:
            tensor = torch.tensor(numbers, dtype=getattr(torch, name))
            return tensor.view(value.get("shape", tensor.shape))
        case {"dtype": name}:
            return getattr(torch, name)
    return value
