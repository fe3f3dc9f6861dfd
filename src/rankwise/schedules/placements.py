"""Ways to put stages on ranks. A placement is the rank of each stage."""

Placement = tuple[int, ...]


def stages_by_rank(placement: Placement) -> list[list[int]]:
    stages: list[list[int]] = [[] for _ in range(max(placement) + 1)]
    for stage, rank in enumerate(placement):
        stages[rank].append(stage)
    return stages


def looped(ranks: int, laps: int) -> Placement:
    """Every lap goes from the first rank to the last."""
    return tuple(range(ranks)) * laps


def zigzag(ranks: int, laps: int) -> Placement:
    """Every other lap goes backwards. Two laps make a V."""
    return tuple(ranks - 1 - rank if lap % 2 else rank for lap in range(laps) for rank in range(ranks))


def subdivided(placement: Placement, parts: int) -> Placement:
    """Each stage cut into neighbours on the same rank."""
    return tuple(rank for rank in placement for _ in range(parts))


def lap_counts(stages_per_rank: int) -> list[int]:
    """The numbers of laps among which a rank's stages can be shared equally."""
    return [laps for laps in range(stages_per_rank, 0, -1) if stages_per_rank % laps == 0]


def regular_placements(ranks: int, stages_per_rank: int) -> list[Placement]:
    """More laps fill the pipeline sooner, and fewer pay less latency."""
    shapes = [(shape(ranks, laps), laps) for laps in lap_counts(stages_per_rank) for shape in (zigzag, looped)]
    return list(dict.fromkeys(subdivided(shape, stages_per_rank // laps) for shape, laps in shapes))
