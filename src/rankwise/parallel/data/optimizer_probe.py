"""Finds what an unknown optimizer's update of an element depends on, by stepping a copy of it on small tensors."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn, optim
from torch.overrides import TorchFunctionMode

from rankwise._compat import drop_step_hooks, parameters_of, tree_leaves, tree_map_only
from rankwise.distributed import rng
from rankwise.parallel.data.whole_matrix import shared_state, user_attributes

_ELEMENTWISE = (optim.SGD, optim.Adam, optim.AdamW, optim.Adagrad, optim.Adadelta, optim.Adamax, optim.RMSprop)
_MATRIX_WISE = (optim.Muon, optim.Adafactor)
_ROWS, _COLUMNS = 136, 130  # optimizers tend to factor or quantise only above 128 by 128
_TOLERANCE = 2e-5
_OWN_TABLES = ("state", "param_groups")


def is_stock_elementwise(optimizer: optim.Optimizer) -> bool:
    return type(optimizer) in _ELEMENTWISE


def is_elementwise(optimizer: optim.Optimizer) -> bool:
    """Whether the update of an element is independent of the rest of its tensor, unlike Muon's and LAMB's."""
    if type(optimizer) in (*_ELEMENTWISE, *_MATRIX_WISE):
        return is_stock_elementwise(optimizer)
    if any("param_names" in group for group in optimizer.param_groups):  # any one name may get its own rule
        return False
    return not _difference(optimizer, lambda values: ([values], [values.flatten(1)[:, :_COLUMNS]]))


def why_not_separable(optimizer: optim.Optimizer) -> str | None:
    """None if each tensor can be updated on another rank, which it cannot with Prodigy or L-BFGS."""
    if type(optimizer) in _MATRIX_WISE:
        return None
    return _difference(optimizer, lambda values: (values.tensor_split([48], dim=-1),) * 2)


def why_not_rebindable(optimizer: optim.Optimizer) -> str | None:
    """None if it finds its parameters only through its groups and state, where we can replace them."""
    ids = set(map(id, parameters_of(optimizer)))

    def refers(value: Any) -> bool:
        if isinstance(value, dict | list | tuple | set | frozenset):
            return any(map(refers, value.items() if isinstance(value, dict) else value))
        return id(value) in ids or (type(value) is int and value in ids)

    for name, value in vars(optimizer).items():
        if name not in _OWN_TABLES and (isinstance(value, optim.Optimizer) or refers(value)):
            return f"keeps its parameters in `{name}`, where they cannot be replaced by shards or master weights"
    return None


def _difference(
    optimizer: optim.Optimizer, cut: Callable[[Tensor], tuple[Sequence[Tensor], Sequence[Tensor]]]
) -> str | None:
    """`cut` gives tensors for one copy to step together, and the same first elements for other copies to step alone."""
    if reason := why_not_rebindable(optimizer):
        return reason
    try:
        with rng.fork(), _WithoutCollectives():
            for group, index in _kinds(optimizer):
                together, apart = cut(_values(group["params"][index].ndim))
                wanted = _trial(optimizer, group, index, together)
                got = [_trial(optimizer, group, index, [stack]) for stack in apart]
                if not _agree(wanted, got):
                    return "needs whole tensors and all of them together, but here no rank updates them all"
    except _CollectiveError:
        return "makes collectives of its own, so it needs every whole tensor on every rank"
    except Exception as error:  # the optimizer's own code
        return f"fails on the small tensors that show what it needs ({type(error).__name__}: {error})"
    return None


def _kinds(optimizer: optim.Optimizer) -> Iterator[tuple[dict[str, Any], int]]:
    """One parameter of each kind that may have its own rule, by its group and its index there."""
    for group in optimizer.param_groups:
        kinds = (repr((each.ndim, _marks(optimizer, each), user_attributes(each))) for each in group["params"])
        yield from ((group, index) for index in {kind: index for index, kind in enumerate(kinds)}.values())


def _marks(optimizer: optim.Optimizer, parameter: Tensor) -> dict[str, Any]:
    """What the constructor noted in the state, such as `use_muon`."""
    return {key: value for key, value in optimizer.state.get(parameter, {}).items() if isinstance(value, bool | str)}


def _values(ndim: int) -> Tensor:
    """Starting values, then three gradients. Rows differ in scale, so that any statistic differs between parts."""
    values = torch.randn(4, _ROWS, _COLUMNS, generator=torch.Generator().manual_seed(0), device="cpu")
    values *= torch.linspace(0.1, 3, _ROWS, device="cpu")[:, None]
    # Vectors are short, since Shampoo's state is quadratic in a side.
    return values[..., :2].flatten(1) if ndim < 2 else values.view(4, *[1] * (ndim - 2), _ROWS, _COLUMNS)


class _Trial(NamedTuple):
    update: Tensor
    statistics: list[list[Any]]
    """For each parameter, the numbers in its group and in the state, but for state with an entry for each element."""


def _agree(wanted: _Trial, got: Sequence[_Trial]) -> bool:
    """Statistics count too, since one such as D-Adaptation's may first move the weights after many steps."""
    update = torch.cat([each.update for each in got])
    reference = wanted.update[: len(update)]
    try:
        torch.testing.assert_close([each.statistics[0] for each in got], wanted.statistics, rtol=_TOLERANCE, atol=0)
    except AssertionError:
        return False
    return bool((update - reference).norm() < _TOLERANCE * reference.norm())


def _trial(optimizer: optim.Optimizer, group: dict[str, Any], index: int, stacks: Sequence[Tensor]) -> _Trial:
    """Step a copy on parameters like the group's `index`-th. A stack holds one's values, then each step's gradient."""
    like = group["params"][index]
    stacks = [stack.to(like.device).contiguous() for stack in stacks]
    parameters = [nn.Parameter(stack[0].clone()) for stack in stacks]
    for parameter in parameters:
        vars(parameter).update(user_attributes(like))
    attributes = {name: value for name, value in vars(optimizer).items() if name not in (*_OWN_TABLES, "step")}
    originals: Any = attributes, group | {"params": []}, shared_state(optimizer)
    attributes, options, state = tree_map_only(Tensor, torch.clone, originals)
    options["params"] = parameters
    if "param_names" in group:
        options["param_names"] = [group["param_names"][index]] * len(parameters)
    if group.get("lr") is not None:
        options["lr"] = 0.1  # large enough to show, also where a warm-up starts at zero
    trial = object.__new__(type(optimizer))
    vars(trial).update(attributes)
    trial.state = defaultdict(dict, state | {parameter: _marks(optimizer, like) for parameter in parameters})
    trial.param_groups = [options]
    drop_step_hooks(trial)
    for step in range(1, len(stacks[0])):
        for parameter, stack in zip(parameters, stacks, strict=True):
            parameter.grad = stack[step].clone()
        trial.step()

    shared = options | {"params": []}, shared_state(trial)
    statistics = []
    for each in parameters:
        own = [value for value in trial.state[each].values() if getattr(value, "shape", None) != each.shape]
        numbers = (leaf for leaf in tree_leaves((shared, own)) if isinstance(leaf, Tensor | float | int))
        statistics.append([number if isinstance(number, Tensor) else float(number) for number in numbers])
    updates = [(each.detach() - stack[0]).flatten() for each, stack in zip(parameters, stacks, strict=True)]
    return _Trial(torch.cat(updates), statistics)


class _CollectiveError(Exception):
    pass


class _WithoutCollectives(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (getattr(func, "__module__", None) or "").startswith("torch.distributed"):
            raise _CollectiveError
        return func(*args, **(kwargs or {}))
