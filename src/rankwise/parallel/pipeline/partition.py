"""Which blocks and weights each stage has, and the schedule that a run starts with. Needs no processes."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from torch import nn

from rankwise.errors import InputError, UnsupportedError
from rankwise.ops.layers import TORCH_LAYERS, LayerKinds
from rankwise.parallel.pipeline.balance import balance
from rankwise.parallel.pipeline.structure import FindPieces, ModelStructure, Piece
from rankwise.parallel.pipeline.tuning import ScheduleTuner
from rankwise.plan import Plan
from rankwise.schedules import KINDS, Costs, Schedule, named, simulate

_KEPT_BY_TAIL = 2 / 3  # of a cut block's activations: the MLP's stay on the stage that runs its last layer


@dataclass(frozen=True)
class Stage:
    """A block that is cut inside is among the `blocks` of both stages, and each has its own parts in `modules`."""

    index: int
    rank: int
    blocks: range
    parameters: tuple[str, ...]
    is_last: bool
    modules: tuple[str, ...] = ()
    starts_inside: bool = False
    ends_inside: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to compute, as happens when there are more stages than blocks."""
        return not (self.blocks or self.index == 0 or self.is_last)


@dataclass(frozen=True)
class Partition:
    """Stages, their schedule, the costs that it was simulated with, and the tuner if the schedule is `auto`."""

    stages: Sequence[Stage]
    schedule: Schedule
    costs: Costs
    tuner: ScheduleTuner | None = None

    def parameter_ranks(self) -> dict[str, tuple[int, ...]]:
        """The ranks that hold each parameter."""
        ranks: dict[str, set[int]] = {}
        for stage in self.stages:
            for name in stage.parameters:
                ranks.setdefault(name, set()).add(stage.rank)
        return {name: tuple(sorted(held)) for name, held in ranks.items()}


def partition_model(
    model: nn.Module,
    plan: Plan,
    ranks: int,
    schedule: str | Schedule,
    microbatches: int,
    memory_limit: float | None,
    kinds: LayerKinds,
    find_pieces: FindPieces | None,
) -> Partition:
    _check_request(ranks, schedule, microbatches, memory_limit)
    if ranks > 1:
        _refuse_too_many_ranks(ModelStructure(model, plan), ranks)
    if isinstance(schedule, str) and (ranks == 1 or schedule != "auto"):
        schedule = named("1f1b" if ranks == 1 else schedule, ranks, microbatches)
    if isinstance(schedule, Schedule) and len(schedule.stage_ranks) == 1:
        paths = () if plan.blocks is None else tuple(path for path, _ in ModelStructure(model, plan).blocks)
        names = tuple(name for name, _ in model.named_parameters())
        return Partition([Stage(0, 0, range(len(paths)), names, is_last=True, modules=paths)], schedule, Costs())
    structure = ModelStructure(model, plan)
    pieces: list[list[Piece]] = [[(path,)] for path, _ in structure.blocks]
    work = structure.work(kinds, pieces)
    stage_ranks = schedule.stage_ranks if isinstance(schedule, Schedule) else _automatic_stage_ranks(work, ranks)
    tuner = ScheduleTuner(work, balance(work, stage_ranks), tuple(stage_ranks), microbatches, memory_limit)
    if not isinstance(schedule, Schedule):
        tuner = tuner.rebalance()
        if find_pieces and tuner.is_uneven() and (finer := find_pieces(model, [each for _, each in structure.blocks])):
            tuner = tuner.cut_inside(structure.work(kinds, finer), list(map(len, finer)))
            pieces = finer if tuner.has_inner_cuts else pieces
    stages = [_make_stage(structure, pieces, index, stage_ranks, span) for index, span in enumerate(tuner.stage_blocks)]
    _refuse_idle_ranks(structure, stages, ranks)
    if isinstance(schedule, Schedule):
        return Partition(stages, schedule, tuner.estimate)
    return Partition(stages, tuner.first_schedule(), tuner.estimate, tuner)


def _check_request(ranks: int, schedule: str | Schedule, microbatches: int, memory_limit: float | None) -> None:
    if not isinstance(schedule, Schedule) and schedule not in ("auto", *KINDS):
        raise InputError(f"There is no schedule {schedule!r}. Use auto, {', '.join(KINDS)} or a Schedule.")
    if isinstance(schedule, Schedule) and (len(schedule.ranks), schedule.microbatches) != (ranks, microbatches):
        raise InputError(
            f"The schedule is for {len(schedule.ranks)} ranks and {schedule.microbatches} microbatches, "
            f"but the run has pp={ranks} and {microbatches} microbatches. Make them agree."
        )
    if memory_limit is not None and schedule != "auto":
        raise InputError("A memory limit guides the search of schedule 'auto'. Drop the limit, or use auto.")


