"""Turns an optimizer built on a model's own parameters into one that updates this rank's slices, or refuses it."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, optim

from rankwise import _compat
from rankwise.distributed import rng
from rankwise.distributed.group import Group
from rankwise.errors import InputError, UnsupportedError
from rankwise.parallel.data.weights import ParamInfo
from rankwise.parallel.data.whole_matrix import CombinedOptimizer, Holder, OwnerExchange
from rankwise.shards import Shard

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.RMSprop)
_MATRIX_WISE = (optim.Muon, optim.Adafactor)
_PROBE_SHAPE = (136, 130)  # optimizers tend to factor or quantise only above 128 by 128


def is_stock_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def on_slices(
    built: Any, infos: Sequence[ParamInfo], zero: int, group: Group, shards: Mapping[str, Shard] | None
) -> optim.Optimizer:
    """Point the optimizers that a factory has `built` at this rank's slices, and return them as one.

    Those that need whole tensors get owners among `group`. Without `shards`, which say what part of each whole tensor
    a rank holds, all ranks hold the same, and at zero=0 each keeps its own whole optimizer. Collective.
    """
    optimizers = list(built) if isinstance(built, list | tuple) else [built]
    may_have_owners = group.size > 1 and bool(zero or shards is not None)
    whole = [each for each in optimizers if may_have_owners and not _is_elementwise(each)]
    exchange = None
    if may_have_owners and (whole or shards is not None):  # another pipeline stage may have some
        shards = shards or {info.slice.name: Shard.whole(info.shape) for info in infos}
        exchange = _plan_exchange(whole, infos, zero, group, shards)
    for optimizer in optimizers:
        _rebind(optimizer, infos, keeps_whole_state=exchange is not None and optimizer in whole)
    return CombinedOptimizer(optimizers, exchange) if exchange or len(optimizers) > 1 else optimizers[0]


def _plan_exchange(
    whole: Sequence[optim.Optimizer], infos: Sequence[ParamInfo], zero: int, group: Group, shards: Mapping[str, Shard]
) -> OwnerExchange | None:
    optimizer_of = {
        id(tensor): each for each in whole for tensor in _compat.parameters_of(each) if tensor.requires_grad
    }
    moved = [info for info in infos if id(info.parameter) in optimizer_of]
    local = {info.slice.name: (info.slice, shards[info.slice.name]) for info in moved}
    refusals = [
        f"{type(each).__name__} needs whole tensors and all of them together, but here no rank updates them all."
        for each in whole
        if not _updates_tensors_independently(each)
    ]
    is_split = bool(zero)
    for info in moved:
        optimizer, is_cut = optimizer_of[id(info.parameter)], shards[info.slice.name].shape != info.shape
        is_split |= is_cut
        for value in optimizer.state.get(info.parameter, {}).values():
            if isinstance(value, Tensor) and value.dim() and (is_cut or value.isnan().any()):
                refusals.append(
                    f"{type(optimizer).__name__} makes its state for {info.slice.name} when it is built, "
                    "where this rank sees only a part of that tensor."
                )
    own = {name: Holder.of(*each) for name, each in local.items()}
    holders, refusals_by_rank, splits = zip(*group.all_gather_object((own, refusals, is_split)), strict=True)
    for refusal in chain(*refusals_by_rank):
        if any(splits) or any(each.keys() != own.keys() for each in holders):
            raise UnsupportedError(f"{refusal} Use another optimizer, or data parallelism alone at zero=0.")
        return None
    if not any(holders):
        return None
    return OwnerExchange(group, holders, local)


def _is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether the update of an element is independent of the rest of its tensor, unlike Muon's and LAMB's."""
    if type(optimizer) in (*_ELEMENTWISE, *_MATRIX_WISE):
        return is_stock_elementwise(optimizer)
    values = _probe_values()
    return _same_apart(optimizer, [values], values.flatten(1).tensor_split([4096], dim=1))


def _updates_tensors_independently(optimizer: optim.Optimizer) -> bool:
    """False where a statistic is shared between tensors, as in Prodigy and L-BFGS."""
    matrices = _probe_values().chunk(2, dim=1)
    return type(optimizer) in _MATRIX_WISE or _same_apart(optimizer, matrices, matrices)


def _probe_values() -> Tensor:
    """Starting values, then three gradients. Rows differ in scale, so that any statistic differs between parts."""
    values = torch.randn(4, *_PROBE_SHAPE, generator=torch.Generator().manual_seed(0), device="cpu")
    return values * torch.linspace(0.1, 3, _PROBE_SHAPE[0], device="cpu")[:, None]


