"""Ways to put stages on ranks. A placement is the rank of each stage."""

Placement = tuple[int, ...]


def stages_by_rank(placement: Placement) -> list[list[int]]:
    stages: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for stage, rank in enumerate(placement):
        stages[rank].append(stage)
    return stages


def looped(ranks: int, loops: int) -> Placement:
    """Every loop over the ranks goes from the first to the last, as in interleaved 1F1B."""
    return tuple(range(ranks)) * loops


def zigzag(ranks: int, loops: int) -> Placement:
    """Every other loop goes backwards. Two loops make a V."""
    return tuple(ranks - 1 - rank if loop % 2 else rank for loop in range(loops) for rank in range(ranks))


def subdivided(placement: Placement, parts: int) -> Placement:
    """Each stage cut into neighbours on the same rank."""
    return tuple(rank for rank in placement for _ in range(parts))


def loop_counts(stages_per_rank: int) -> list[int]:
    """The numbers of loops among which a rank's stages can be shared equally."""
    return [loops for loops in range(stages_per_rank, 0, -1) if stages_per_rank % loops == 0]


def regular_placements(ranks: int, stages_per_rank: int) -> list[Placement]:
    """More loops fill the pipeline sooner, and fewer pay less latency."""
    shapes = [(shape(ranks, loops), loops) for loops in loop_counts(stages_per_rank) for shape in (zigzag, looped)]
    return list(dict.fromkeys(subdivided(shape, stages_per_rank // loops) for shape, loops in shapes))
