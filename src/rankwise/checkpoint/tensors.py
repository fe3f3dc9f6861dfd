"""Saves each rank's boxes of the weights and of the optimizer's state, and reads them back into any layout."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _compat
from rankwise.checkpoint import folder
from rankwise.checkpoint.sharded_state import LocalShard, ShardedState
from rankwise.checkpoint.tensor_files import Part, Stored, TensorFiles
from rankwise.checkpoint.values import decode, encode
from rankwise.errors import CheckpointError
from rankwise.parallel.data.whole_matrix import CombinedOptimizer
from rankwise.shards import Box, Shard, volume, whole_box
from rankwise.tables import dtype_name

Index = dict[str, dict[str, Any]]

# The children of checkpoint_wrapper and torch.compile. A checkpoint opens with or without those wrappers.
WRAPPED = set(_compat.WRAPPED_CHILDREN)


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPED)


def state_shards(optimizer: torch.optim.Optimizer, sharded_state: ShardedState) -> dict[Tensor, LocalShard]:
    """For each key of `optimizer.state`, the part of the parameter that the state is of: all of it, on an owner."""
    shards = {local.tensor: local for local in sharded_state.parameters}
    if isinstance(optimizer, CombinedOptimizer) and (exchange := optimizer.exchange):
        for tensor, name in exchange.names.items():
            shape = shards.pop(tensor).shard.shape
            if name in exchange.owned:
                shards[tensor] = LocalShard(name, Shard.whole(shape), 0, tensor.new_empty(()).expand(shape))
    return shards


def own_part(
    sharded_state: ShardedState, optimizer: torch.optim.Optimizer, random: dict[str, Tensor]
) -> tuple[dict[str, Tensor], Index]:
    """Views of what this rank's file holds, and its share of the manifest's `tensors` and `optimizer_state`."""
    file = file_name(dist.get_rank())
    contents: dict[str, Tensor] = {}
    tensors: dict[str, Any] = {}
    states: dict[str, Any] = {}

    def add(name: str, shape: tuple[int, ...], dtype: torch.dtype, boxes: Iterator[tuple[Box, Tensor]]) -> None:
        tensors[name] = {"shape": list(shape), "dtype": dtype_name(dtype), "parts": []}
        for number, (box, view) in enumerate(boxes):
            contents[f"{name}#{number}"] = view
            tensors[name]["parts"].append({"file": file, "key": f"{name}#{number}", "box": list(map(list, box))})

    def add_whole(name: str, tensor: Tensor) -> None:
        add(name, tuple(tensor.shape), tensor.dtype, iter([(whole_box(tensor.shape), tensor)]))

    for local in sharded_state.buffers():  # copied, since safetensors refuses tensors that overlap
        add_whole(f"model/{local.name}", local.tensor.detach().clone())
    for local in sharded_state.parameters:
        add(f"model/{local.name}", local.shard.shape, local.tensor.dtype, local.owned(local.tensor))
    for tensor, local in state_shards(optimizer, sharded_state).items():
        for key, value in optimizer.state.get(tensor, {}).items() if local.tensor.numel() else ():
            name, state = f"optimizer/{local.name}/{key}", states.setdefault(local.name, {})
            if not isinstance(value, Tensor) or key == "step" or value.dim() == 0 < local.tensor.dim():
                state[key] = {"value": encode(value)}
            elif value.shape == local.tensor.shape:
                state[key] = {"elementwise": name}
                add(name, local.shard.shape, value.dtype, local.owned(value))
            elif local.replica_rank == 0 and local.shard.owned:
                state[key] = {"whole": name}
                add_whole(name, value)
    for kind, generator_state in random.items():
        add_whole(f"random/{dist.get_rank()}/{kind}", generator_state)
    return contents, {"tensors": tensors, "optimizer_state": states}


def write_part(draft: Path, contents: dict[str, Tensor] | memoryview, index: Index) -> Index:
    """Write this rank's file, from its tensors or from its staged bytes. Returns `index` with its `files`."""
    file = draft / file_name(dist.get_rank())
    if isinstance(contents, memoryview):
        return index | {"files": {file.name: folder.write_staged(file, contents)}}
    folder.write_tensors(file, contents)
    return index | {"files": {file.name: folder.describe(file)}}


