"""The shards of the whole model that this rank holds, under any mix of tp, pp and ZeRO."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed.agreement import gather_from_all
from rankwise.distributed.group import Group
from rankwise.distributed.roles import Roles
from rankwise.module_names import join
from rankwise.module_state import read_state
from rankwise.parallel.data import ZeroEngine
from rankwise.parallel.pipeline import Pipeline
from rankwise.shards import Box, Shard, extents, whole_box, within


@dataclass(frozen=True)
class StateMetadata:
    names: dict[str, str]
    """Each key of the model's `state_dict()`, and the name that it is stored under: its first attribute path."""
    shapes: dict[str, tuple[int, ...]]
    """The whole shape for each stored name."""
    parameters: dict[str, tuple[int, ...]]
    """The whole shape of each parameter, even one that a hook hides from `state_dict()`."""
    modules: tuple[str, ...]

    @classmethod
    def of(cls, model: nn.Module) -> Self:
        tensors = {key: value for key, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}
        # A key is not always a path: checkpoint_wrapper, for one, hides its child's name.
        first_names = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
        names = {key: first_names.setdefault(tensor, key) for key, tensor in tensors.items()}
        shapes = {names[key]: tuple(tensor.shape) for key, tensor in tensors.items()}
        parameters = {name: tuple(weight.shape) for name, weight in model.named_parameters()}
        return cls(names, shapes, parameters, tuple(name for name, _ in model.named_modules(remove_duplicate=False)))


