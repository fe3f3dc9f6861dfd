"""A watched forward pass, which finds what must cross each cut, and refuses a model that replay would get wrong."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from rankwise.distributed import rng
from rankwise.distributed.agreement import together
from rankwise.distributed.group import Group
from rankwise.errors import RankwiseError, TrainingError, UnsupportedError
from rankwise.module_state import preserved
from rankwise.parallel.pipeline.arrangement import Stage
from rankwise.parallel.pipeline.p2p import P2P
from rankwise.parallel.pipeline.replay import Slot, StageForward, Tape, Units
from rankwise.parallel.pipeline.serialization import TensorMeta
from rankwise.parallel.pipeline.shared_values import SharedValues
from rankwise.parallel.pipeline.structure import is_within
from rankwise.parallel.pipeline.watching import storages, tensors_in, watching
from rankwise.schedules import Action

Needs = dict[int, set[Any]]
"""What each stage reads: slots, and the names of weights."""

_CHANCE = ("chance",)
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _AllSlots:
    def __contains__(self, slot: object) -> bool:
        return True


class _TracedStageForward(StageForward):
    """Follows two things through every operator.

    Origins: which slots, weights and random draws a tensor of the replayed part depends on. Whatever the stage's
    own part then reads is needed. Trail: which memory depends on the batch, and the unit that last had it. If such
    memory outlives its unit by any way but the tape, a later stage could be meant to read it.
    """

    def __init__(self, units: Units, stage: Stage, received: Tape, blanks: Mapping[Tensor, str]) -> None:
        super().__init__(units, stage, received, _AllSlots())
        self.needed: set[Any] = set()
        weights = [(weight, name) for name, weight in units.structure.model.named_parameters()]
        self._origins = WeakIdKeyDictionary({tensor: {name} for tensor, name in [*blanks.items(), *weights]})
        self._trail, self._unrecorded = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._shared = SharedValues(units.structure, stage.blocks)

    def watch(self, compute_loss: Callable[[Any], Tensor], microbatch: Any) -> Tensor | Tape:
        with watching(self._observe):
            result = self.run(lambda: compute_loss(tree_map_only(Tensor, self._follow, microbatch)))
        if not self.stage.is_last:
            self._refuse_survivors(self._trail)
        if _CHANCE in self.needed:
            remedy = "Draw them inside a module with weights or an nn.Dropout."
            self.units.refuse("several stages use random numbers that its forward draws outside the blocks", remedy)
        return result

    def _follow(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        self._trail.update(dict.fromkeys(storages([copy])))
        return copy

    def _origins_of(self, tensors: Sequence[Tensor]) -> set[Any]:
        aliases = [alias for tensor in tensors for alias in (tensor, tensor._base) if alias is not None]
        return {origin for alias in aliases for origin in self._origins.get(alias, ())}

    def _observe(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name, tags = operator.__name__.partition(".")[0], getattr(operator, "tags", ())
        if name.endswith("_like") or name.startswith("new_"):
            inputs = []
        if torch.Tag.nondeterministic_seeded in tags and self.running is None and outputs[0].dim() == 0:
            outputs[0].zero_()  # the draw that makes any layer drop happen now, and not in some later step
        self._pass_origins(tags, inputs, outputs)
        self._extend_trail(inputs, outputs, is_collective="c10d" in operator.namespace)

    def _pass_origins(self, tags: Sequence[torch.Tag], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        origins = self._origins_of(inputs)
        if not self.is_replaying or _READS_VALUES.intersection(tags):
            self.needed |= origins
        if self.is_replaying:
            if torch.Tag.nondeterministic_seeded in tags:
                origins.add(_CHANCE)
            for output in outputs:
                self._origins[output if output._base is None else output._base] = origins | self._origins_of([output])

    def _extend_trail(self, inputs: list[Tensor], outputs: list[Tensor], is_collective: bool) -> None:
        if not any(storage in self._trail for storage in storages(inputs)):
            return
        if is_collective:  # a backend's own thread may hold these for a moment longer
            for storage in storages([*inputs, *outputs]):
                self._trail[storage] = self._unrecorded[storage] = None
        for storage in storages(outputs):
            if storage not in self._trail:
                self._trail[storage] = self._unrecorded[storage] = self.running

    def _compute(self, name: str, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = tensors_in((args, kwargs))
        self.needed |= self._origins_of(arguments)
        self._trail.update({storage: name for storage in storages(arguments) if storage in self._trail})
        before = self._shared.read()
        output = super()._compute(name, call, args, kwargs)
        passed = [*args, *kwargs.values(), (collected := self.units.structure.plan.collected) and collected()]
        for value in () if self.stage.is_last else self._shared.changed_since(before, passed):
            remedy = "Return it from the block, keep it in the block's own attribute, or use dp or tp instead of pp."
            self.units.refuse(f"{name} changes {value}, which the later stages would never see", remedy)
        return output

    def _revive(self, slot: Slot, tensor: Tensor | TensorMeta) -> Tensor:
        revived = self._follow(super()._revive(slot, tensor))
        self._origins[revived] = {slot}
        return revived

    def _keep(self, tensors: list[Tensor], may_change: bool) -> list[Tensor | TensorMeta]:
        for storage in storages(tensors):
            self._unrecorded.pop(storage, None)
        return super()._keep(tensors, may_change=True)

    def _end(self) -> NoReturn:
        self._refuse_survivors(self._unrecorded)
        super()._end()

    def _refuse_survivors(self, makers: WeakIdKeyDictionary) -> None:
        def culprits() -> list[str]:
            private = set(map(id, storages(_private_buffers(self.units))))
            return [unit for storage, unit in makers.items() if unit is not None and id(storage) not in private]

        if culprits():
            gc.collect()
        for unit in culprits():
            self.units.refuse(
                f"{unit} keeps a tensor that it does not return (state for a later layer, a cache, or an auxiliary "
                "loss such as a router's), which the other stages would never see",
                "Turn that off, return the tensor from the block, or use dp or tp instead of pp.",
            )


def _private_buffers(units: Units) -> list[Tensor]:
    """Buffers, such as running statistics, that no two blocks share."""
    sharers = Counter(buffer for block in units.blocks for buffer in block.buffers())
    return [buffer for buffer in units.structure.model.buffers() if sharers[buffer] < 2]


def find_wanted(
    units: Units,
    stages: Sequence[Stage],
    blanks: Mapping[Tensor, str],
    group: Group,
    compute_loss: Callable[[Any], Tensor],
    microbatch: Any,
) -> list[set[Slot]]:
    """For each stage, the slots that later stages read. Collective: a fault on any rank is raised on all."""
    post = P2P(group, [Action("F", stage.index, 0) for stage in stages], [stage.rank for stage in stages])
    needs: Needs = {}
    failure: Exception | None = None
    with torch.no_grad(), rng.fork(units.device), preserved(units.structure.model):
        for stage in (stage for stage in stages if stage.rank == group.rank):
            received = post.take(Action("F", stage.index - 1, 0)) if stage.index else []
            result = None
            if received is not None:
                passage = _TracedStageForward(units, stage, received, blanks)
                try:
                    result = passage.watch(compute_loss, microbatch)
                except Exception as error:
                    failure = error
                needs[stage.index] = passage.needed
            if not stage.is_last:
                post.put(Action("F", stage.index, 0), result)
        post.finish()
    needs = {stage: read for found in group.all_gather_object(needs) for stage, read in found.items()}
    try:
        together(partial(_report, failure, group.rank), group)
    except RankwiseError as first:
        failure = failure or first
    if not isinstance(failure, UnsupportedError):  # a blank in place of a weight may be why the forward failed
        _refuse_misplaced(units, stages, needs)
    if failure is not None:
        raise failure
    return [{slot for later in stages[stage.index + 1 :] for slot in needs[later.index]} for stage in stages]


def _report(failure: Exception | None, rank: int) -> None:
    """Raise `failure` as an error that can be sent to other ranks."""
    if isinstance(failure, UnsupportedError):
        raise failure
    if failure is not None:
        raise TrainingError(f"The model's forward failed on pipeline rank {rank}: {failure!r}")


def _refuse_misplaced(units: Units, stages: Sequence[Stage], needs: Needs) -> None:
    """Another stage's weight is as good as absent, even on this rank: its gradient is completed at other times."""
    users = defaultdict(set)
    for index, read in needs.items():
        for name in (origin for origin in read if isinstance(origin, str)):
            users[name].add(index)
    misplaced = sorted(name for name in users if any(name not in stages[index].parameters for index in users[name]))
    for name in misplaced:
        if any(is_within(name, block) for block, _ in units.structure.blocks):
            units.refuse(f"{name} belongs to a block, and another stage reads it")
    ends = {(0,): "first", (len(stages) - 1,): "last", (0, len(stages) - 1): "both"}
    if places := {name: ends.get(tuple(sorted(users[name])), "every") for name in misplaced}:
        remedy = f"Say where weights are used, with Plan(pp={dict(units.structure.plan.pp) | places})."
        units.refuse(f"a stage uses {misplaced[0]}, which it does not hold", remedy)
