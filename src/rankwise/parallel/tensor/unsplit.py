"""Runs a split model as if it were not split, so that a plan can be checked against the model's own code.

Each outermost split module gathers its weights for the length of one call, so no rank ever holds the whole model.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rankwise import _compat
from rankwise._compat import tree_map_only
from rankwise.distributed.group import Group
from rankwise.module_names import ancestors, join
from rankwise.ops import patch
from rankwise.ops.patch import Forward, Level
from rankwise.parallel.tensor.layers import substituting
from rankwise.parallel.tensor.mappings import Transform, gather_weight_from_tp_region
from rankwise.parallel.tensor.resolve import ResolvedPlan
from rankwise.plan import Plan
from rankwise.scoped import assigned
from rankwise.shards import Shard

Compare = Callable[[str, Any, Any], None]


class Unsplit:
    """Build this before the model's sizes are shrunk, and `install` it once the model is split."""

    def __init__(
        self, model: nn.Module, plan: Plan, resolved: ResolvedPlan, shards: Mapping[str, Shard], group: Group
    ) -> None:
        self._model, self._resolved, self._shards, self._group = model, resolved, shards, group
        # The head stays split, since the loss is fused with it.
        self._paths = {
            module: path for path, module in model.named_modules() if plan.head not in (path, *ancestors(path))
        }
        # A pipeline or ZeRO-3 never has all the weights of a module that holds the blocks.
        self._around_blocks = set() if plan.blocks is None else {plan.blocks, *ancestors(plan.blocks)}
        self._before = {module: patch.unpatched_attributes(module) for module in self._paths}
        self._sizes: list[tuple[nn.Module, str, Any, Any]] = []
        self._is_on = self._is_gathered = False
        self._compare: Compare | None = None

    def install(self) -> None:
        holders = {name.rpartition(".")[0] for name in self._resolved.cuts} | self._resolved.enclosing.keys()
        for module, path in self._paths.items():
            before = self._before[module]
            for key, value in patch.unpatched_attributes(module).items():
                if before.get(key, value) is not value:
                    self._sizes.append((module, key, value, before[key]))
            if path in holders or patch.levels(module) & {Level.TP_PARAMETERS, Level.TP_COLLECTIVES}:
                patch.wrap(module, Level.TP_UNSPLIT, partial(self._forward, module))
        self._before.clear()

    def runs_foreign_code(self) -> bool:
        """Whether code that the built-in plans do not know of, such as a hook, meets split weights or activations."""
        split = self._resolved.enclosing.keys() | self._resolved.modules.keys()
        for module, path in self._paths.items():
            is_inside = not split.isdisjoint(ancestors(path))
            if not (is_inside or path in split):
                continue
            code: list[Any] = [type(module), *(_compat.module_hooks(module) if is_inside else ())]
            if not (patch.is_stock(module) and all(map(patch.is_stock_hook, code))):
                return True
        return False

    @contextmanager
    def running(self, compare: Compare | None = None) -> Iterator[None]:
        """With `compare`, each module also runs split, and it is given the module's name and both results."""
        self._compare = compare
        self._switch(on=True)
        try:
            yield
        finally:
            self._switch(on=False)
            self._compare = None

    def _switch(self, on: bool) -> None:
        self._is_on = on
        for module, key, split, whole in self._sizes:
            vars(module)[key] = whole if on else split

    def _forward(self, module: nn.Module, split: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if not self._is_on:
            return split(*args, **kwargs)
        local = patch.forward_below(module, Level.TP_PARAMETERS)
        if self._is_gathered:
            return local(*args, **kwargs)
        path = self._paths[module]
        if path in self._around_blocks:
            return substituting(self._gathers(module, recurse=False), local, *args, **kwargs)
        if self._compare and self._resolved.modules.get(path) not in ("colwise", "rowwise"):
            self._switch(on=False)
            own_args, own_kwargs = _copies((args, kwargs))
            got = split(*own_args, **own_kwargs)
            self._switch(on=True)
            wanted = self._gathered(module, local, (args, kwargs))
            self._compare(path or type(module).__name__, got, wanted)
            return wanted
        # Recomputed, so that backward gathers the weights again instead of keeping them all.
        return checkpoint(self._gathered, module, local, _copies((args, kwargs)), use_reentrant=False)

    def _gathered(self, module: nn.Module, local: Forward, inputs: Any) -> Any:
        args, kwargs = _copies(inputs)
        with assigned([(vars(self), "_is_gathered", True)]):
            return substituting(self._gathers(module, recurse=True), local, *args, **kwargs)

    def _gathers(self, module: nn.Module, recurse: bool) -> list[tuple[nn.Module, str, Transform]]:
        return [
            (holder, key, partial(gather_weight_from_tp_region, group=self._group, shard=self._shards[name]))
            for holder in (module.modules() if recurse else [module])
            for key in (_compat.own_parameters(holder) if holder in self._paths else ())
            if (name := join(self._paths[holder], key)) in self._resolved.cuts
        ]


def _copies(inputs: Any) -> Any:
    """A forward that runs twice must not see what the first run changed in place."""
    return tree_map_only(Tensor, lambda tensor: tensor.clone() if tensor.is_floating_point() else tensor, inputs)
