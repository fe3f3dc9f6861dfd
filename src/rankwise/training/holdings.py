"""The pieces of the whole model that this rank holds, whatever mix of tp, pp and ZeRO made them."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rankwise.data_parallel import Replica
from rankwise.pipeline import Pipeline
from rankwise.shards import Box, Shard, extents, whole_box, within
from rankwise.training.agreement import gather_from_all, wire_device
from rankwise.training.axes import Axes
from rankwise.training.catalog import Catalog


@dataclass(frozen=True)
class Piece:
    """`tensor` is this rank's `shard` of a parameter or buffer, flattened, from element `start` on."""

    name: str
    shard: Shard
    start: int
    tensor: Tensor
    copy: int = 0
    copies: int = 1
    """So many data-parallel ranks hold this same piece. They divide the work of counting and saving it."""

    def share(self, values: Tensor) -> tuple[Tensor, int]:
        """This copy's run of `values` (the weights, their gradient or an optimizer state), and where it starts."""
        flat = values.detach().reshape(-1)
        first, last = len(flat) * self.copy // self.copies, len(flat) * (self.copy + 1) // self.copies
        return flat[first:last], self.start + first

    def owned(self, values: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """The boxes of `values` that no other rank counts."""
        return self.shard.boxes(*self.share(values), owned_only=True)


@dataclass(frozen=True)
class Holdings:
    catalog: Catalog
    parameters: list[Piece]
    _model: nn.Module
    _buffer_owners: Mapping[str, bool]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        catalog: Catalog,
        shards: Mapping[str, Shard],
        replica: Replica,
        pipeline: Pipeline,
        axes: Axes,
    ) -> Self:
        """What several ranks hold is owned by the first of them."""
        copy, copies = (0, 1) if replica.zero else (axes.dp.rank, axes.dp.size)
        parameters = []
        for name, start, _, tensor in replica.slices:
            is_copy = name in pipeline.ties and pipeline.ties[name][0] != axes.pp.rank
            shard = replace(shards[name], owned=()) if is_copy else shards[name]
            parameters.append(Piece(name, shard, start, tensor, copy, copies))
        live = pipeline.buffers if axes.tp.rank == axes.dp.rank == 0 else []
        buffers = {name: name in live for name, _ in model.named_buffers() if name in catalog.shapes}
        return cls(catalog, parameters, model, buffers)

    @property
    def pieces(self) -> list[Piece]:
        """The parameters, then the buffers, looked up anew since a module may replace one in its forward."""
        buffers = {name: self._model.get_buffer(name) for name in self._buffer_owners}
        return self.parameters + [
            Piece(name, Shard.whole(buffer.shape, self._buffer_owners[name]), 0, buffer)
            for name, buffer in buffers.items()
        ]

    def owned_gradients(self) -> Iterator[Tensor]:
        """Views that, over all ranks, count each element of the gradient once."""
        for piece in self.parameters:
            if (grad := piece.tensor.grad) is not None and piece.shard.owned == piece.shard.ranges:
                yield piece.share(grad)[0]
            elif grad is not None:
                yield from (view for _, view in piece.owned(grad))

    def weights(self) -> "Scattered":
        return Scattered(self.catalog.shapes, ((piece, piece.tensor) for piece in self.pieces))

    def gradients(self) -> "Scattered":
        grads = ((piece, piece.tensor.grad) for piece in self.parameters if piece.tensor.grad is not None)
        return Scattered(self.catalog.shapes, grads)


class Scattered:
    """Tensors that are spread over all ranks, which rank 0 can put together one at a time. Collective."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], values: Iterable[tuple[Piece, Tensor]]) -> None:
        self.shapes = shapes
        self._wire = wire_device()
        self._views: dict[str, list[tuple[Box, Tensor]]] = {}
        mine = []
        for piece, tensor in values:
            self._views[piece.name] = list(piece.owned(tensor))
            mine.append((piece.name, tensor.dtype, [box for box, _ in self._views[piece.name]]))
        self.dtypes: dict[str, torch.dtype] = {}
        self._sources: dict[str, list[tuple[int, Box]]] = {}
        for rank, held in enumerate(gather_from_all(mine)):
            for name, dtype, boxes in held:
                self.dtypes[name] = dtype
                self._sources.setdefault(name, []).extend((rank, box) for box in boxes)

    def gather(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Those whole tensors, on rank 0's CPU. Other ranks get an empty dict."""
        if dist.get_rank() == 0:
            return {name: self._receive(name) for name in names}
        for name in names:
            for _, view in self._views.get(name, []):
                dist.send(view.to(self._wire).contiguous(), 0)
        return {}

    def _receive(self, name: str) -> Tensor:
        whole = torch.zeros(self.shapes[name], dtype=self.dtypes[name])
        own = dict(self._views.get(name, []))
        for rank, box in self._sources[name]:
            target = whole[within(box, whole_box(whole.shape))]
            if rank == 0:
                target.copy_(own[box])
            else:
                received = torch.empty(extents(box), dtype=whole.dtype, device=self._wire)
                dist.recv(received, rank)
                target.copy_(received)
        return whole
