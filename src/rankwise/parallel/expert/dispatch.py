"""Sends tokens to the ranks that hold their experts (dispatch), and sums what comes back (combine).

A token goes to a rank once, however many of that rank's experts it needs, and the rank returns one weighted sum.
Across hosts there are two hops: to one rank of each host that needs the token, and from there to the experts' ranks.
"""

from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.ops.experts import Permutation
from rankwise.ops.patch import Forward


def plan_hops(owners: Sequence[int], hosts: Sequence[Hashable], rank: int) -> list[Sequence[int]]:
    """For each hop, where `rank` sends the tokens of each expert. `owners` has each expert's rank."""
    if len(set(hosts)) in (1, len(hosts)):
        return [owners]
    ranks_on = {host: [each for each, at in enumerate(hosts) if at == host] for host in hosts}
    position = ranks_on[hosts[rank]].index(rank)
    relays = {host: ranks[position % len(ranks)] for host, ranks in ranks_on.items()}
    return [[relays[hosts[owner]] for owner in owners], owners]


@_compat.disable_dynamo
def expert_parallel_forward(
    group: Group, hops: Sequence[Sequence[int]], held: range, inner: Forward, /, *args: Tensor
) -> Tensor:
    """A patch around the local experts. `args` are the tokens, their experts' indices and the routing weights."""

    def run(tokens: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        return inner(tokens, (index - held.start).clamp(max=len(held)), weights)

    forward: Forward = run
    for destinations in reversed(hops):
        forward = partial(_hop, group, destinations, forward)
    return forward(*args)


def _hop(
    group: Group, destinations: Sequence[int], inner: Forward, tokens: Tensor, index: Tensor, weights: Tensor
) -> Tensor:
    """An index of `len(destinations)`, past the last expert, marks a slot that another rank serves."""
    slot_ranks = torch.tensor([*destinations, group.size], device="cpu").to(index.device, non_blocking=True)[index]
    ranks = index.new_full((len(index), group.size + 1), group.size).scatter_(1, slot_ranks, slot_ranks)[:, :-1]
    counts, ones = (ranks != group.size).sum(0), [1] * group.size
    sent, received = torch.stack([counts, group.all_to_all(counts, ones, ones)]).tolist()
    permutation = Permutation(ranks, group.size, sent)

    is_for_receiver = slot_ranks[permutation.tokens] == (permutation.slots % group.size).unsqueeze(1)
    sent_index = index[permutation.tokens].where(is_for_receiver, len(destinations))
    dispatched = permutation.permute(tokens), sent_index, permutation.permute(weights)
    results = inner(*(_AllToAll.apply(rows, group, sent, received) for rows in dispatched))
    return permutation.unpermute(_AllToAll.apply(results, group, received, sent))


class _AllToAll(torch.autograd.Function):
    """A rank that sends or receives no rows builds the same graph, so every rank joins the all-to-all of backward."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: Group, sent: list[int], received: list[int]) -> Tensor:
        ctx.reverse = group, received, sent
        return group.all_to_all(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(grad, *ctx.reverse), None, None, None
