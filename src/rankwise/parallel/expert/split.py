"""Places each layer's experts on the ranks, in place: cuts the stacked weights, and wraps the layer in the dispatch."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from torch import nn

from rankwise.distributed.group import Group
from rankwise.ops import patch
from rankwise.ops.patch import Level
from rankwise.parallel.expert.dispatch import expert_parallel_forward, plan_hops
from rankwise.shards import Shard


class Stacking(NamedTuple):
    """Along `dim` a weight is `parts` equal parts, each of which runs over all the experts."""

    dim: int = 0
    parts: int = 1


@dataclass(frozen=True)
class ExpertLayer:
    """`module(tokens, index, weights)` runs `count` experts.

    Attributes:
        stackings: the parameters that hold something for each expert, by their names in the model.
        shrink: prepares the module to run so many experts, and to skip the slots whose index is that number.
    """

    module: nn.Module
    count: int
    stackings: Mapping[str, Stacking]
    shrink: Callable[[int], None]


def split_experts(
    model: nn.Module, layers: Sequence[ExpertLayer], group: Group, hosts: Sequence[Hashable]
) -> dict[str, Shard]:
    """Keep this rank's experts, with the first rank's values, and return the shard of each weight that was cut.

    `hosts` names the host of each rank of `group`. Collective; a `Group.dry_run` gives just the shapes.
    """
    shards, done = {}, set()
    for layer in layers:
        owners = [expert * group.size // layer.count for expert in range(layer.count)]
        first = owners.index(group.rank)
        held = range(first, first + owners.count(group.rank))
        for name, stacking in layer.stackings.items():
            parameter = model.get_parameter(name)
            if parameter in done:  # tied to an earlier layer's
                continue
            done.add(parameter)
            if not parameter.is_meta:
                group.broadcast(parameter.data)
            shards[name] = _shard(tuple(parameter.shape), stacking, layer.count, held)
            shards[name].shrink(parameter)
        layer.shrink(len(held))
        hops = plan_hops(owners, hosts, group.rank)
        patch.wrap(layer.module, Level.EP_DISPATCH, partial(expert_parallel_forward, group, hops, held))
    return shards


def _shard(shape: tuple[int, ...], stacking: Stacking, count: int, held: range) -> Shard:
    width = shape[stacking.dim] // (stacking.parts * count)
    starts = range(0, stacking.parts * count, count)
    ranges = tuple(((start + held.start) * width, (start + held.stop) * width) for start in starts)
    return Shard(shape, stacking.dim, ranges, ranges)