def file_name(rank: int) -> str:
    return f"rank-{rank:05}.safetensors"


def merge(parts: list[Index]) -> Index:
    """All ranks' shares as one, once it is sure that they cover every tensor."""
    merged: Index = {"files": {}, "tensors": {}, "optimizer_state": {}}
    for part in parts:
        merged["files"] |= part["files"]
        for name, entry in part["tensors"].items():
            earlier = merged["tensors"].get(name, {"parts": []})
            merged["tensors"][name] = entry | {"parts": earlier["parts"] + entry["parts"]}
        for name, state in part["optimizer_state"].items():
            merged["optimizer_state"].setdefault(name, {}).update(state)
    for name, entry in merged["tensors"].items():
        held, size = sum(volume(part["box"]) for part in entry["parts"]), volume(whole_box(entry["shape"]))
        if held != size:
            raise CheckpointError(f"The ranks hold {held} of the {size} elements of {name}, so it cannot be saved.")
    return merged


class SavedTensors:
    def __init__(self, save: Path, manifest: dict[str, Any]) -> None:
        self._save, self._entries = save, manifest["tensors"]
        self._files = TensorFiles({name: self._stored(entry) for name, entry in self._entries.items()})
        stored = {plain_name(name[len("model/") :]): name for name in self._entries if name.startswith("model/")}
        ties = {plain_name(key): stored.get(plain_name(name)) for key, name in manifest["ties"].items()}
        self._stored_names = {key: name for key, name in ties.items() if name} | stored
        self.names = stored.keys()
        """The model's tensors in the checkpoint. `shapes` also has the further names of ties."""
        self._states = {plain_name(name): state for name, state in manifest["optimizer_state"].items()}
        self.shapes = {key: self._files.tensors[name].shape for key, name in self._stored_names.items()}

    def _stored(self, entry: dict[str, Any]) -> Stored:
        parts = (
            Part(tuple(map(tuple, part["box"])), self._save / part["file"], part["key"]) for part in entry["parts"]
        )
        return Stored(tuple(entry["shape"]), tuple(parts))

    def check_compatible(self, sharded_state: ShardedState) -> None:
        for name, shape in sharded_state.metadata.parameters.items():
            if plain_name(name) not in self.names or self.shapes[plain_name(name)] != shape:
                raise self.mismatch(plain_name(name), list(shape))

    def mismatch(self, name: str, here: Any) -> CheckpointError:
        there = list(self.shapes[name]) if name in self.names else "present" if here == "absent" else "absent"
        return CheckpointError(
            f"{self._save} is of another model: {name} is {there} there and {here} here. Nothing was loaded."
        )

    def read_weights(self, local: LocalShard) -> None:
        self._files.read(self._stored_names[plain_name(local.name)], local.shard, local.tensor, local.start)

    def first_name(self, name: str) -> str:
        """Under which a tied tensor is stored."""
        return plain_name(self._stored_names[name].removeprefix("model/"))

    def dtype(self, name: str) -> torch.dtype:
        return self._dtype(self._stored_names[name])

    def whole(self, name: str) -> Tensor:
        return self._whole(self._stored_names[name])

    def optimizer_state(self, local: LocalShard) -> dict[str, Any]:
        return {key: self._state(local, place) for key, place in self._states.get(plain_name(local.name), {}).items()}

    def random_state(self) -> dict[str, Tensor]:
        prefix = f"random/{dist.get_rank()}/"
        return {name.removeprefix(prefix): self._whole(name) for name in self._entries if name.startswith(prefix)}

    def _state(self, local: LocalShard, place: dict[str, Any]) -> Any:
        if "value" in place:
            return decode(place["value"])
        if "whole" in place:
            return self._whole(place["whole"])
        values = torch.empty_like(local.tensor, dtype=self._dtype(place["elementwise"]))
        self._files.read(place["elementwise"], local.shard, values, local.start)
        return values

    def _whole(self, name: str) -> Tensor:
        return self._files.whole(name, self._dtype(name))

    def _dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self._entries[name]["dtype"])
