"""Finds attention layers that call the usual `apply_rotary_pos_emb`.

That is a global of the model's file, which other models and `verify`'s reference share. So it is left as it is, and the
layer runs a copy of its forward in which that one name means the kernel.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.hf.fusion.probes import Dtypes, agrees, result_dtypes, samples
from rankwise.ops.eligibility import is_eager
from rankwise.ops.patch import Forward
from rankwise.ops.rotary import can_rotate, rotary, rotary_formula

_NAME = "apply_rotary_pos_emb"


def rotary_kernel(module: nn.Module) -> Forward | None:
    return _forward if _with_kernel(type(module).forward) else None


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(module).forward
    return ((is_eager() and _with_kernel(forward)) or forward)(module, *args, **kwargs)


@cache
def _with_kernel(forward: Any) -> Forward | None:
    inner = inspect.unwrap(forward)
    if not isinstance(inner, FunctionType) or _NAME not in inner.__code__.co_names:
        return None
    own = inner.__globals__.get(_NAME)
    if own is None or not (dtypes := _result_dtypes(own)):
        return None
    return _rebuilt(forward, _Globals(inner.__globals__, own, partial(_apply, own, dtypes)))


def _result_dtypes(own: Callable[..., Any]) -> Dtypes | None:
    """None unless it computes the formula."""
    query, key, cos, sin = samples((2, 4, 3, 16), (2, 2, 3, 16), (2, 3, 16), (2, 3, 16))

    def formula(query: Tensor, key: Tensor) -> Tensor:
        return rotary_formula(torch.cat([query, key], 1), cos, sin)

    if not agrees(lambda query, key: torch.cat(own(query, key, cos, sin), 1), formula, query, key):
        return None
    return result_dtypes(lambda x, table: own(x, x, table, table)[0], query, cos)


def _apply(own: Callable[..., Any], dtypes: Dtypes, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 4 and not kwargs and all(isinstance(each, Tensor) for each in args):
        query, key, cos, sin = args
        if can_rotate(query, cos, sin) and can_rotate(key, cos, sin) and cos.dtype == sin.dtype:
            return tuple(rotary(x, cos, sin, dtypes[x.dtype, cos.dtype]) for x in (query, key))
    return own(*args, **kwargs)


class _Globals(dict[str, Any]):
    """A live view of a file's globals, so that a name which other code replaces later is still honoured."""

    def __init__(self, names: dict[str, Any], own: object, ours: object) -> None:
        super().__init__({key: value for key, value in names.items() if key.startswith("__")})
        self._names, self._own, self._ours = names, own, ours

    def __missing__(self, name: str) -> Any:
        value = self._names[name]
        return self._ours if value is self._own else value


def _rebuilt(function: Any, names: dict[str, Any]) -> Any:
    """A copy of the function, under copies of its decorators, with other globals."""
    if not isinstance(function, FunctionType):
        return None
    cells = function.__closure__ or ()
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        if (inner := _rebuilt(wrapped, names)) is None:
            return None
        names = function.__globals__
        cells = tuple(CellType(inner) if cell == CellType(wrapped) else cell for cell in cells)
    copy = FunctionType(function.__code__.replace(), names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy
