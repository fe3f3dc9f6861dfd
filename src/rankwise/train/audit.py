"""Proves that every rank that holds a copy of a weight holds the same bits, and names the one that does not."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import chain, pairwise

import torch.distributed as dist
from torch import nn

from rankwise.checkpoint.sharded_state import LocalShard
from rankwise.distributed.agreement import gather_from_all
from rankwise.errors import TrainingError, outvoted
from rankwise.ops.fingerprint import fingerprint
from rankwise.parallel.data import ZeroEngine
from rankwise.shards import Range

_MODULUS = 1 << 64


def audit_model(model: nn.Module, local_shards: list[LocalShard], engine: ZeroEngine) -> None:
    """Raise on all ranks if the weights that optimizers update, or those that ranks compute with, differ."""
    alone, zero = (dist.get_rank(),), engine.zero
    if zero < 3:
        _audit(
            [replace(local, start=0, tensor=model.get_parameter(local.name)) for local in local_shards], lambda _: alone
        )
    if zero == 0:  # only fp32 masters are left to compare
        local_shards = [local for local in local_shards if local.tensor.dtype != model.get_parameter(local.name).dtype]
    _audit(local_shards, lambda name: engine.group_of(name).world_ranks if zero else alone)


def _audit(local_shards: list[LocalShard], holder_of: Callable[[str], tuple[int, ...]]) -> None:
    """`holder_of` gives, for a weight's name, the ranks whose shards join with ours to make one copy."""
    held = [(_within_outer_cut(local), holder_of(local.name)) for local in local_shards]
    own = [(local.name, span, holder) for local, holder in held for span in local.shard.ranges]
    replicated = _replicated_ranges(chain.from_iterable(gather_from_all(own)))
    mine = {}
    for local, holder in held:
        for span in replicated[local.name]:
            if any(start <= span[0] and span[1] <= stop for start, stop in local.shard.ranges):
                mine[local.name, span, holder] = _fingerprint_range(local, span)

    copies: dict[tuple[str, Range], Counter[tuple[int, ...]]] = defaultdict(Counter)
    for fingerprints in gather_from_all(mine):
        for (name, span, holder), value in fingerprints.items():
            copies[name, span][holder] += value
    for (name, _), values in copies.items():
        _compare(name, {ranks: value % _MODULUS for ranks, value in values.items()})


def _within_outer_cut(local: LocalShard) -> LocalShard:
    """Each part of a weight that is cut twice is compared as a weight of its own."""
    if (outer := local.shard.outer) is None:
        return local
    shard = replace(local.shard, shape=outer.local_shape, outer=None)
    return replace(local, name=f"{local.name} (part {outer.ranges[0]} of dimension {outer.dim})", shard=shard)


def _replicated_ranges(entries: Iterable[tuple[str, Range, tuple[int, ...]]]) -> Mapping[str, list[Range]]:
    """For each weight, the ranges that have several holders, cut wherever any holder's range ends."""
    held: dict[str, set[tuple[Range, tuple[int, ...]]]] = defaultdict(set)
    for name, span, holder in entries:
        held[name].add((span, holder))
    replicated = defaultdict(list)
    for name, spans in held.items():
        for start, stop in pairwise(sorted({edge for span, _ in spans for edge in span})):
            if sum(span[0] <= start and stop <= span[1] for span, _ in spans) > 1:
                replicated[name].append((start, stop))
    return replicated


def _fingerprint_range(local: LocalShard, span: Range) -> int:
    """This rank's term of the fingerprint of the whole weight narrowed to `span`, in which each box is contiguous."""
    shard, total = replace(local.shard, owned=(span,)), 0
    for box, values in shard.boxes(local.tensor.detach(), local.start, owned_only=True):
        start = 0
        for dim, (first, _) in enumerate(box):
            low, high = span if dim == shard.dim else (0, shard.shape[dim])
            start = start * (high - low) + first - low
        total += int(fingerprint(values, start))
    return total


def _compare(name: str, copies: Mapping[tuple[int, ...], int]) -> None:
    if not (odd := outvoted(copies)):
        return
    if votes := len(copies) - len(odd):
        finding = f"{_spell(odd)} drifted from the other {votes} copies"
    else:
        finding = f"the copies on {_spell(copies)} disagree, with no majority to say which drifted"
    raise TrainingError(
        f"The replicas of {name} differ: {finding}. Look for code that changes weights on some ranks only, "
        "or run `rankwise check` on these hosts; then resume from the last checkpoint."
    )


def _spell(holders: Iterable[tuple[int, ...]]) -> str:
    return " and ".join(" + ".join(f"rank {rank}" for rank in ranks) for ranks in holders)
