"""Turns an optimizer built on a model's own parameters into one that updates this rank's slices, or refuses it."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from rankwise.distributed import rng
from rankwise.errors import InputError, UnsupportedError
from rankwise.parallel.data.weights import ParamInfo

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.RMSprop)
_PROBE_SHAPE = (136, 130)  # optimizers tend to factor or quantise only above 128 by 128


def is_stock_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def require_elementwise(optimizer: optim.Optimizer, remedy: str) -> None:
    """Refuse an optimizer whose update of an element depends on the rest of its tensor, as Muon's and LAMB's do."""
    if is_stock_elementwise(optimizer):
        return
    groups = [group for group in optimizer.param_groups if group["params"]]
    try:
        with rng.fork():
            same = all(_updates_parts_like_the_whole(optimizer, group) for group in groups)
    except Exception:  # whatever stops it from stepping a flat slice
        same = False
    if not same:
        raise UnsupportedError(
            f"{type(optimizer).__name__} needs whole tensors, but here each rank updates only a part of each. "
            f"Use an elementwise optimizer such as AdamW, or {remedy}."
        )


def _updates_parts_like_the_whole(optimizer: optim.Optimizer, group: dict[str, Any]) -> bool:
    generator = torch.Generator().manual_seed(0)
    # Rows differ in scale, so that any statistic of a whole tensor differs between its parts.
    values = torch.randn(4, *_PROBE_SHAPE, generator=generator) * torch.linspace(0.1, 3, _PROBE_SHAPE[0])[:, None]
    values = values.to(group["params"][0].device)
    whole = _trained(optimizer, group, values) - values[0].view(-1)
    # Each part has an optimizer of its own, as on ranks, which shows a statistic that is shared between tensors.
    stacks = values.flatten(1).tensor_split([4096], dim=1)
    parts = torch.cat([_trained(optimizer, group, stack) for stack in stacks]) - values[0].view(-1)
    return bool((whole - parts).norm() < 1e-3 * whole.norm())


def _trained(optimizer: optim.Optimizer, group: dict[str, Any], stack: Tensor) -> Tensor:
    """Step a copy of the optimizer. `stack` holds the starting values, then each step's gradient."""
    parameter = torch.nn.Parameter(stack[0].clone())
    trial = object.__new__(type(optimizer))
    vars(trial).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    trial.state, trial.param_groups = defaultdict(dict), [{**group, "params": [parameter]}]
    trial._optimizer_step_pre_hooks, trial._optimizer_step_post_hooks = OrderedDict(), OrderedDict()
    if group.get("lr") is not None:
        trial.param_groups[0]["lr"] = 0.1  # large enough to show, also where a warm-up starts at zero
    for gradient in stack[1:]:
        parameter.grad = gradient.clone()
        trial.step()
    return parameter.detach().view(-1)


def wrap_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[[Callable[[], Any]], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A step pre-hook's arguments with `around(closure)` to be called for the closure, or None if there is none."""
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": partial(around, closure)}
    if len(args) > 1 and callable(args[1]):  # the optimizer itself comes first
        return (args[0], partial(around, args[1]), *args[2:]), kwargs
    return None


def require_known(optimizer: object, parameters: Sequence[Tensor]) -> None:
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"The optimizer factory returned {type(optimizer).__name__}, not a torch.optim.Optimizer.")
    known = set(map(id, parameters))
    for group in optimizer.param_groups:
        for unknown in (tensor for tensor in group["params"] if id(tensor) not in known):
            raise UnsupportedError(
                f"The optimizer has a tensor of shape {list(unknown.shape)} that is not among this rank's parameters, "
                "so its gradient would not be shared. Choose groups inside the factory, from the parameters that it "
                "is given or from model.named_parameters(), and make every trained tensor part of the model."
            )


def rebind(optimizer: optim.Optimizer, infos: Sequence[ParamInfo]) -> None:
    """Swap each parameter for its slice, in the groups and in any state that the constructor made."""
    info_of = {id(info.parameter): info for info in infos}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            info = info_of.get(id(parameter))
            if info is None or info.slice.tensor is parameter:
                continue
            group["params"][index] = info.slice.tensor
            if state := optimizer.state.pop(parameter, None):
                optimizer.state[info.slice.tensor] = {key: _sliced(key, value, info) for key, value in state.items()}


def _sliced(key: str, value: Any, info: ParamInfo) -> Any:
    if key == "step" or not isinstance(value, Tensor) or value.shape != info.shape:
        return value
    name, start, stop, tensor = info.slice
    if value.isnan().any():
        raise UnsupportedError(f"The optimizer copies {name} when it is built, which zero=3 forbids. Use zero=2.")
    return value.reshape(-1)[start:stop].to(tensor.dtype, copy=True).view(tensor.shape)


def tie_state_to_slices(optimizer: optim.Optimizer, infos: Sequence[ParamInfo]) -> None:
    """Make the optimizer's state dict carry the fp32 masters, and refuse one that was saved from other slices."""
    updated = {id(tensor) for group in optimizer.param_groups for tensor in group["params"]}
    infos = [info for info in infos if id(info.slice.tensor) in updated]
    ranges = {
        info.slice.name: [info.slice.start, info.slice.stop] for info in infos if info.slice.tensor.shape != info.shape
    }
    masters = {
        info.slice.name: info.slice.tensor.data for info in infos if info.slice.tensor.dtype != info.parameter.dtype
    }
    if ranges or masters:
        optimizer.register_state_dict_post_hook(lambda _, state: {**state, "slices": ranges, "masters": masters})
    optimizer.register_load_state_dict_pre_hook(partial(_load, ranges, masters))


def _load(ranges: dict[str, list[int]], masters: dict[str, Tensor], _: optim.Optimizer, state: dict[str, Any]) -> None:
    if state.get("slices", {}) != ranges:
        raise InputError(
            "This optimizer state was saved by another rank, or at another world size, stage or bucket_mb. Each rank "
            "must save and load its own; rankwise.parallelize has checkpoints that load at any layout."
        )
    for name in masters.keys() & state.get("masters", {}).keys():
        masters[name].copy_(state["masters"][name])
