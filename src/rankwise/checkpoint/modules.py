"""Saves and restores the modules' buffers and extra state, which may appear, vanish or change shape in training."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.checkpoint.sharded_state import ShardedState
from rankwise.checkpoint.tensors import WRAPPED, SavedTensors, plain_name
from rankwise.checkpoint.values import decode, encode
from rankwise.errors import CheckpointError
from rankwise.module_names import join
from rankwise.module_state import read_extra_state, read_state, write_extra_state


def describe(sharded_state: ShardedState) -> dict[str, Any]:
    """This rank's share of the manifest's `module_state` and `resized`."""
    values = {}
    for name, value in sharded_state.module_state().items():
        if not isinstance(value, Tensor):
            try:
                values[name] = encode(value)
            except CheckpointError as error:
                raise CheckpointError(f"{name}: {error}") from None
    return {"module_state": values, "resized": sharded_state.resized()}


def merge(parts: list[dict[str, Any]]) -> dict[str, Any]:
    return {
        "module_state": {name: value for part in parts for name, value in part["module_state"].items()},
        "resized": sorted({name for part in parts for name in part["resized"]}),
    }


class SavedModules:
    def __init__(self, tensors: SavedTensors, manifest: Mapping[str, Any], sharded_state: ShardedState) -> None:
        self._tensors, self._sharded_state = tensors, sharded_state
        self._has_extra_state = "module_state" in manifest  # the first release saved none
        self._values = {plain_name(name): value for name, value in manifest.get("module_state", {}).items()}
        self._resized = set(map(plain_name, manifest.get("resized", ())))
        # For each module's path, the names of its entries in the checkpoint.
        self._names: dict[str, dict[str, str]] = {}
        parameters = set(map(plain_name, sharded_state.metadata.parameters))
        for name in (*tensors.names, *self._values):
            if name not in parameters:
                path, _, key = name.rpartition(".")
                self._names.setdefault(path, {})[key] = name

    def check_compatible(self) -> None:
        """As strict as `load_state_dict`, but for entries that either model has resized, or has not yet filled."""
        known = set(map(plain_name, self._sharded_state.metadata.modules))
        for path, names in self._names.items():
            for name in names.values() if path not in known else ():
                raise self._tensors.mismatch(name, "absent")
        resized = self._resized | set(map(plain_name, self._sharded_state.resized()))
        for module, key, name in self._entries():
            is_saved = name in self._tensors.shapes or name in self._values
            if (buffer := _compat.own_buffers(module).get(key)) is not None:
                here: Any = list(buffer.shape)
                fits = self._tensors.shapes.get(name) == buffer.shape or (is_saved and not buffer.numel())
            elif key in read_extra_state(module):
                here, fits = "present", is_saved or not self._has_extra_state
            else:
                here, fits = "absent", key in _compat.own_buffers(module)
            if not fits and name not in resized:
                raise self._tensors.mismatch(name, here)

    def restore(self) -> None:
        written: set[Tensor] = set()
        extras: dict[nn.Module, dict[str, Any]] = {}
        for module, key, name in list(self._entries()):
            value = self._tensors.whole(name) if name in self._tensors.shapes else None
            if name in self._values:
                extras.setdefault(module, {})[key] = decode(self._values[name])
            elif key in _compat.own_buffers(module) or (value is not None and _is_unregistered(module, key)):
                _write_buffer(module, key, None if value is None else value.to(self._sharded_state.device), written)
            elif value is not None:
                extras.setdefault(module, {})[key] = value
        for module, extra in extras.items():
            write_extra_state(module, extra)

    def _entries(self) -> Iterator[tuple[nn.Module, str, str]]:
        """Each entry that a module on this rank has, here or in the checkpoint: its module, key and whole name."""
        for path, module in self._sharded_state.modules():
            if not _compat.own_modules(module).keys() & WRAPPED:
                plain = plain_name(path)
                keys = read_state(module).keys() | self._names.get(plain, {}).keys()
                yield from ((module, key, join(plain, key)) for key in sorted(keys))


def _is_unregistered(module: nn.Module, key: str) -> bool:
    """Whether `key` is a buffer that the module's forward has yet to register."""
    return not hasattr(module, key) and key != _compat.EXTRA_STATE and key not in read_extra_state(module)


def _write_buffer(module: nn.Module, key: str, value: Tensor | None, written: set[Tensor]) -> None:
    """In place where that is possible, so that modules which share a buffer go on sharing it."""
    held = _compat.own_buffers(module).get(key)
    if held is not None and value is not None:
        if held.is_floating_point() and value.is_floating_point() and held.shape == value.shape:
            value = value.to(held.dtype)
        if held.layout != torch.strided:
            value = value.to_sparse(layout=held.layout)
        elif (held.shape, held.dtype) == (value.shape, value.dtype) and held.is_contiguous():
            if held not in written:
                held.detach().copy_(value)
                written.add(held)
                return
            if torch.equal(held, value):
                return
    module.register_buffer(key, value)
