"""What one module adds to `state_dict()` beside its parameters: persistent buffers and extra state.

These functions visit no child and no parameter, so they need no communication when the model is sharded.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only


def read_state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", keep_vars=True)
    for hook in module._state_dict_hooks.values():
        added: dict[str, Any] = {}
        with suppress(KeyError):  # from a hook that rewrites other entries, which adds no state
            state |= hook(module, added, "", {}) or added
    return {key: value for key, value in state.items() if key not in module._parameters}


def read_extra_state(module: nn.Module) -> dict[str, Any]:
    """The entries that are not buffers: from `get_extra_state`, a hook or an overridden `_save_to_state_dict`."""
    return {key: value for key, value in read_state(module).items() if key not in module._buffers}


def write_extra_state(module: nn.Module, extra: Mapping[str, Any]) -> None:
    if extra:
        module._load_from_state_dict(
            read_state(module) | dict(extra), "", {"version": module._version}, False, [], [], []
        )


def snapshot(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """A function that puts these modules' buffers and extra state back as they are now."""
    saved = []
    for module in modules:
        extra = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), read_extra_state(module))
        values = {name: held.detach().clone() for name, held in module._buffers.items() if held is not None}
        saved.append((module, extra, (dict(vars(module)), dict(module._buffers), values)))

    def restore() -> None:
        for module, extra, buffers in reversed(saved):
            _restore_buffers(module, *buffers)
            write_extra_state(module, extra)

    return restore


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Undo what a trial pass does to the model's buffers and extra state."""
    restore = snapshot(model.modules())
    try:
        yield
    finally:
        restore()


def _restore_buffers(
    module: nn.Module, attributes: dict[str, Any], buffers: dict[str, Any], values: dict[str, Tensor]
) -> None:
    """If a buffer changed, the module's attributes go back with it: one may describe it, as a table's length does."""
    edited = [name for name in values if not torch.equal(buffers[name].to_dense(), values[name].to_dense())]
    for name in edited:
        if buffers[name].shape == values[name].shape:
            buffers[name].detach().copy_(values[name])
        else:
            buffers[name].data = values[name]
    if edited or any(module._buffers.get(name) is not buffers.get(name) for name in buffers | module._buffers):
        for table, earlier in ((vars(module), attributes), (module._buffers, buffers)):
            table.clear()
            table.update(earlier)
