"""Split a model in place: cut its parameters, then wrap the forwards at which the ranks must communicate."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from rankwise.distributed import rng
from rankwise.distributed.group import Group
from rankwise.module_names import ancestors, join
from rankwise.ops import patch
from rankwise.ops.layers import TORCH_LAYERS, LayerKinds, convert
from rankwise.ops.patch import Level
from rankwise.parallel.tensor import layers
from rankwise.parallel.tensor.loss import TokenLoss
from rankwise.parallel.tensor.mappings import (
    Transform,
    copy_kv_head_to_tp_region,
    copy_to_tp_region,
    keep_on_first_tp_rank,
)
from rankwise.parallel.tensor.partition import even_range, share_heads
from rankwise.parallel.tensor.resolve import GRAD_ALLREDUCE, ResolvedPlan, resolve_plan
from rankwise.parallel.tensor.unsplit import Unsplit
from rankwise.plan import Plan
from rankwise.shards import Shard


@dataclass(frozen=True)
class SplitModel:
    """What the rest of training needs to know about a model that has been split."""

    shards: dict[str, Shard]
    token_loss: TokenLoss
    group: Group
    unsplit: Unsplit | None

    def share_random_state(self, device: torch.device) -> None:
        """Collective. Give every rank the first rank's random state, however each was seeded or has drawn since."""
        rng.broadcast_state(self.group, device)


def split_model(
    model: nn.Module, plan: Plan, group: Group, kinds: LayerKinds = TORCH_LAYERS, *, checkable: bool = False
) -> SplitModel:
    """Keep this rank's shard of every layer that `plan` names. A `Group.dry_run` gives just the shapes.

    A `checkable` model can also run unsplit, to check the plan.
    """
    resolved = resolve_plan(model, plan, group.rank, group.size, kinds) if group.size > 1 else ResolvedPlan({})
    shards = _shards(model, resolved, group)
    convert(model, kinds)
    unsplit = Unsplit(model, plan, resolved, shards, group) if group.size > 1 and checkable else None
    _substitute_parameters(model, resolved, group)
    head_is_split = plan.head is not None and resolved.modules.get(plan.head) == "colwise_gather_output"
    loss = TokenLoss(model, plan, group if head_is_split else Group(), kinds)
    _wrap_modules(model, resolved, group, kinds)
    for name, parameter in model.named_parameters():
        if name in resolved.cuts:
            shards[name].shrink(parameter)
    _shrink_attributes(model, resolved, group, kinds)
    if unsplit:
        unsplit.install()
    return SplitModel(shards, loss, group, unsplit)


def _shards(model: nn.Module, resolved: ResolvedPlan, group: Group) -> dict[str, Shard]:
    shards = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        shape, cut = tuple(parameter.shape), resolved.cuts.get(name)
        shards[name] = Shard(shape, cut.dim, cut.ranges, cut.owned) if cut else Shard.whole(shape, group.rank == 0)
    return shards


def _substitute_parameters(model: nn.Module, resolved: ResolvedPlan, group: Group) -> None:
    """Complete each partial gradient inside backward, so that nothing later needs to know of tensor parallelism."""
    by_style = {
        GRAD_ALLREDUCE: partial(copy_to_tp_region, group=group),
        "added_once": partial(keep_on_first_tp_rank, group=group),
    }
    transforms = {name: by_style[style] for name, style in resolved.replicas.items() if style in by_style}
    transforms |= {
        name: partial(copy_kv_head_to_tp_region, group=group, cut=cut)
        for name, cut in resolved.cuts.items()
        if cut.copied
    }
    substitutes: dict[nn.Module, dict[tuple[nn.Module, str], Transform]] = defaultdict(dict)
    for name, transform in transforms.items():
        holder, _, attribute = name.rpartition(".")
        # A split module may read its children's weights without calling them.
        caller = next((parent for parent in ancestors(name) if parent in resolved.modules), holder)
        substitutes[model.get_submodule(caller)][model.get_submodule(holder), attribute] = transform
    for module, chosen in substitutes.items():
        changes = [(*place, change) for place, change in chosen.items()]
        patch.wrap(module, Level.TP_PARAMETERS, partial(layers.substituting, changes))


