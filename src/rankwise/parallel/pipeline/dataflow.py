"""A traced forward pass, which finds the tensors that each stage must send, and refuses what replay would get wrong."""

import gc
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _compat
from rankwise._compat import tensors_in, tree_map_only
from rankwise.distributed import rng
from rankwise.distributed.group import Group
from rankwise.errors import RankwiseError, TrainingError, UnsupportedError
from rankwise.module_names import is_within
from rankwise.module_state import preserved
from rankwise.ops.attention.mask import is_cached_mask
from rankwise.parallel.pipeline.p2p import P2P
from rankwise.parallel.pipeline.partition import Stage
from rankwise.parallel.pipeline.replay import RecordedOutputs, Slot, StageForward, Units
from rankwise.parallel.pipeline.serialization import TensorMeta
from rankwise.parallel.pipeline.structure import ModelStructure
from rankwise.parallel.pipeline.tracing import storages, tracing
from rankwise.schedules import Action

Needs = dict[int, set[Any]]
"""What each stage reads: slots, and the names of weights."""

_PLAIN = (bool, int, float, str, type(None))
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_RANDOM = ("random",)  # the origin of random draws: neither a slot nor a weight's name
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class _TracedStageForward(StageForward):
    """Runs two analyses over the operators of a stage.

    Liveness: `_origins` maps each tensor of the replayed part to the slots, weights and random draws that it depends
    on. Those that the stage's own part then reads are `needed`.

    Escape: `_tainted` maps each storage that depends on the batch to the unit that last had it. If one outlives that
    unit other than in the record, a later stage could be meant to read it.
    """

    def __init__(
        self, units: Units, stage: Stage, received: RecordedOutputs, placeholders: Mapping[Tensor, str]
    ) -> None:
        super().__init__(units, stage, received, live=None)
        self.needed: set[Any] = set()
        weights = [(weight, name) for name, weight in units.structure.model.named_parameters()]
        self._origins = WeakIdKeyDictionary({tensor: {name} for tensor, name in [*placeholders.items(), *weights]})
        self._tainted, self._unrecorded = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._shared = SharedValues(units.structure, stage.blocks)

    def trace(self, compute_loss: Callable[[Any], Tensor], microbatch: Any) -> Tensor | RecordedOutputs:
        with tracing(self._observe):
            result = self.run(lambda: compute_loss(tree_map_only(Tensor, self._taint, microbatch)))
        if not self.stage.is_last:
            self._refuse_escapes(self._tainted)
        if _RANDOM in self.needed:
            remedy = "Draw them inside a module with weights or an nn.Dropout."
            self.units.refuse("several stages use random numbers that its forward draws outside the blocks", remedy)
        return result

    def _taint(self, tensor: Tensor) -> Tensor:
        copy = tensor.clone()
        self._tainted.update(dict.fromkeys(storages([copy])))
        return copy

    def _origins_of(self, tensors: Sequence[Tensor]) -> set[Any]:
        aliases = [alias for tensor in tensors for alias in (tensor, _compat.view_base(tensor)) if alias is not None]
        return {origin for alias in aliases for origin in self._origins.get(alias, ())}

    def _observe(self, operator: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name, tags = operator.__name__.partition(".")[0], getattr(operator, "tags", ())
        if name.endswith("_like") or name.startswith("new_"):
            inputs = []
        if torch.Tag.nondeterministic_seeded in tags and self.running is None and outputs[0].dim() == 0:
            outputs[0].zero_()  # forces any layer drop to happen now, where it is refused, and not in a later step
        self._propagate_origins(tags, inputs, outputs)
        self._propagate_taint(inputs, outputs, is_collective="c10d" in operator.namespace)

    def _propagate_origins(self, tags: Sequence[torch.Tag], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        origins = self._origins_of(inputs)
        if not self.is_replaying or _READS_VALUES.intersection(tags):
            self.needed |= origins
        if self.is_replaying:
            if torch.Tag.nondeterministic_seeded in tags:
                origins.add(_RANDOM)
            for output in outputs:
                base = _compat.view_base(output)
                self._origins[output if base is None else base] = origins | self._origins_of([output])

    def _propagate_taint(self, inputs: list[Tensor], outputs: list[Tensor], is_collective: bool) -> None:
        if not any(storage in self._tainted for storage in storages(inputs)):
            return
        if is_collective:  # a backend's own thread may hold these for a moment longer
            for storage in storages([*inputs, *outputs]):
                self._tainted[storage] = self._unrecorded[storage] = None
        for storage in storages(outputs):
            if storage not in self._tainted:
                self._tainted[storage] = self._unrecorded[storage] = self.running

    def _compute(self, name: str, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        arguments = tensors_in((args, kwargs))
        self.needed |= self._origins_of(arguments)
        self._tainted.update({storage: name for storage in storages(arguments) if storage in self._tainted})
        before = self._shared.read()
        output = super()._compute(name, call, args, kwargs)
        passed = [*args, *kwargs.values(), (collected := self.units.structure.plan.collected) and collected()]
        for value in () if self.stage.is_last else self._shared.changed_since(before, passed):
            remedy = "Return it from the block, keep it in the block's own attribute, or use dp or tp instead of pp."
            self.units.refuse(f"{name} changes {value}, which the later stages would never see", remedy)
        return output

    def _materialize(self, slot: Slot, tensor: Tensor | TensorMeta) -> Tensor:
        received = self._taint(super()._materialize(slot, tensor))
        self._origins[received] = {slot}
        return received

    def _keep(self, tensors: list[Tensor], may_change: bool) -> list[Tensor | TensorMeta]:
        for storage in storages(tensors):
            self._unrecorded.pop(storage, None)
        return super()._keep(tensors, may_change=True)

    def _end(self) -> NoReturn:
        self._refuse_escapes(self._unrecorded)
        super()._end()

    def _refuse_escapes(self, owners: WeakIdKeyDictionary) -> None:
        def escaped_from() -> list[str]:
            private = set(map(id, storages(_private_buffers(self.units))))
            kept = [(storage, unit) for storage, unit in owners.items() if not is_cached_mask(storage)]
            return [unit for storage, unit in kept if unit is not None and id(storage) not in private]

        if escaped_from():
            gc.collect()
        for unit in escaped_from():
            self.units.refuse(
                f"{unit} keeps a tensor that it does not return (state for a later layer, a cache, or an auxiliary "
                "loss such as a router's), which the other stages would never see",
                "Turn that off, return the tensor from the block, or use dp or tp instead of pp.",
            )


def _private_buffers(units: Units) -> list[Tensor]:
    """Buffers, such as running statistics, that no two blocks share."""
    sharers = Counter(buffer for block in units.blocks for buffer in block.buffers())
    return [buffer for buffer in units.structure.model.buffers() if sharers[buffer] < 2]


def find_live_slots(
    units: Units,
    stages: Sequence[Stage],
    placeholders: Mapping[Tensor, str],
    group: Group,
    compute_loss: Callable[[Any], Tensor],
    microbatch: Any,
) -> list[set[Slot]]:
    """For each stage, the slots that later stages read. Collective: an error on any rank is raised on all."""
    p2p = P2P(group, [Action("F", stage.index, 0) for stage in stages], [stage.rank for stage in stages])
    needs: Needs = {}
    failure: Exception | None = None
    with torch.no_grad(), rng.fork(units.device), preserved(units.structure.model):
        for stage in (stage for stage in stages if stage.rank == group.rank):
            received = p2p.recv(Action("F", stage.index - 1, 0)) if stage.index else []
            result = None
            if received is not None:
                traced = _TracedStageForward(units, stage, received, placeholders)
                try:
                    result = traced.trace(compute_loss, microbatch)
                except Exception as error:
                    failure = error
                needs[stage.index] = traced.needed
            if not stage.is_last:
                p2p.send(Action("F", stage.index, 0), result)
        p2p.finish()
    found = group.all_gather_object((needs, failure and _picklable(failure, group.rank)))
    needs = {stage: read for each, _ in found for stage, read in each.items()}
    failure = failure or next((error for _, error in found if error), None)
    if not isinstance(failure, UnsupportedError):  # a placeholder in place of a weight may be why the forward failed
        _refuse_misplaced(units, stages, needs)
    if failure is not None:
        raise failure
    return [{slot for later in stages[stage.index + 1 :] for slot in needs[later.index]} for stage in stages]


def _picklable(failure: Exception, rank: int) -> RankwiseError:
    if isinstance(failure, UnsupportedError):
        return failure
    return TrainingError(f"The model's forward failed on pipeline rank {rank}: {failure!r}")


def _refuse_misplaced(units: Units, stages: Sequence[Stage], needs: Needs) -> None:
    """A stage may not read another stage's weight, even on the same rank: its gradient is reduced at another time."""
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


class SharedValues:
    """The Python values through which `blocks` could pass state to another stage, unseen by operators.

    These are the attributes of the blocks' ancestors, and of objects that `blocks` share with the rest of the model.
    """

    def __init__(self, structure: ModelStructure, blocks: range) -> None:
        own = {module for number in blocks for module in structure.blocks[number][1].modules()}
        later = {module for _, block in structure.blocks[blocks.stop :] for module in block.modules()}
        seen_by_others = {id(held) for module in (*structure.ancestors, *later) for _, held in _referents(module)}
        self._objects = [(type(module).__name__, module) for module in (*structure.ancestors, *own & later)]
        self._objects += {
            id(held): (name, held) for module in own for name, held in _referents(module) if id(held) in seen_by_others
        }.values()

    def read(self) -> dict[tuple[int, str], str]:
        return {
            (number, f"{name}.{key}"): repr(value)
            for number, (name, held) in enumerate(self._objects)
            for key, value in _items(held)
            if _is_plain(value)
        }

    def changed_since(self, earlier: dict[tuple[int, str], str], arguments: list[Any]) -> list[str]:
        """Changes to a list or dict among a block's `arguments` are sent on, so they do not count."""
        sent = {id(argument) for argument in arguments if isinstance(argument, list | dict)}
        changes = (place for place, _ in self.read().items() ^ earlier.items())
        return sorted({name for number, name in changes if id(self._objects[number][1]) not in sent})


def _referents(module: nn.Module) -> Iterator[tuple[str, Any]]:
    """The containers and objects in a module's attributes."""
    for name, value in _items(module):
        if not isinstance(value, (*_PLAIN, Tensor)) and (isinstance(value, nn.Module) or not callable(value)):
            yield name, value


def _items(held: Any) -> list[tuple[Any, Any]]:
    if isinstance(held, dict):
        return list(held.items())
    if isinstance(held, list):
        return list(enumerate(held))
    return [(key, value) for key, value in getattr(held, "__dict__", {}).items() if key not in _MODULE_INTERNALS]


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, list | tuple) and all(isinstance(v, _PLAIN) for v in value))
