"""Divides a model's blocks among stages so that the busiest rank has as little work as it can."""

from collections.abc import Sequence
from itertools import accumulate, combinations_with_replacement, pairwise, product
from operator import contains


def balance(work: Sequence[int], stage_ranks: Sequence[int]) -> list[range]:
    """The blocks of each stage, given the work before the blocks, in each block, and after the blocks.

    The first stage always has the work before, and the last the work after. Any stage may get no block.
    """
    before, *blocks, after = work
    # A block that costs nothing, such as an activation, stays with the one before it.
    edges = [0, *[index for index, cost in enumerate(blocks) if cost][1:], len(blocks)]
    prefix = list(accumulate((sum(blocks[start:stop]) for start, stop in pairwise(edges)), initial=before))
    total, stages = prefix[-1] + after, len(stage_ranks)

    cuts = [min(range(len(prefix)), key=lambda cut: abs(prefix[cut] * stages - total * n)) for n in range(1, stages)]
    cuts = _improve(cuts, prefix, total, stage_ranks)
    return [range(edges[start], edges[stop]) for start, stop in pairwise([0, *cuts, len(edges) - 1])]


def shift_tails(
    work: Sequence[int], counts: Sequence[int], stage_blocks: Sequence[range], stage_ranks: Sequence[int]
) -> list[range]:
    """The pieces of each stage, if it may take the tail of the block before it. Blocks have `counts` pieces.

    The first piece stays. It is usually attention, whose cost grows with the length of a sequence, which is not known.
    """
    starts = list(accumulate(counts, initial=0))
    allowed = [
        range(starts[blocks[-1]] + 1 if blocks and rank != next_rank else starts[blocks.stop], starts[blocks.stop] + 1)
        for blocks, (rank, next_rank) in zip(stage_blocks, pairwise(stage_ranks), strict=False)
    ]
    cuts = _improve([each[-1] for each in allowed], list(accumulate(work[:-1])), sum(work), stage_ranks, allowed)
    return [range(*edges) for edges in pairwise([0, *cuts, starts[-1]])]


def _improve(
    cuts: list[int], prefix: Sequence[int], total: int, stage_ranks: Sequence[int], allowed: Sequence[range] = ()
) -> list[int]:
    """Move the cuts while that helps, each within its `allowed` range. `prefix` is the work before each place."""

    def imbalance(cuts: list[int]) -> tuple[list[int], int]:
        loads = [stop - start for start, stop in pairwise([0, *(prefix[cut] for cut in cuts), total])]
        by_rank = [0] * (max(stage_ranks) + 1)
        for rank, load in zip(stage_ranks, loads, strict=True):
            by_rank[rank] += load
        return sorted(by_rank, reverse=True), sum(load * load for load in loads)

    while True:
        moves = (moved for moved in _moves(cuts, len(prefix) - 1) if all(map(contains, allowed, moved)))
        if (best := min([cuts, *moves], key=imbalance)) == cuts:
            return cuts
        cuts = best


def stage_totals(amounts: Sequence[float], stage_blocks: Sequence[range]) -> list[float]:
    """Each stage's part of amounts that are laid out like `work`."""
    totals = [sum(amounts[1 + block] for block in blocks) for blocks in stage_blocks]
    totals[0] += amounts[0]
    totals[-1] += amounts[-1]
    return totals


def neighbours(stage_blocks: Sequence[range]) -> list[list[range]]:
    """The cuts of a V that are one move away. Its two middle stages share a rank, so they just halve their blocks."""
    cuts, end, middle = [blocks.start for blocks in stage_blocks[1:]], stage_blocks[-1].stop, len(stage_blocks) // 2
    del cuts[middle - 1]
    found = []
    for moved in _moves(cuts, end):
        edges = [0, *moved, end]
        edges.insert(middle, (edges[middle - 1] + edges[middle]) // 2)
        found.append([range(start, stop) for start, stop in pairwise(edges)])
    return found


def _moves(cuts: list[int], end: int) -> list[list[int]]:
    """Every way to give one stage a block more and another a block fewer."""
    moved = (
        [*cuts[:low], *(cut + step for cut in cuts[low : high + 1]), *cuts[high + 1 :]]
        for (low, high), step in product(combinations_with_replacement(range(len(cuts)), 2), (-1, 1))
    )
    return [each for each in moved if each == sorted(each) and each[0] >= 0 and each[-1] <= end]