def _automatic_stage_ranks(work: Sequence[int], ranks: int) -> tuple[int, ...]:
    """A V, where there are blocks enough: it idles least, and keeps a tied embedding and head on one rank."""
    straight = tuple(range(ranks))
    return straight + straight[::-1] if sum(map(bool, work[1:])) >= 2 * ranks else straight


def _make_stage(
    structure: ModelStructure, pieces: list[list[Piece]], index: int, stage_ranks: Sequence[int], span: range
) -> Stage:
    """`span` counts the `pieces` of all blocks."""
    starts = list(accumulate(map(len, pieces), initial=0))
    blocks = range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop))
    paths: list[str] = []
    for number in blocks:
        own = [piece for at, piece in enumerate(pieces[number], starts[number]) if at in span]
        paths += [structure.blocks[number][0]] if own == pieces[number] else [path for piece in own for path in piece]
    first, last = index == 0, index == len(stage_ranks) - 1
    held = {parameter for path in paths for parameter in structure.model.get_submodule(path).parameters()}
    if blocks or first or last:
        held.update(structure.outer_parameters(first, last))
    names = tuple(name for name, parameter in structure.model.named_parameters() if parameter in held)
    inside = span.start not in starts, span.stop not in starts
    return Stage(index, stage_ranks[index], blocks, names, last, tuple(paths), *inside)


def _refuse_too_many_ranks(structure: ModelStructure, ranks: int) -> None:
    """Before the stages are balanced, which would take minutes. The embedding and the head can each fill a rank."""
    if ranks > (blocks := len(structure.blocks)) + 2:
        raise UnsupportedError(
            f"pp={ranks} cannot split {type(structure.model).__name__}: its {blocks} blocks leave ranks with no "
            f"weights. Use pp of {blocks} or less."
        )


def _refuse_idle_ranks(structure: ModelStructure, stages: Sequence[Stage], ranks: int) -> None:
    used = len({stage.rank for stage in stages if stage.parameters})
    if used < ranks:
        raise UnsupportedError(
            f"pp={ranks} cannot split {type(structure.model).__name__}: its {len(structure.blocks)} blocks leave "
            f"{ranks - used} of the ranks with no weights under this schedule. Use pp of {used} or less."
        )


@dataclass(frozen=True)
class RankPartition:
    """What one pipeline rank holds.

    Attributes:
        blocks: the blocks of each of its stages.
        parameters: the names of its parameters.
        live_microbatches: its peak of activations, in microbatches through all of its blocks.
        live_heads: the most microbatches that it holds between the head's forward and weight gradient.
    """

    blocks: list[range]
    parameters: list[str]
    live_microbatches: float
    live_heads: float


def preview(
    model: nn.Module,
    plan: Plan,
    ranks: int,
    schedule: str | Schedule = "auto",
    microbatches: int = 1,
    memory_limit: float | None = None,
    w_memory: float = 1,
    kinds: LayerKinds = TORCH_LAYERS,
    find_pieces: FindPieces | None = None,
) -> list[RankPartition]:
    """What `Pipeline` would give each rank. The model is left as it is, and may be on the meta device.

    `w_memory` is what a block holds while its W waits, as a multiple of what it holds after F.
    """
    partition = partition_model(model, plan, ranks, schedule, microbatches, memory_limit, kinds, find_pieces)
    stages, parameter_ranks = partition.stages, partition.parameter_ranks()

    def peaks(memory: list[float], kept: float) -> Sequence[float]:
        return simulate(partition.schedule, Costs(memory=memory, w_memory=kept)).peaks

    sizes = [
        len(stage.blocks) - stage.starts_inside * (1 - _KEPT_BY_TAIL) - stage.ends_inside * _KEPT_BY_TAIL
        for stage in stages
    ]
    in_blocks = peaks(sizes, w_memory)
    in_heads = peaks([stage.is_last for stage in stages], 1)
    parts = []
    for rank in range(ranks):
        blocks = [stage.blocks for stage in stages if stage.rank == rank]
        names = [name for name, held in parameter_ranks.items() if rank in held]
        parts.append(RankPartition(blocks, names, in_blocks[rank] / max(sum(map(len, blocks)), 1), in_heads[rank]))
    return parts
