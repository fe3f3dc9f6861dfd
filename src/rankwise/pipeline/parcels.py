"""Parts any object from the tensors in it, so that the two can travel separately."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Blank(NamedTuple):
    """A tensor whose values nobody needs."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: Tensor) -> "Blank":
        return cls(tuple(tensor.shape), tensor.dtype)

    def fill(self, device: torch.device) -> Tensor:
        """NaN where the dtype has one, so that a value that is used after all cannot pass for a result."""
        return torch.full(self.shape, torch.nan if self.dtype.is_floating_point else 0, dtype=self.dtype, device=device)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.numbers: dict[Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.setdefault(value, len(self.numbers)) if isinstance(value, Tensor) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, skeleton: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(skeleton))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """A skeleton of `value`, and its distinct tensors in a repeatable order."""
    packer = _Packer(file := io.BytesIO())
    packer.dump(value)
    return file.getvalue(), list(packer.numbers)


def unpack(skeleton: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpacker(skeleton, tensors).load()
