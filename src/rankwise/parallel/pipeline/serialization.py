"""Pickles any object apart from the tensors in it, so that those can be sent without a copy."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class TensorMeta(NamedTuple):
    """A tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_cpu: bool = False

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMeta":
        return cls(tuple(tensor.shape), tensor.dtype, tensor.is_cpu)

    def placement(self, device: torch.device) -> torch.device:
        """What a model on an accelerator keeps on the host, such as sequence lengths, stays there."""
        return torch.device("cpu") if self.is_cpu else device

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty(self.shape, dtype=self.dtype, device=self.placement(device))

    def fill(self, device: torch.device) -> Tensor:
        """NaN where the dtype has one, so that a value that is used after all cannot pass for a result."""
        return self.empty(device).fill_(torch.nan if self.dtype.is_floating_point else 0)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.numbers: dict[Tensor, int] = {}

    def persistent_id(self, value: Any) -> int | None:
        return self.numbers.setdefault(value, len(self.numbers)) if isinstance(value, Tensor) else None


class _Unpacker(pickle.Unpickler):
    def __init__(self, pickled: bytes, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))
        self._tensors = tensors

    def persistent_load(self, number: int) -> Tensor:
        return self._tensors[number]


def pack(value: Any) -> tuple[bytes, list[Tensor]]:
    """The pickle of `value`, and its distinct tensors in a repeatable order."""
    packer = _Packer(file := io.BytesIO())
    packer.dump(value)
    return file.getvalue(), list(packer.numbers)


def unpack(pickled: bytes, tensors: Sequence[Tensor]) -> Any:
    return _Unpacker(pickled, tensors).load()
