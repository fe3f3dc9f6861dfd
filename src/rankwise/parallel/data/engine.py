"""The ZeRO engine, under both `DataParallel` and `parallelize`."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.errors import InputError, UnsupportedError
from rankwise.ops.layers import TORCH_LAYERS, LayerKinds, convert
from rankwise.ops.wgrad_store import refuse_pending
from rankwise.parallel.data import fused_adamw, optimizers
from rankwise.parallel.data.aliases import require_no_aliases
from rankwise.parallel.data.autograd import install_global_hooks, reducer_of
from rankwise.parallel.data.buckets import BUCKET_MB, Buckets, plan_buckets
from rankwise.parallel.data.clipping import clip_gradients, clip_scale
from rankwise.parallel.data.gatherer import Gatherer
from rankwise.parallel.data.interception import intercept
from rankwise.parallel.data.lockstep import Lockstep
from rankwise.parallel.data.optimizer_probe import is_stock_elementwise
from rankwise.parallel.data.parameters import check_settings, classify_parameters, require_same_model
from rankwise.parallel.data.reducer import Reducer
from rankwise.parallel.data.state_dicts import FullStateDict
from rankwise.parallel.data.weights import FlatWeights, Slice, flatten_weights
from rankwise.shards import Shard

OptimizerFactory = Callable[[list[nn.Parameter]], Optimizer | Sequence[Optimizer]]

_MIN_FUSED_ELEMENTS = 1 << 20  # a smaller model's update takes no time, so no kernel is compiled for it


class ZeroEngine:
    """Keeps the parameters that `bucket_scopes` names equal over `group`. Collective.

    They lie in flat buckets, `reducer` reduces their gradients, and at zero=3 `gatherer` all-gathers them.
    A step is any number of passes, with `reducing_gradients` around those that complete gradients, then `finish`, then
    the optimizer. Gradients are summed over the ranks, or with `average` averaged. No bucket mixes two scopes. At
    zero=3 weights are gathered by `blocks`; with `share_weights`, CPU ranks on one host keep one copy instead.

    `reduce_groups` gives, by parameter name, a subgroup of `group` to use in its place, as experts need. Such a
    parameter is kept equal, sharded and reduced within each subgroup, and may differ between subgroups. These hold
    parts of one weight, so it has a gradient on all of them if it has on any.
    """

    def __init__(
        self,
        model: nn.Module,
        group: Group,
        *,
        reduce_groups: Mapping[str, Group] | None = None,
        zero: int = 0,
        bucket_mb: float = BUCKET_MB,
        bucket_scopes: Sequence[Sequence[str]] | None = None,
        blocks: Sequence[nn.Module] = (),
        compute_dtype: torch.dtype | None = None,
        share_weights: bool = True,
        average: bool = False,
        kinds: LayerKinds = TORCH_LAYERS,
        lockstep: Lockstep | None = None,
    ) -> None:
        check_settings(zero, bucket_mb, compute_dtype)
        self.group, self._reduce_groups = group, dict(reduce_groups or {})
        groups = list(dict.fromkeys([group, *self._reduce_groups.values()]))
        group_numbers = {name: groups.index(each) for name, each in self._reduce_groups.items()}
        group.open_side_channel()
        self._world = group
        self._is_large: bool | None = None
        self.zero = zero = zero if group.size > 1 else 0
        self.lockstep = lockstep or Lockstep(group)
        bucket_scopes = [list(dict(model.named_parameters()))] if bucket_scopes is None else bucket_scopes
        found = classify_parameters(
            model, bucket_scopes, blocks if zero == 3 else (), compute_dtype, kinds, group_numbers
        )
        require_no_aliases(model)
        install_global_hooks()
        facts = [f"zero={zero}, bucket_mb={bucket_mb:g}, compute_dtype={compute_dtype}"]
        facts += [f"{name} in a group of {each.size} ranks" for name, each in self._reduce_groups.items()]
        require_same_model(facts, model, found, group)
        for buffer in model.buffers():
            if not buffer.is_meta:
                if buffer.layout == torch.strided and not buffer.is_contiguous():  # it is written as one flat run
                    buffer.data = buffer.contiguous()
                group.broadcast(buffer.detach())

        self._model, self._parameters = model, {name: parameter for name, parameter, _ in found}
        self._frozen = [(name, parameter) for name, parameter, kind in found if not kind.trainable]
        buckets = plan_buckets(found, bucket_mb, [each.size if zero else 1 for each in groups])
        self.buckets = Buckets(bucket for bucket in buckets if bucket.kind.trainable)
        self._flats = flatten_weights(buckets, self._parameters, groups, zero, share_weights)
        self._infos = [info for flat in self._flats for info in flat.infos]
        slices = {info.slice.name: info.slice for info in self._infos}
        self.slices: list[Slice] = [slices[name] for name in self._parameters]

        self._trained = [flat for flat in self._flats if flat.bucket.kind.trainable]
        # One rank on an accelerator gains nothing from buckets, since the caching allocator is fast.
        is_plain = group.size == 1 and group.device.type != "cpu" and not any(b.kind.has_master for b in self.buckets)
        with self._whole_shapes():
            self.reducer = Reducer([] if is_plain else self._trained, groups, self.lockstep, zero, average)
        if not is_plain:
            convert(model, kinds)
        if self._reduce_groups:
            self.reducer.reduce_only_between(blocks, model.parameters())

        self.gatherer = Gatherer(self._flats, len(blocks), group, self.lockstep) if zero == 3 else None
        self.full_state_dict = FullStateDict(self._flats, group, self.reshard)
        if self.gatherer:
            intercept(model, blocks, self.gatherer)
            self.full_state_dict.patch(model)

    @contextmanager
    def reducing_gradients(self, names: Collection[str], final: Collection[str]) -> Iterator[None]:
        """Around a pass that completes one microbatch's gradients of `names`; `final` get no more this step."""
        complete = set(names if self.zero >= 2 else final)
        is_due = any if self.zero >= 2 else all
        flats = [flat for flat in self.reducer.flats if is_due(name in complete for name in flat.bucket.parameters)]
        self.reducer.open_window(flats)
        try:
            yield
            self.reducer.close_window()
        finally:
            self.reducer.abandon_window()

    def finish(self) -> None:
        """Collective. Afterwards each slice's `tensor.grad` is reduced, or None if no rank used the parameter."""
        refuse_pending(self._parameters.values())
        if self.gatherer:
            self.gatherer.close()
        self.refuse_unfrozen()
        self.reducer.finish()

    @_compat.disable_dynamo
    def refuse_unfrozen(self) -> None:
        with _compat.disable_torch_function():
            for name in (name for name, parameter in self._frozen if parameter.requires_grad):
                raise UnsupportedError(
                    f"{name} was frozen when the model was wrapped, so no bucket has room for its gradient. "
                    "Wrap the model with it trainable, and freeze it afterwards."
                )

    def refuse_new_parameters(self, optimizer: Optimizer) -> None:
        updated = set(map(id, _compat.parameters_of(optimizer))) - set(map(id, self._parameters.values()))
        for name in (name for name, parameter in self._model.named_parameters() if id(parameter) in updated):
            raise UnsupportedError(
                f"{name} was added to the model after it was wrapped, so its gradient is not averaged over the ranks. "
                "Add and replace layers first, and wrap the model last."
            )

    def zero_grad(self) -> None:
        """Set every gradient to None, and drop what is left of a step that raised."""
        self.reducer.clear(self.reducer.gradients, set_to_none=True)
        for parameter in () if self.reducer.gradients else self._parameters.values():
            parameter.grad = None

    def group_of(self, name: str) -> Group:
        """The ranks that hold the same values of this parameter, and reduce its gradient."""
        return self._reduce_groups.get(name, self.group)

    def reshard(self) -> None:
        """Collective: at zero=3, make the parameters slices again after a pass that no `finish` follows."""
        if self.gatherer and self.gatherer.is_open:
            self.gatherer.close()

    def absorb_edits(self, flats: Sequence[FlatWeights] | None = None) -> None:
        """Collective: copy what a user wrote to the model's parameters into the slices, by default of all buckets."""
        self.reshard()
        if moved := [pair for flat in self._flats for pair in flat.moved()]:  # by `parameter.data = value`
            require_no_aliases(self._model)
            values = [parameter.data.clone() for parameter, _ in moved]  # one may alias another's bucket view
            for (parameter, stored), value in zip(moved, values, strict=True):
                parameter.data = stored.copy_(value)
        for flat in self._flats if flats is None else flats:
            flat.absorb_edits()

    def _publish(self, flats: Sequence[FlatWeights], rounded: Collection[FlatWeights] = ()) -> None:
        """After an update: cast the masters to the compute dtype, and at zero=1 and 2 all-gather the slices."""
        works = []
        for flat in flats:
            if flat not in rounded:
                flat.round_master()
            if self.zero in (1, 2) and flat.whole is not None:
                works.append((flat.group, flat.group.all_gather(flat.whole, flat.sliced)))
        for group, work in works:
            group.wait(work)
        for flat in flats:
            flat.deduplicate()

    @contextmanager
    def _whole_shapes(self, shards: Mapping[str, Shard] | None = None) -> Iterator[None]:
        """Give every parameter its whole shape, with no memory behind it where only a slice or a shard is held."""
        with ExitStack() as restore:
            for flat in self._flats if self.zero == 3 or shards else ():
                nothing = flat.sliced.new_full((), torch.nan if flat.sliced.is_floating_point() else 0)
                views = []
                for info in flat.infos:
                    shape = shards[info.slice.name].shape if shards else info.shape
                    is_held = self.zero < 3 and shape == info.shape
                    views.append(info.parameter.data if is_held else nothing.expand(shape))
                flat.set_data(views)
                restore.callback(flat.set_data, None)
            yield

    @contextmanager
    def editing(self) -> Iterator[None]:
        """Collective: write to the slices' tensors inside, and every rank computes with the result afterwards."""
        self.reshard()
        with torch.no_grad():
            yield
            self._publish(self._flats)

    @torch.no_grad()
    def fill(self, write: Callable[[Slice], None]) -> None:
        """Collective: as `editing`, but a bucket at a time, so that frozen weights are never whole on every rank."""
        self.reshard()
        for flat in self._flats:
            for info in flat.infos:
                write(info.slice)
            self._publish([flat])

    def optimizer(
        self, factory: OptimizerFactory, world: Group | None = None, shards: Mapping[str, Shard] | None = None
    ) -> Optimizer:
        """Collective: build an optimizer on the model's own parameters, then point it at this rank's slices of them.

        Where other parallelisms have split the model over `world`, `shards` says which part of each tensor is here.
        """
        if not callable(factory):
            raise InputError(
                f"The optimizer must be given as a function of the parameters, not as {type(factory).__name__}. "
                "Pass, for example, functools.partial(torch.optim.AdamW, lr=1e-4)."
            )
        self.reshard()
        parameters = list(self._parameters.values())
        if not self.buckets:  # a pipeline rank may have nothing to train, and torch refuses an empty optimizer
            parameters.append(nn.Parameter(torch.zeros(1, 1, device=self.group.device)))
        with self._whole_shapes(shards):
            built = factory(list(parameters))
        optimizers.require_known(built, parameters)
        self._world = world or self.group
        optimizer = optimizers.on_slices(built, self._infos, self.zero, self._world, shards)
        optimizers.tie_state_to_slices(optimizer, self._infos)
        optimizer.register_step_pre_hook(self._before_step)
        optimizer.register_step_post_hook(self._after_step)
        self._extend_zero_grad(optimizer)
        return optimizer

    def clip_and_step(self, optimizer: Optimizer, norm: float, max_norm: float) -> None:
        """Collective: clip gradients whose global norm is `norm`, and step. Plain AdamW on a CPU takes one pass."""
        updated = self._fusable_tensors(optimizer)
        if updated is None:
            clip_gradients([each.tensor.grad for each in self.slices if each.tensor.grad is not None], norm, max_norm)
            optimizer.step()
            return
        bf16 = [flat for flat in self._trained if flat.sliced.dtype == torch.bfloat16]
        fused = [flat for flat in bf16 if all(info.slice.tensor in updated for info in flat.infos)]
        self._prepare_step(optimizer, [flat for flat in self._trained if flat not in fused])
        rounded = {info.slice.tensor: flat.sliced[info.in_slice] for flat in fused for info in flat.infos}
        fused_adamw.step(optimizer, min(clip_scale(norm, max_norm), 1.0), rounded)
        self._after_step(optimizer, rounded=fused)

    def _fusable_tensors(self, optimizer: Optimizer) -> set[torch.Tensor] | None:
        """None on all ranks if on any: the kernel rounds differently from torch, and replicas must stay bit-equal."""
        if self._is_large is None:
            is_large = sum(bucket.numel for bucket in self.buckets) >= _MIN_FUSED_ELEMENTS
            self._is_large = self._world.device.type == "cpu" and self._world.on_any_rank(is_large)
        if not self._is_large:
            return None
        updated = fused_adamw.fusable_tensors(optimizer, (self._before_step, self._after_step))
        return None if self._world.on_any_rank(updated is None) else updated

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._prepare_step(optimizer, self._trained)
        return optimizers.wrap_closure(args, kwargs, partial(self._run_closure, optimizer))

    def _prepare_step(self, optimizer: Optimizer, edited: Sequence[FlatWeights]) -> None:
        if any(reducer_of(gradient.info.parameter) is not self.reducer for gradient in self.reducer.gradients):
            raise UnsupportedError(
                "The model has been wrapped again since this optimizer was built, so its gradients go elsewhere. "
                "Wrap it once, or build the optimizer from the new wrapper."
            )
        if self.zero and hasattr(optimizer, "grad_scale"):
            raise UnsupportedError(
                f"A GradScaler cannot be used at zero={self.zero}: each rank would check only its own slice for "
                "overflow. Use bf16, which needs no loss scaling, or zero=0."
            )
        refuse_pending(self._parameters.values())
        self.absorb_edits(edited)
        self.finalize_gradients()

    def _run_closure(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        if not is_stock_elementwise(optimizer):  # it may have moved the slices, as a line search does
            self._publish(self._trained)
        loss = closure()
        self.finalize_gradients()
        if isinstance(optimizer, torch.optim.LBFGS) and self.group.size > 1:
            # It decides by the loss, so ranks that saw different ones would take different steps.
            loss = torch.as_tensor(loss, device=self.group.device).detach() / self.group.size
            self.group.all_reduce(loss)
        return loss

    def _after_step(self, optimizer: Optimizer, *_: Any, rounded: Collection[FlatWeights] = ()) -> None:
        self._publish(self._trained, rounded)
        # As in plain PyTorch, a graph that saved the old weights must raise in backward.
        updated = {id(tensor) for tensor in _compat.parameters_of(optimizer) if tensor.grad is not None}
        torch.autograd.graph.increment_version(
            [info.parameter for info in self._infos if id(info.slice.tensor) in updated]
        )

    def finalize_gradients(self) -> None:
        """Before clipping or a step: reduce what is still local, and pick up a user's changes to `.grad`."""
        if self.reducer.unfinished:
            self.finish()
        else:
            self.reducer.visible.refresh()

    def _extend_zero_grad(self, optimizer: Optimizer) -> None:
        clear_slices = optimizer.zero_grad

        def zero_grad(set_to_none: bool = True) -> None:
            updated = set(map(id, _compat.parameters_of(optimizer)))
            self.reducer.clear([g for g in self.reducer.gradients if id(g.info.slice.tensor) in updated], set_to_none)
            if not self.reducer.gradients:
                clear_slices(set_to_none)

        optimizer.zero_grad = zero_grad  # type: ignore[method-assign]
