"""The user's model as it would be without `parallelize`.

Its own modules are given back their earlier attributes for a while. A copy would not do: a replaced forward, a hook or
a loss is often a closure over the original modules.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rankwise import _compat
from rankwise._compat import tree_map_only
from rankwise.errors import InputError
from rankwise.hf.dtypes import widened
from rankwise.module_names import join
from rankwise.ops import patch
from rankwise.ops.patch import Level

_ABSENT = object()
_TABLES = (_compat.PARAMETERS, _compat.BUFFERS)
_HOOKS = tuple(key for key, value in vars(nn.Module()).items() if "hooks" in key and isinstance(value, dict))


class PlainModel:
    """Build this before the model is split, and call `note_changes` once it has been. It keeps no weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        names = {tensor: name for name, tensor in (*model.named_buffers(), *model.named_parameters())}
        self._modules = {module: _ModuleChanges(path, module, names) for path, module in model.named_modules()}

    def note_changes(self) -> None:
        """Later changes are the user's, and are kept."""
        for module, record in self._modules.items():
            record.note_changes(module)

    @contextmanager
    def unsharded(self, tensors: Mapping[str, Tensor], device: torch.device) -> Iterator[nn.Module]:
        """The plain model, with these whole parameters and buffers. Nothing that it does to itself is kept."""
        whole: dict[int, Tensor] = {}
        with ExitStack() as stack:
            for module, record in self._modules.items():
                if isinstance(module, torch.jit.ScriptModule):
                    raise _refusal(record.path, "it is TorchScript")
                attributes = record.attributes(module) | record.tables(module, tensors, device)
                whole |= {
                    id(held): attributes[_compat.PARAMETERS].get(key)
                    for key, held in dict.items(_compat.own_parameters(module))
                }
                stack.callback(object.__setattr__, module, "__dict__", vars(module))
                object.__setattr__(module, "__dict__", attributes)
            stack.enter_context(_Substitution(whole))
            yield self._model


class _ModuleChanges:
    """What `parallelize` did to one module."""

    def __init__(self, path: str, module: nn.Module, names: Mapping[Tensor, str]) -> None:
        self.path = path
        self._names = {table: {key: names.get(held) for key, held in vars(module)[table].items()} for table in _TABLES}
        # No state dict has these, and a pipeline drops those of other stages.
        self._unsaved = {key: _compat.own_buffers(module).get(key) for key in _compat.non_persistent_buffers(module)}
        self._before = {key: value for key, value in patch.unpatched_attributes(module).items() if key not in _TABLES}
        self._after: dict[str, Any] = {}
        self._hooks = _hook_ids(module)

    def note_changes(self, module: nn.Module) -> None:
        self._after = {
            key: value
            for key, value in patch.unpatched_attributes(module).items()
            if key not in (*_TABLES, "training") and value is not self._before.get(key, _ABSENT)
        }
        self._before = {key: self._before[key] for key in self._after if key in self._before}
        self._hooks = _hook_ids(module) - self._hooks

    def attributes(self, module: nn.Module) -> dict[str, Any]:
        # Our patches beneath the user's forward cannot be removed, and only these run without other ranks.
        if patch.is_overridden(module) and patch.levels(module) - {Level.KERNEL, Level.ATTENTION, Level.RECOMPUTE}:
            raise _refusal(self.path, "its forward was replaced after parallelize, and not before")
        attributes = patch.unpatched_attributes(module)
        for key, ours in self._after.items():
            if attributes.get(key) is ours:
                del attributes[key]
                attributes |= {key: self._before[key]} if key in self._before else {}
        for table in _HOOKS:
            hooks = attributes[table]
            attributes[table] = type(hooks)((key, hook) for key, hook in hooks.items() if key not in self._hooks)
        return attributes

    def tables(self, module: nn.Module, tensors: Mapping[str, Tensor], device: torch.device) -> dict[str, Any]:
        parameters = {key: name and tensors[name] for key, name in self._names[_compat.PARAMETERS].items()}
        buffers = self._unsaved | dict(_compat.own_buffers(module).items())
        for key in self._names[_compat.BUFFERS].keys() | buffers.keys():
            name = self._names[_compat.BUFFERS].get(key) or join(self.path, key)
            held = tensors.get(name, buffers.get(key))
            buffers[key] = None if held is None else widened(held.detach()).to(device, copy=True)
        return {_compat.PARAMETERS: parameters, _compat.BUFFERS: buffers}


class _Substitution(TorchFunctionMode):
    """Gives the whole parameter to code that kept a reference to the sharded one, as a weight penalty may."""

    def __init__(self, whole: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._whole = whole

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(nn.Parameter, lambda held: self._whole.get(id(held), held), (args, kwargs or {}))
        return func(*args, **kwargs)


def _hook_ids(module: nn.Module) -> set[int]:
    return {key for table in _HOOKS for key in vars(module)[table]}


def _refusal(path: str, reason: str) -> InputError:
    return InputError(
        f"verify cannot run {path or 'the model'} unsplit: {reason}. Pass reference=, a function that builds the model."
    )
