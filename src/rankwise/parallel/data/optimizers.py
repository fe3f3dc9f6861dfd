"""Turns an optimizer built on a model's own parameters into one that updates this rank's slices, or refuses it."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor, optim

from rankwise._compat import parameters_of
from rankwise.distributed.group import Group
from rankwise.errors import InputError, UnsupportedError
from rankwise.parallel.data.optimizer_probe import is_elementwise, why_not_rebindable, why_not_separable
from rankwise.parallel.data.weights import ParamInfo
from rankwise.parallel.data.whole_matrix import CombinedOptimizer, Holder, OwnerExchange, user_attributes
from rankwise.shards import Shard


def on_slices(
    built: Any, infos: Sequence[ParamInfo], zero: int, group: Group, shards: Mapping[str, Shard] | None
) -> optim.Optimizer:
    """Point the optimizers that a factory has `built` at this rank's slices, and return them as one.

    Those that need whole tensors get owners among `group`. Without `shards`, which say what part of each whole tensor
    a rank holds, all ranks hold the same, and at zero=0 each keeps its own whole optimizer. Collective.
    """
    optimizers = list(built) if isinstance(built, list | tuple) else [built]
    may_have_owners = group.size > 1 and bool(zero or shards is not None)
    whole = [each for each in optimizers if may_have_owners and not is_elementwise(each)]
    may_have_owners &= bool(whole) or shards is not None  # another pipeline stage may have some
    shards = shards or {info.slice.name: Shard.whole(info.shape) for info in infos}
    exchange = _plan_exchange(whole, infos, zero, group, shards) if may_have_owners else None
    for optimizer in optimizers:
        _rebind(optimizer, infos, shards, keeps_whole_state=exchange is not None and optimizer in whole)
    return CombinedOptimizer(optimizers, exchange) if exchange or len(optimizers) > 1 else optimizers[0]


def _plan_exchange(
    whole: Sequence[optim.Optimizer], infos: Sequence[ParamInfo], zero: int, group: Group, shards: Mapping[str, Shard]
) -> OwnerExchange | None:
    optimizer_of = {id(tensor): each for each in whole for tensor in parameters_of(each) if tensor.requires_grad}
    moved = [info for info in infos if id(info.parameter) in optimizer_of]
    local = {info.slice.name: (info.slice, shards[info.slice.name]) for info in moved}
    refusals = [f"{type(each).__name__} {reason}." for each in whole if (reason := why_not_separable(each))]
    is_split = bool(zero) or any(shards[info.slice.name].shape != info.shape for info in moved)
    for info in moved:
        optimizer = optimizer_of[id(info.parameter)]
        if any(map(_is_copy_of_weights, optimizer.state.get(info.parameter, {}).values())):
            refusals.append(
                f"{type(optimizer).__name__} copies {info.slice.name} when it is built, "
                "where this rank holds only a part of that tensor."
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


def _is_copy_of_weights(value: Any) -> bool:
    """A factory sees NaN in place of weights that this rank does not hold whole."""
    return isinstance(value, Tensor) and bool(value.isnan().any())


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
    updated = [{id(tensor) for tensor in parameters_of(each)} for each in optimizers]
    if sum(map(len, updated)) > len(set().union(*updated)):
        raise InputError("Two of the factory's optimizers have the same parameter. Give each parameter to one.")
    known = set(map(id, parameters))
    for optimizer in optimizers:
        for unknown in (tensor for tensor in parameters_of(optimizer) if id(tensor) not in known):
            raise UnsupportedError(
                f"The optimizer has a tensor of shape {list(unknown.shape)} that is not among this rank's parameters, "
                "so its gradient would not be shared. Choose groups inside the factory, from the parameters that it "
                "is given or from model.named_parameters(), and make every trained tensor part of the model."
            )


def _rebind(
    optimizer: optim.Optimizer, infos: Sequence[ParamInfo], shards: Mapping[str, Shard], keeps_whole_state: bool
) -> None:
    """Swap each parameter for its slice, in the groups and in any state that the constructor made."""
    info_of = {id(info.parameter): info for info in infos}
    if any(info.slice.tensor is not info.parameter for info in infos) and (reason := why_not_rebindable(optimizer)):
        raise UnsupportedError(f"{type(optimizer).__name__} {reason}. Use another optimizer, or fp32 at zero=0.")
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if (info := info_of.get(id(parameter))) is None:
                continue
            tensor = group["params"][index] = info.slice.tensor
            vars(tensor).update(user_attributes(parameter))
            shard = shards[info.slice.name]
            if (tensor is not parameter or shard.shape != info.shape) and parameter in optimizer.state:
                optimizer.state[tensor] = {
                    key: value if keeps_whole_state else _sliced(key, value, info, shard)
                    for key, value in optimizer.state.pop(parameter).items()
                }


def _sliced(key: str, value: Any, info: ParamInfo, shard: Shard) -> Any:
    if key == "step" or not isinstance(value, Tensor) or value.shape != shard.shape:
        return value
    name, start, stop, tensor = info.slice
    if _is_copy_of_weights(value):
        raise UnsupportedError(
            f"The optimizer copies {name} when it is built, where this rank holds only a part of that tensor. "
            "Use data parallelism at zero=2 or less."
        )
    return shard.take(value).reshape(-1)[start:stop].to(tensor.dtype, copy=True).view(tensor.shape)


def tie_state_to_slices(optimizer: optim.Optimizer, infos: Sequence[ParamInfo]) -> None:
    """Make the optimizer's state dict carry the fp32 masters, and refuse one that was saved from other slices."""
    updated = set(map(id, parameters_of(optimizer)))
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
