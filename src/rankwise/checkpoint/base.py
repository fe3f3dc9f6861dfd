"""An adapter's frozen base model, which a save refers to by checksum instead of copying it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import torch.distributed as dist
import xxhash

from rankwise.checkpoint.sharded_state import LocalShard, ShardedState
from rankwise.checkpoint.tensor_files import Stored, TensorFiles
from rankwise.checkpoint.tensors import plain_name
from rankwise.distributed.agreement import on_all_ranks
from rankwise.errors import CheckpointError, InputError
from rankwise.ops.fingerprint import checksums

Reference = dict[str, Any]
"""The manifest's `base`: the model's `name`, and for each of its `tensors` a checksum."""


class FrozenBase:
    """`open_files` gives a base model's tensors under this model's names. `name` is "" if none is known."""

    def __init__(self, name: str, frozen: Collection[str], open_files: Callable[[str], TensorFiles]) -> None:
        self._name, self._frozen, self._open_files = name, frozen, cache(open_files)
        self._digests: dict[str, str] = {}
        self._compared: dict[str, tuple[int, bool]] = {}

    def reference(self, sharded_state: ShardedState) -> Reference | None:
        """Collective. Covers only the weights that equal those in the base's files, so that a save loses nothing."""

        def compare() -> dict[str, str]:
            try:
                files = self._open_files(self._name) if self._name else TensorFiles({})
                names = {name for name in self._frozen if name in files.tensors}
                held = (local for local in sharded_state.parameters if plain_name(local.name) in names)
                edited = {plain_name(local.name) for local in held if not self._is_stored(local, files)}
                for name in _own_share(self._frozen) & names - self._digests.keys():
                    self._digests[name] = _digest(files.tensors[name])
            except (InputError, OSError):
                return {}
            return {name: self._digests.get(name, "") for name in names - edited}

        found = on_all_ranks(compare)
        names = sorted(set(found[0]).intersection(*found))
        tensors = {name: max(digests[name] for digests in found) for name in names}
        return {"name": self._name, "tensors": tensors} if tensors else None

    def _is_stored(self, local: LocalShard, files: TensorFiles) -> bool:
        """The files are read again only if this rank's values have changed."""
        now = int(checksums([local.tensor])) if local.tensor.numel() else 0
        if local.name not in self._compared or self._compared[local.name][0] != now:
            self._compared[local.name] = (
                now,
                files.holds(plain_name(local.name), local.shard, local.tensor, local.start),
            )
        return self._compared[local.name][1]

    def verified_files(self, reference: Reference) -> TensorFiles:
        """Each rank checks its share of the tensors."""
        name = self._name or reference["name"]
        return verify_base(reference, name, self._open_files(name), _own_share(reference["tensors"]))


def verify_base(reference: Reference, name: str, files: TensorFiles, checked: Collection[str]) -> TensorFiles:
    """The tensors of `reference`, from the `files` of the model `name`. It reads those that are `checked`."""
    for key, digest in reference["tensors"].items():
        if key not in files.tensors or (key in checked and _digest(files.tensors[key]) != digest):
            raise CheckpointError(
                f"The checkpoint refers to the base model {reference['name']} as it was then, and {name} now has "
                f"{'another' if key in files.tensors else 'no'} {key}. Nothing was loaded. Use that base model."
            )
    return TensorFiles({key: files.tensors[key] for key in reference["tensors"]})


def base_files(base: FrozenBase | None, reference: Reference | None) -> TensorFiles:
    """The weights that a save left out."""
    if reference is None:
        return TensorFiles({})
    if base is None:
        raise CheckpointError(
            f"The checkpoint is of an adapter for {reference['name']}, and this model has none. Nothing was loaded."
        )
    return base.verified_files(reference)


def without_base(sharded_state: ShardedState, reference: Reference | None) -> ShardedState:
    """What a save with this reference holds itself."""
    left_out: Mapping[str, str] = reference["tensors"] if reference else {}
    shapes = {
        name: shape for name, shape in sharded_state.metadata.parameters.items() if plain_name(name) not in left_out
    }
    parameters = [local for local in sharded_state.parameters if local.name in shapes]
    return replace(sharded_state, metadata=replace(sharded_state.metadata, parameters=shapes), parameters=parameters)


def read_base(sharded_state: ShardedState, files: TensorFiles) -> None:
    for local in sharded_state.parameters:
        if plain_name(local.name) in files.tensors:
            files.read(plain_name(local.name), local.shard, local.tensor, local.start)


def _own_share(names: Collection[str]) -> set[str]:
    return set(sorted(names)[dist.get_rank() :: dist.get_world_size()])


def _digest(stored: Stored) -> str:
    digest = xxhash.xxh3_128()
    for part in stored.parts:
        digest.update(part.mapped().float().flatten().numpy().data)
    return digest.hexdigest()
