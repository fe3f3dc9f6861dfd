"""One rank's part of a model that is cut into stages."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise._compat import keystr, tree_leaves_with_path
from rankwise.distributed import rng
from rankwise.distributed.group import Group
from rankwise.errors import InputError
from rankwise.ops.layers import TORCH_LAYERS, LayerKinds
from rankwise.parallel.pipeline.dataflow import find_live_slots
from rankwise.parallel.pipeline.executor import ActionContext, Executor, ReductionScope, RunStage
from rankwise.parallel.pipeline.p2p import P2P
from rankwise.parallel.pipeline.partition import Partition, Stage, partition_model
from rankwise.parallel.pipeline.profiling import ActionTimer, CostProfiler, Report
from rankwise.parallel.pipeline.replay import RecordedOutputs, Slot, StageForward, Units
from rankwise.parallel.pipeline.structure import FindPieces, ModelStructure, drop_other_stages
from rankwise.plan import Plan
from rankwise.schedules import Action, Costs, Schedule, simulate

Microbatch = Any  # a pytree
ComputeLoss = Callable[[Microbatch], Tensor]


def _no_reduction(names: list[str], final: list[str]) -> nullcontext[None]:
    return nullcontext()


class Pipeline:
    """Cuts `model` in place, drops the weights of other ranks' stages, and runs steps.

    Every method is collective over `group`; on one rank this is gradient accumulation. `peers` is all the ranks
    that must run the same schedule, such as the data- and tensor-parallel copies of this pipeline. With
    `find_pieces`, schedule `auto` may cut inside blocks.

    Attributes:
        stages: all stages, with the rank and the blocks of each.
        blocks: the blocks held here, or their parts where a block is cut inside.
        stage_parameters: the names of the parameters of each stage held here.
        modules: the modules held here, and whether this rank owns each one's buffers and extra state.
        ties: for each parameter that several ranks hold, those ranks. The caller sums their gradients.
        choice_to_repeat: a `choice` for `auto` to make again once it has measured its step, whatever that shows.
    """

    def __init__(
        self,
        model: nn.Module,
        plan: Plan,
        group: Group,
        schedule: str | Schedule = "auto",
        microbatches: int = 1,
        memory_limit: float | None = None,
        peers: Group | None = None,
        kinds: LayerKinds = TORCH_LAYERS,
        find_pieces: FindPieces | None = None,
    ) -> None:
        self._model, self._peers, self._memory_limit = model, peers or group, memory_limit
        self._group = group
        group.open_side_channel()
        group.open_device_messages()
        partition = partition_model(model, plan, group.size, schedule, microbatches, memory_limit, kinds, find_pieces)
        # Tensor parallelism may leave the peers with weights of slightly different sizes, so the first one decides.
        self._set_partition(self._peers.broadcast_object(partition) if group.size > 1 else partition)
        self._tuner = self._partition.tuner if microbatches > 1 else None
        self._is_tuned = False
        self.choice_to_repeat: dict[str, Any] | None = None
        self._timer = ActionTimer(group.device)
        self._live: dict[Any, list[set[Slot]]] = {}

        local = [stage for stage in self.stages if stage.rank == group.rank]
        holders = self._partition.parameter_ranks()
        self.stage_parameters = [list(stage.parameters) for stage in local]
        self.modules = {name: True for name, _ in model.named_modules(remove_duplicate=False)}
        self.ties = {name: ranks for name, ranks in holders.items() if len(ranks) > 1}
        paths = [path for stage in local for path in stage.modules]
        self.blocks = list(dict.fromkeys(map(model.get_submodule, paths)))
        self._units: Units | None = None
        if len(self.stages) > 1:
            structure = ModelStructure(model, plan)
            all_paths = [path for stage in self.stages for path in stage.modules]
            self._units = Units(structure, all_paths, group.device)
            self.modules = structure.held_modules(paths, first=local[0].index == 0, last=local[-1].is_last)
            names = {name for name, ranks in holders.items() if group.rank in ranks}
            self._placeholders = drop_other_stages(structure, all_paths, self.blocks, names, group.device)

    def _set_partition(self, partition: Partition) -> None:
        self._partition, self.schedule, self.stages = partition, partition.schedule, partition.stages
        ends = {span.action: span.end for row in simulate(self.schedule, partition.costs).spans for span in row}
        self._order = sorted(self.schedule.order, key=ends.__getitem__)

    @property
    def wait_seconds(self) -> float:
        """How long this rank waited for other stages in the last `run`. Not collective."""
        return self._timer.idle_seconds() if self._group.size > 1 else 0.0

    def check(self, microbatch: Microbatch, compute_loss: ComputeLoss) -> None:
        """Refuse, on every rank, a model that cannot be cut rightly. Changes no weight, buffer or random state."""
        self._stage_runner([microbatch], compute_loss)

    def run(
        self,
        microbatches: Sequence[Microbatch],
        compute_loss: ComputeLoss,
        reducing_gradients: ReductionScope = _no_reduction,
    ) -> Tensor:
        """Add one step's gradients, and return the sum of its losses: 0 on ranks that lack the last stage.

        Every rank passes the same microbatches. `compute_loss` calls the whole model and returns a scalar.
        """
        count = len(microbatches)
        if not 0 < count <= self.schedule.microbatches:
            raise InputError(f"A step takes 1 to {self.schedule.microbatches} microbatches, not {count}.")
        forward = self._stage_runner(microbatches, compute_loss)
        order = [action for action in self._order if action.microbatch < count]
        tuner = None if self._is_tuned or count == 1 else self._tuner
        profiler = CostProfiler(len(self.stages), self._group.device) if tuner else None
        self._timer = ActionTimer(self._group.device)
        with torch.enable_grad(), self._seeded(forward) as seeded:
            loss = self._execute(order, seeded, reducing_gradients, partial(self._profiling, profiler))
        if tuner and profiler:
            costs = profiler.agreed_costs(self._timer.intervals(), self._group.size, self._peers)
            self._set_tuned(tuner.best(costs, self.schedule), costs)
            self.restore(self.choice_to_repeat)
        return loss

    @torch.inference_mode(False)  # it would hide the changes that blocks make in place
    @torch.no_grad()
    def evaluate(self, microbatches: Sequence[Microbatch], compute_loss: ComputeLoss, seeded: bool = False) -> Tensor:
        """The sum of the losses of any number of microbatches, by forward passes alone.

        `seeded` draws the random numbers that `run` would.
        """
        total, most = torch.zeros((), device=self._group.device), self.schedule.microbatches
        for start in range(0, len(microbatches), most):
            some = microbatches[start : start + most]
            order = [action for action in self._order if action.kind == "F" and action.microbatch < len(some)]
            forward = self._stage_runner(some, compute_loss)
            with self._seeded(forward) if seeded else nullcontext(forward) as forward:
                total = total + self._execute(order, forward, _no_reduction, nullcontext)
        return total

    def _execute(
        self, order: list[Action], forward: RunStage, reducing_gradients: ReductionScope, context: ActionContext
    ) -> Tensor:
        stage_ranks = self.schedule.stage_ranks
        actions = [action for action in order if stage_ranks[action.stage] == self._group.rank]
        p2p = P2P(self._group, order, stage_ranks)
        losses = Executor(self.stages, actions, p2p, forward, reducing_gradients).run(context)
        return sum((loss.float() for loss in losses), torch.zeros((), device=self._group.device))

    def _stage_runner(self, microbatches: Sequence[Microbatch], compute_loss: ComputeLoss) -> RunStage:
        units = self._units
        if units is None:
            return lambda stage, number, record: compute_loss(microbatches[number])
        # Other inputs, or another mode, may send the model's forward down another path.
        inputs = {keystr(keys) for keys, leaf in tree_leaves_with_path(microbatches[0]) if isinstance(leaf, Tensor)}
        path = (self._model.training, frozenset(inputs))
        is_new = path not in self._live
        if self._peers.size > self._group.size:  # all trace if any does, since experts' blocks communicate
            is_new = self._peers.on_any_rank(is_new)
        if is_new:
            self._live[path] = find_live_slots(
                units, self.stages, self._placeholders, self._group, compute_loss, microbatches[0]
            )

        def forward(stage: Stage, number: int, record: RecordedOutputs) -> Tensor | RecordedOutputs:
            stage_forward = StageForward(units, stage, record, self._live[path][stage.index])
            return stage_forward.run(partial(compute_loss, microbatches[number]))

        return forward

    @contextmanager
    def _seeded(self, forward: RunStage) -> Iterator[RunStage]:
        """`forward`, with random numbers that do not depend on the order in which the schedule runs it."""

        def seeded(stage: Stage, microbatch: int, record: RecordedOutputs) -> Any:
            reseed(stage.index, microbatch)
            return forward(stage, microbatch, record)

        if len(self.stages) == 1:
            yield forward
        else:
            with rng.seeded_passes(self._group.device) as reseed:
                yield seeded

    @contextmanager
    def _profiling(self, profiler: CostProfiler | None, action: Action) -> Iterator[None]:
        with self._timer.timing(action), profiler.measuring(action) if profiler else nullcontext():
            yield

    def _set_tuned(self, schedule: Schedule, costs: Costs) -> None:
        self._set_partition(replace(self._partition, schedule=schedule, costs=costs))
        self._is_tuned = True

    def choice(self) -> dict[str, Any] | None:
        """What `auto` has chosen, as JSON data for `restore`; None if there has been no choice. Not collective."""
        if not self._is_tuned:
            return None
        return {
            "ranks": [list(map(list, row)) for row in self.schedule.ranks],
            "costs": asdict(self._partition.costs),
            "fits": self._tuning_key(),
        }

    def restore(self, choice: dict[str, Any] | None) -> None:
        """Keep an earlier run's choice, unless it was made for other stages, microbatches or memory."""
        if self._tuner and choice is not None and choice["fits"] == self._tuning_key():
            self._set_tuned(Schedule(choice["ranks"], "auto"), Costs(**choice["costs"]))

    def _tuning_key(self) -> dict[str, Any]:
        stages = [[stage.rank, len(stage.modules)] for stage in self.stages]
        return {"stages": stages, "microbatches": self.schedule.microbatches, "memory_limit": self._memory_limit}

    def report(self) -> Report:
        """The timeline of the last `run`, from every rank of the pipeline."""
        if not (intervals := self._timer.intervals()):
            raise InputError("There is no step to report yet. Run one first.")
        of_ranks = self._group.all_gather_object(intervals)
        # What ran, which may have had fewer microbatches, or have been the step that `auto` measured.
        return Report(Schedule([[each.action for each in row] for row in of_ranks], self.schedule.name), of_ranks)