def _wrap_modules(model: nn.Module, resolved: ResolvedPlan, group: Group, kinds: LayerKinds) -> None:
    region = layers.TPRegion(group)
    for module, name in {model.get_submodule(name): name for name in resolved.modules}.items():
        inside = {resolved.modules.get(parent) for parent in ancestors(name)}
        if not ("region" in inside or resolved.modules[name] in inside):
            patch.wrap(module, Level.TP_COLLECTIVES, _collectives(module, resolved.modules[name], region, kinds))
    for name in resolved.enclosing:
        parent = model.get_submodule(name)
        # Also on an exception, which is how activation checkpointing ends a recomputation early.
        parent.register_forward_hook(partial(region.require_closed, name or type(model).__name__), always_call=True)
        for inner, module in parent.named_modules(prefix=name):
            own = [join(inner, attribute) for attribute, _ in module.named_parameters(recurse=False)]
            if module is not parent and not all(map(resolved.covers, own)):
                module.register_forward_pre_hook(partial(region.refuse_inside, inner))
    for module in model.modules() if resolved.modules else ():
        # For inference it multiplies by its layers' weights without calling them, unless it has a hook.
        if isinstance(module, nn.TransformerEncoderLayer):
            module.register_forward_pre_hook(lambda module, args: None)


def _collectives(module: Any, style: str, region: layers.TPRegion, kinds: LayerKinds) -> patch.Wrapper:
    is_lora = kinds.lora(module) is not None
    match style:
        case "colwise":
            return partial(layers.column, module, is_lora, region)
        case "rowwise":
            return partial(layers.row, region)
        case "region":
            return partial(layers.column_then_row, module, is_lora, region)
        case "colwise_gather_output":
            return partial(layers.gathered_column, region.group, kinds.output_width(module))
        case "rowwise_split_input":
            return partial(layers.scattered_row, region.group)
    return partial(layers.vocabulary_embedding, layers.Vocabulary(len(module.weight), region.group))


def _shrink_attributes(model: nn.Module, resolved: ResolvedPlan, group: Group, kinds: LayerKinds) -> None:
    """Update the sizes that modules keep beside their weights."""
    # A layer whose output is gathered keeps its width, which the model's own loss may read.
    gathered = [
        model.get_submodule(name) for name, style in resolved.modules.items() if style == "colwise_gather_output"
    ]
    for module in {model.get_submodule(name.rpartition(".")[0]) for name in resolved.cuts} - set(gathered):
        _shrink_layer(module, group, kinds)
    for module, heads in {model.get_submodule(name): heads for name, heads in resolved.heads.items()}.items():
        share = share_heads(heads, group.rank, group.size)
        query, key_value = share.query[1] - share.query[0], share.key_value[1] - share.key_value[0]
        for path, kind in heads.attributes.items():
            *outer, attribute = path.split(".")
            holder: Any = module
            for name in outer:  # such as a config, which other modules share
                setattr(holder, name, _Proxy(getattr(holder, name)))
                holder = getattr(holder, name)
            whole = getattr(holder, attribute)
            sizes = {"q": whole * query // heads.query, "kv": whole * key_value // heads.key_value}
            setattr(holder, attribute, query // key_value if kind == "group" else sizes[kind])


class _Proxy:
    """Forwards attribute reads to `target`, and keeps writes to itself."""

    def __init__(self, target: object) -> None:
        self._target = target

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_target"), name)


def _shrink_layer(layer: Any, group: Group, kinds: LayerKinds) -> None:
    if isinstance(layer, nn.Embedding):
        start, stop = even_range(layer.num_embeddings, group.rank, group.size)
        layer.num_embeddings = stop - start
        if layer.padding_idx is not None:
            layer.padding_idx = layer.padding_idx - start if start <= layer.padding_idx < stop else None
    elif kinds.output_dim(layer) == 0:
        layer.out_features, layer.in_features = layer.weight.shape
    elif kinds.output_dim(layer) == 1:
        layer.nx, layer.nf = layer.weight.shape
