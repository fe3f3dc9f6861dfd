"""The state of modules beside their parameters: buffers, extra state and training mode.

These functions read no parameter, so they need no communication when the model is sharded.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise._compat import tree_map_only


def read_state(module: nn.Module) -> dict[str, Any]:
    state: dict[str, Any] = {}
    _compat.save_own_state(module, state)
    for hook in _compat.state_dict_hooks(module).values():
        added: dict[str, Any] = {}
        with suppress(KeyError):  # from a hook that rewrites other entries, which adds no state
            state |= hook(module, added, "", {}) or added
    return {key: value for key, value in state.items() if key not in _compat.own_parameters(module)}


def read_extra_state(module: nn.Module) -> dict[str, Any]:
    """The entries that are not buffers: from `get_extra_state`, a hook or an overridden `_save_to_state_dict`."""
    return {key: value for key, value in read_state(module).items() if key not in _compat.own_buffers(module)}


def write_extra_state(module: nn.Module, extra: Mapping[str, Any]) -> None:
    if extra:
        _compat.load_own_state(module, read_state(module) | dict(extra))


def snapshot(modules: Iterable[nn.Module]) -> Callable[[], None]:
    """A function that puts these modules' buffers and extra state back as they are now."""
    saved = []
    for module in modules:
        extra = tree_map_only(Tensor, lambda tensor: tensor.detach().clone(), read_extra_state(module))
        values = {name: held.detach().clone() for name, held in _compat.own_buffers(module).items() if held is not None}
        saved.append((module, extra, (dict(vars(module)), dict(_compat.own_buffers(module)), values)))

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
    if edited or any(
        _compat.own_buffers(module).get(name) is not buffers.get(name) for name in buffers | _compat.own_buffers(module)
    ):
        for table, earlier in ((vars(module), attributes), (_compat.own_buffers(module), buffers)):
            table.clear()
            table.update(earlier)


@contextmanager
def evaluating(model: nn.Module, paths: Collection[str] | None = None) -> Iterator[None]:
    """Evaluation mode for the whole model; or for the modules at `paths`, but not their children."""
    modes = {module: module.training for path, module in model.named_modules() if paths is None or path in paths}
    try:
        if paths is None:
            model.eval()  # a model may override it
        else:
            for module in modes:
                module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
