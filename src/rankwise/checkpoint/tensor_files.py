"""Whole tensors that lie, in one box or many, in safetensors files, and are read a part at a time."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from rankwise.errors import InputError
from rankwise.shards import Box, Shard, extents, overlap, whole_box, within

T = TypeVar("T")


class Part(NamedTuple):
    box: Box
    file: Path
    key: str

    def mapped(self) -> Tensor:
        with safe_open(self.file, "pt") as opened:
            return opened.get_tensor(self.key)


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    parts: tuple[Part, ...]

    @classmethod
    def joined(cls, tensors: Sequence["Stored"], dim: int) -> "Stored":
        """As `torch.cat`."""
        dim %= len(tensors[0].shape)
        if len({_replaced(tensor.shape, dim, 0) for tensor in tensors}) > 1:
            raise InputError(f"{tensors[0].parts[0].key} and its siblings differ in shape. Fetch the model again.")
        parts, offset = [], 0
        for tensor in tensors:
            for part in tensor.parts:
                start, stop = part.box[dim]
                parts.append(part._replace(box=_replaced(part.box, dim, (start + offset, stop + offset))))
            offset += tensor.shape[dim]
        return cls(_replaced(tensors[0].shape, dim, offset), tuple(parts))

    @classmethod
    def stacked(cls, tensors: Sequence["Stored"], dim: int) -> "Stored":
        """As `torch.stack`."""
        return cls.joined([tensor.unsqueezed(dim % (len(tensor.shape) + 1)) for tensor in tensors], dim)

    def equals(self, other: "Stored") -> bool:
        """Whether both are stored in the same boxes, with the same values."""
        return [part.box for part in self.parts] == [part.box for part in other.parts] and all(
            torch.equal(mine.mapped(), theirs.mapped()) for mine, theirs in zip(self.parts, other.parts, strict=True)
        )

    def unsqueezed(self, dim: int) -> "Stored":
        parts = (part._replace(box=(*part.box[:dim], (0, 1), *part.box[dim:])) for part in self.parts)
        return Stored((*self.shape[:dim], 1, *self.shape[dim:]), tuple(parts))


@dataclass(frozen=True)
class TensorFiles:
    tensors: Mapping[str, Stored]

    @classmethod
    def of_whole_tensors(cls, files: Iterable[Path]) -> Self:
        tensors = {}
        for file in files:
            try:
                with safe_open(file, "pt") as opened:
                    for key in opened.keys():  # noqa: SIM118
                        shape = tuple(opened.get_slice(key).get_shape())
                        tensors[key] = Stored(shape, (Part(whole_box(shape), file, key),))
            except (SafetensorError, OSError) as error:
                raise InputError(f"{file} is not a whole safetensors file ({error}). Fetch it again.") from None
        return cls(tensors)

    @torch.no_grad()
    def read(self, name: str, shard: Shard, out: Tensor, start: int = 0) -> None:
        """Fill `out` with this rank's `shard` of the tensor, flattened, from element `start` on."""
        # Files are closed after each tensor, so that the pages already read do not count as this rank's memory.
        with ExitStack() as stack:
            opened = cache(lambda file: stack.enter_context(safe_open(file, "pt")))
            for box, view in shard.boxes(out.detach(), start):
                for part in self.tensors[name].parts:
                    if (common := overlap(box, part.box)) is not None:
                        stored = opened(part.file).get_tensor(part.key).view(extents(part.box))
                        view[within(common, box)] = stored[within(common, part.box)]

    def whole(self, name: str, dtype: torch.dtype) -> Tensor:
        values = torch.empty(self.tensors[name].shape, dtype=dtype, device="cpu")
        self.read(name, Shard.whole(values.shape), values)
        return values

    def holds(self, name: str, shard: Shard, values: Tensor, start: int) -> bool:
        """Whether `read` would give these very values."""
        self.read(name, shard, stored := torch.empty_like(values), start)
        return torch.equal(stored, values)

    def fill_buffers(self, model: nn.Module, device: torch.device) -> None:
        """Move the model's buffers to `device`, reading those that the files hold."""
        for name, buffer in model.named_buffers():
            if name in self.tensors:
                self.materialize(name, buffer, Shard.whole(buffer.shape), device)
            else:
                buffer.data = buffer.to(device)

    def materialize(self, name: str, tensor: Tensor, shard: Shard, device: torch.device) -> None:
        """Give `tensor`, which may be on the meta device, its stored values, keeping its identity."""
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        self.read(name, shard, values)
        is_parameter = isinstance(tensor, nn.Parameter)
        torch.utils.swap_tensors(tensor, nn.Parameter(values, tensor.requires_grad) if is_parameter else values)


def _replaced(items: tuple[T, ...], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])