def _same_apart(optimizer: optim.Optimizer, together: Sequence[Tensor], apart: Sequence[Tensor]) -> bool:
    """Whether one optimizer on all of `together` makes the update that one on each of `apart` does, as on ranks."""

    def is_same(group: dict[str, Any]) -> bool:
        wanted = _trial_update(optimizer, group, together)
        got = torch.cat([_trial_update(optimizer, group, [stack]) for stack in apart])
        return bool((got - wanted).norm() < 1e-3 * wanted.norm())

    try:
        with rng.fork():
            return all(is_same(group) for group in optimizer.param_groups if group["params"])
    except Exception:  # whatever stops it from stepping such tensors
        return False


def _trial_update(optimizer: optim.Optimizer, group: dict[str, Any], stacks: Sequence[Tensor]) -> Tensor:
    """What a copy of the optimizer adds to some parameters. A stack holds one's values, then each step's gradient."""
    stacks = [stack.to(group["params"][0].device) for stack in stacks]
    parameters = [torch.nn.Parameter(stack[0].clone()) for stack in stacks]
    initial = optimizer.state.get(group["params"][0], {})
    marks = {key: value for key, value in initial.items() if isinstance(value, bool)}  # such as use_muon
    trial = object.__new__(type(optimizer))
    vars(trial).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    trial.state = defaultdict(dict, {parameter: dict(marks) for parameter in parameters})
    trial.param_groups = [{**group, "params": parameters}]
    _compat.drop_step_hooks(trial)
    if group.get("lr") is not None:
        trial.param_groups[0]["lr"] = 0.1  # large enough to show, also where a warm-up starts at zero
    for step in range(1, len(stacks[0])):
        for parameter, stack in zip(parameters, stacks, strict=True):
            parameter.grad = stack[step].clone()
        trial.step()
    return torch.cat([(each.detach() - stack[0]).flatten() for each, stack in zip(parameters, stacks, strict=True)])


def wrap_closure(
    args: tuple[Any, ...], kwargs: dict[str, Any], around: Callable[[Callable[[], Any]], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A step pre-hook's arguments with `around(closure)` to be called for the closure, or None if there is none."""
    if callable(closure := kwargs.get("closure")):
        return args, {**kwargs, "closure": partial(around, closure)}
    if len(args) > 1 and callable(args[1]):  # the optimizer itself comes first
        return (args[0], partial(around, args[1]), *args[2:]), kwargs
    return None


def require_known(built: object, parameters: Sequence[Tensor]) -> None:
    optimizers: Sequence[Any] = built if isinstance(built, list | tuple) and built else [built]
    for other in (each for each in optimizers if not isinstance(each, optim.Optimizer)):
        raise InputError(
            f"The optimizer factory returned {type(other).__name__}, not a torch.optim.Optimizer or a list of them."
        )
    updated = [{id(tensor) for tensor in _compat.parameters_of(each)} for each in optimizers]
    if sum(map(len, updated)) > len(set().union(*updated)):
        raise InputError("Two of the factory's optimizers have the same parameter. Give each parameter to one.")
    known = set(map(id, parameters))
    for optimizer in optimizers:
        for unknown in (tensor for tensor in _compat.parameters_of(optimizer) if id(tensor) not in known):
            raise UnsupportedError(
                f"The optimizer has a tensor of shape {list(unknown.shape)} that is not among this rank's parameters, "
                "so its gradient would not be shared. Choose groups inside the factory, from the parameters that it "
                "is given or from model.named_parameters(), and make every trained tensor part of the model."
            )


def _rebind(optimizer: optim.Optimizer, infos: Sequence[ParamInfo], keeps_whole_state: bool) -> None:
    """Swap each parameter for its slice, in the groups and in any state that the constructor made."""
    info_of = {id(info.parameter): info for info in infos}
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            info = info_of.get(id(parameter))
            if info is None or info.slice.tensor is parameter:
                continue
            group["params"][index] = info.slice.tensor
            if state := optimizer.state.pop(parameter, None):
                optimizer.state[info.slice.tensor] = {
                    key: value if keeps_whole_state else _sliced(key, value, info) for key, value in state.items()
                }


def _sliced(key: str, value: Any, info: ParamInfo) -> Any:
    if key == "step" or not isinstance(value, Tensor) or value.shape != info.shape:
        return value
    name, start, stop, tensor = info.slice
    if value.isnan().any():
        raise UnsupportedError(f"The optimizer copies {name} when it is built, which zero=3 forbids. Use zero=2.")
    return value.reshape(-1)[start:stop].to(tensor.dtype, copy=True).view(tensor.shape)


def tie_state_to_slices(optimizer: optim.Optimizer, infos: Sequence[ParamInfo]) -> None:
    """Make the optimizer's state dict carry the fp32 masters, and refuse one that was saved from other slices."""
    updated = set(map(id, _compat.parameters_of(optimizer)))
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