@dataclass(frozen=True)
class LocalShard:
    """`tensor` is this rank's `shard` of a parameter or buffer, flattened, from element `start` on."""

    name: str
    shard: Shard
    start: int
    tensor: Tensor
    replica_rank: int = 0
    replicas: int = 1
    """So many data-parallel ranks hold this same shard. They divide the work of counting and saving it."""

    def replica_part(self, values: Tensor) -> tuple[Tensor, int]:
        """This replica's part of `values` (the weights, their gradient or an optimizer state), and where it starts."""
        flat = values.detach().reshape(-1)
        first, last = (len(flat) * rank // self.replicas for rank in (self.replica_rank, self.replica_rank + 1))
        return flat[first:last], self.start + first

    def owned(self, values: Tensor) -> Iterator[tuple[Box, Tensor]]:
        """The boxes of `values` that no other rank counts."""
        return self.shard.boxes(*self.replica_part(values), owned_only=True)


@dataclass(frozen=True)
class ShardedState:
    metadata: StateMetadata
    parameters: list[LocalShard]
    _model: nn.Module
    device: torch.device
    _owns: Mapping[str, bool]
    """The path of each module that this rank holds, and whether it owns that module's buffers and extra state."""
    _initial_shapes: Mapping[str, torch.Size | None]

    @classmethod
    def of(
        cls,
        model: nn.Module,
        metadata: StateMetadata,
        shards: Mapping[str, Shard],
        engine: ZeroEngine,
        pipeline: Pipeline,
        roles: Roles,
    ) -> Self:
        """What several ranks hold is owned by the first of them."""
        parameters = []
        for name, start, _, tensor in engine.slices:
            is_copy = name in pipeline.ties and pipeline.ties[name][0] != roles.pipeline.rank
            shard = replace(shards[name], owned=()) if is_copy else shards[name]
            group = engine.group_of(name)
            replica_rank, replicas = (0, 1) if engine.zero else (group.rank, group.size)
            parameters.append(LocalShard(name, shard, start, tensor, replica_rank, replicas))
        owns = {
            path: owned and roles.tensor.rank == roles.gradient.rank == 0 for path, owned in pipeline.modules.items()
        }
        sharded_state = cls(metadata, parameters, model, engine.group.device, owns, {})
        return replace(sharded_state, _initial_shapes=sharded_state._shapes())

    @property
    def local_shards(self) -> list[LocalShard]:
        return self.parameters + self.buffers()

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        return (
            (path, module) for path, module in self._model.named_modules(remove_duplicate=False) if path in self._owns
        )

    def module_state(self, owned_only: bool = True) -> dict[str, Any]:
        """Buffers and extra state by their paths, read anew since a forward may add, replace or resize them."""
        return {
            join(path, key): value
            for path, module in self.modules()
            if self._owns[path] or not owned_only
            for key, value in read_state(module).items()
        }

    def buffers(self) -> list[LocalShard]:
        """The buffers, and the extra state that is a tensor, which this rank owns. A tie counts once."""
        state = self.module_state()
        first_names = {name: self.metadata.names.get(_key(name), name) for name in state}
        return [
            LocalShard(name, Shard.whole(value.shape), 0, value.to_dense().to(self.device))
            for name, value in state.items()
            if isinstance(value, Tensor) and (first_names[name] == name or state.get(first_names[name]) is not value)
        ]

    def resized(self) -> list[str]:
        """The buffers and extra state that have appeared, vanished or changed shape since the start."""
        now, initial = self._shapes(), self._initial_shapes
        return [name for name, _ in now.items() ^ initial.items()]

    def _shapes(self) -> dict[str, torch.Size | None]:
        state = self.module_state(owned_only=False)
        return {name: value.shape if isinstance(value, Tensor) else None for name, value in state.items()}

    def owned_gradients(self) -> Iterator[Tensor]:
        """Views that, over all ranks, count each element of the gradient once."""
        for local in self.parameters:
            if (grad := local.tensor.grad) is not None and local.shard.owned == local.shard.ranges:
                yield local.replica_part(grad)[0]
            elif grad is not None:
                yield from (view for _, view in local.owned(grad))

    def weights(self) -> "ShardedTensors":
        """The tensors of the model's `state_dict()`, as they are now."""
        listed = self.metadata.shapes.keys() | self.metadata.names.keys()
        known = self.metadata.parameters.keys() | self._initial_shapes.keys()
        shown = (each for each in self.local_shards if {each.name, _key(each.name)} & listed or each.name not in known)
        return ShardedTensors(self.metadata, shown)

    def state_dict(self) -> dict[str, Any]:
        """Collective: the whole model's `state_dict()`, on rank 0's CPU. Other ranks get an empty dict."""
        weights = self.weights()
        whole = weights.gather(weights.shapes)
        own = {_key(name): value for name, value in self.module_state().items() if not isinstance(value, Tensor)}
        extra = {key: value for of_rank in gather_from_all(own) for key, value in of_rank.items()}
        return {key: whole[name] for key, name in weights.names.items()} | extra if Group.world().rank == 0 else {}

    def gradients(self) -> "ShardedTensors":
        grads = (replace(each, tensor=each.tensor.grad) for each in self.parameters if each.tensor.grad is not None)
        return ShardedTensors(self.metadata, grads)


def _key(path: str) -> str:
    """The key in `state_dict()` of the entry at `path`."""
    return path.replace(f"{_compat.CHECKPOINTED_CHILD}.", "")


class ShardedTensors:
    """Tensors that are sharded over all ranks, which rank 0 can gather one at a time. Collective."""

    def __init__(self, metadata: StateMetadata, local_shards: Iterable[LocalShard]) -> None:
        self._world, self._device = Group.world(), _compat.object_collective_device()
        self._views: dict[str, list[tuple[Box, Tensor]]] = {}
        mine = []
        for local in local_shards:
            views = self._views[local.name] = list(local.owned(local.tensor))
            mine.append((local.name, local.shard.shape, local.tensor.dtype, [box for box, _ in views]))
        self.dtypes: dict[str, torch.dtype] = {}
        self._sources: dict[str, list[tuple[int, Box]]] = {}
        shapes = {}
        for rank, held in enumerate(self._world.all_gather_object(mine)):
            for name, shape, dtype, boxes in held:
                shapes[name], self.dtypes[name] = shape, dtype
                self._sources.setdefault(name, []).extend((rank, box) for box in boxes)
        self.shapes = {name: shapes[name] for name in metadata.shapes if name in shapes} | shapes
        self.names = {key: name for key, name in metadata.names.items() if name in shapes}
        """Each key of the model's `state_dict()`, and the name that it is stored under."""
        self.names |= {_key(name): name for name in shapes if name not in metadata.shapes}

    def gather(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Those whole tensors, on rank 0's CPU. Other ranks get an empty dict."""
        if self._world.rank == 0:
            return {name: self._receive(name) for name in names}
        for name in names:
            for _, view in self._views.get(name, []):
                sent = view.to(self._device).contiguous()
                self._world.wait(self._world.send(sent, 0))
        return {}

    def _receive(self, name: str) -> Tensor:
        whole = torch.zeros(self.shapes[name], dtype=self.dtypes[name])
        own = dict(self._views.get(name, []))
        for rank, box in self._sources[name]:
            target = whole[within(box, whole_box(whole.shape))]
            if rank == 0:
                target.copy_(own[box])
            else:
                received = torch.empty(extents(box), dtype=whole.dtype, device=self._device)
                self._world.wait(self._world.recv(received, rank))
                target.copy_(received)
        return whole
