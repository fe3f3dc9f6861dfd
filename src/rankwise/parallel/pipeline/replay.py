"""Runs one stage of an unmodified model, by running all of its forward with the earlier stages' results replayed.

A *unit* is a block, or a module outside the blocks that has state, such as the embedding. Each unit runs on one stage.
The code between units (masks, rotary tables, scaling) is the model's own, and runs on every stage that reaches it.
A *record* lists what each unit has returned so far. A stage answers calls from the record until it is used up, runs and
records its own units, and leaves the forward by an exception. The record holds only the tensors that a later
stage reads. The others are replayed as NaN-filled placeholders.

Where a block is cut inside, its parts are units too. The earlier stage leaves after its last part. The later one runs
the block with those parts replayed, and records it as a whole, so that no other stage enters it.
"""

import pickle
from collections.abc import Callable, Container, Iterator, MutableMapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.errors import UnsupportedError
from rankwise.module_names import is_within
from rankwise.ops import patch
from rankwise.parallel.pipeline.partition import Stage
from rankwise.parallel.pipeline.serialization import TensorMeta, pack, unpack
from rankwise.parallel.pipeline.structure import ModelStructure
from rankwise.scoped import assigned

_EACH_ONCE = "and every block must run once, in order, with no layer drop"
_CHECKPOINTING = "gradient_checkpointing"

Slot = tuple[int, int]
"""A tensor in the record: the number of the call, and of the tensor among that call's results."""


class UnitResult(NamedTuple):
    """What a unit returned, and the new contents of any arguments that it changed."""

    unit: str
    pickled: bytes
    tensors: list[Tensor | TensorMeta]


RecordedOutputs = list[UnitResult]


class Units:
    """The units of a model whose stages run the modules at `paths`. Make this before any of its weights are dropped."""

    def __init__(self, structure: ModelStructure, paths: Sequence[str], device: torch.device) -> None:
        self.structure, self.device = structure, device
        stateful = [
            (name, m) for name, m in structure.outer if isinstance(m, nn.Dropout) or m.state_dict(keep_vars=True)
        ]
        parts = [(path, structure.model.get_submodule(path)) for path in paths]
        self.names = {module: name for name, module in reversed([*structure.blocks, *parts, *stateful])}
        self.blocks = {block for _, block in structure.blocks}
        self._cut_blocks = [block for name, block in structure.blocks if name not in paths]

    def refuse(self, reason: str, remedy: str = "Use dp or tp instead of pp.") -> NoReturn:
        model = type(self.structure.model).__name__
        raise UnsupportedError(f"{model} cannot be cut into pipeline stages: {reason}. {remedy}")

    @contextmanager
    def intercepted(self, handle: Callable[..., Any]) -> Iterator[None]:
        """Send each call of a unit to `handle(module, call, *args, **kwargs)`, ahead of its hooks."""
        ancestors = self.structure.ancestors
        if any(_compat.compiled_call(module) or hasattr(module, _compat.COMPILED_CHILD) for module in ancestors):
            self.refuse("it is compiled as a whole", "Compile each block instead, with block.compile().")
        # A model's own checkpointing may be turned on after the cut, and would repeat both stages' parts of a block.
        switches = [(vars(block), _CHECKPOINTING, False) for block in self._cut_blocks if _CHECKPOINTING in vars(block)]
        with assigned(switches), patch.intercepted(self.names, handle):
            yield


class StageForward:
    """One microbatch's forward through one stage. `live` are the slots that later stages read; None keeps all."""

    def __init__(self, units: Units, stage: Stage, received: RecordedOutputs, live: Container[Slot] | None) -> None:
        self.units, self.stage, self._received, self._live = units, stage, received, live
        self.record = [call._replace(tensors=self._drop_dead(at, call.tensors)) for at, call in enumerate(received)]
        self._replayed = self._blocks_seen = 0
        self.running: str | None = None
        self._rng_at_cut_block: Tensor | None = None

    @property
    def is_replaying(self) -> bool:
        return self._replayed < len(self._received)

    def run(self, compute_loss: Callable[[], Tensor]) -> Tensor | RecordedOutputs:
        """The loss, on the last stage; on any other, the record for the next."""
        if self.stage.is_empty:
            return self.record
        with self.units.intercepted(self._handle):
            loss = compute_loss()
            if self._blocks_seen < len(self.units.structure.blocks):
                self.units.refuse(f"it skips {self.units.structure.blocks[self._blocks_seen][0]}, {_EACH_ONCE}")
            return loss
        return self.record

    def _handle(self, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.running is not None and not self.is_replaying:
            return call(*args, **kwargs)
        name, is_block = self.units.names[module], module in self.units.blocks
        if is_block:
            self._count_block(module)
        collected = self.units.structure.plan.collected
        arguments = [*args, *kwargs.values(), collected and collected()]
        if is_block and self.stage.ends_inside and self._blocks_seen == self.stage.blocks.stop:
            return _run_uncompiled(call, *args, **kwargs)
        if is_block and self.stage.starts_inside and self._blocks_seen == self.stage.blocks.start + 1:
            call, self._rng_at_cut_block = partial(_run_uncompiled, call), torch.get_rng_state()
        elif self.is_replaying:
            return self._replay(name, arguments)
        if self.stage.is_last:
            return self._compute(name, call, args, kwargs)
        if self._blocks_seen > self.stage.blocks.stop:
            self._end()
        before = [_mutation_key(argument) for argument in arguments]
        output = self._compute(name, call, args, kwargs)
        ends = self._blocks_seen == self.stage.blocks.stop and (is_block or name in self.stage.modules[-1:])
        changes = {place: each for place, each in enumerate(arguments) if _mutation_key(each) != before[place]}
        self._record(name, (output, changes), may_change=not ends)
        if ends:
            self._end()
        return output

    def _count_block(self, block: nn.Module) -> None:
        blocks = self.units.structure.blocks
        if self._blocks_seen == len(blocks) or blocks[self._blocks_seen][1] is not block:
            self.units.refuse(f"it calls {self.units.names[block]} out of turn, {_EACH_ONCE}")
        if not _compat.is_forward_grad_enabled():  # off inside an autograd Function, and on under no_grad
            remedy = "Use use_reentrant=False, or rankwise's own recompute."
            self.units.refuse(f"it calls {self.units.names[block]} under reentrant checkpointing", remedy)
        self._blocks_seen += 1

    def _compute(self, name: str, call: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.running = name
        try:
            return call(*args, **kwargs)
        finally:
            self.running = None

    def _replay(self, name: str, arguments: list[Any]) -> Any:
        while is_within((call := self._received[self._replayed]).unit, name) and call.unit != name:
            self._replayed += 1  # a part of this block, which another stage has finished
        if call.unit != name:
            self.units.refuse(f"one stage called {call.unit} where another called {name}")
        if self._rng_at_cut_block is not None and not torch.equal(self._rng_at_cut_block, torch.get_rng_state()):
            remedy = "Turn dropout on before parallelize, or name a schedule."
            self.units.refuse(f"{self.running} is cut inside, and has begun to draw random numbers", remedy)
        tensors = [self._materialize((self._replayed, number), tensor) for number, tensor in enumerate(call.tensors)]
        output, changes = unpack(call.pickled, tensors)
        for position, contents in changes.items():
            _overwrite(arguments[position], contents)
        self._replayed += 1
        return output

    def _materialize(self, slot: Slot, tensor: Tensor | TensorMeta) -> Tensor:
        # A copy, because the model may go on to change it in place.
        return tensor.fill(self.units.device) if isinstance(tensor, TensorMeta) else tensor.clone()

    def _record(self, name: str, results: Any, may_change: bool) -> None:
        try:
            pickled, tensors = pack(results)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            self.units.refuse(f"{name} returns something that cannot be sent to another process ({error})")
        self.record.append(UnitResult(name, pickled, self._keep(tensors, may_change)))

    def _keep(self, tensors: list[Tensor], may_change: bool) -> list[Tensor | TensorMeta]:
        kept = self._drop_dead(len(self.record), tensors)
        return [tensor.clone() if may_change and isinstance(tensor, Tensor) else tensor for tensor in kept]

    def _drop_dead(self, call: int, tensors: Sequence[Tensor | TensorMeta]) -> list[Tensor | TensorMeta]:
        """Integers have no NaN that would show a placeholder's use, so they are always sent."""
        kept = list(tensors)
        for number, tensor in enumerate(tensors):
            is_dead = self._live is not None and (call, number) not in self._live
            if is_dead and isinstance(tensor, Tensor) and tensor.is_floating_point():
                kept[number] = TensorMeta.of(tensor)
        return kept

    def _end(self) -> NoReturn:
        raise patch.StopForward


def _run_uncompiled(call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Compiled code would not pass the calls of a block's parts to the stage."""
    with torch.compiler.set_stance("force_eager"):
        return call(*args, **kwargs)


def _mutation_key(argument: Any) -> Any:
    """Something that differs once a tensor, list or dict has been changed in place."""
    if isinstance(argument, Tensor):
        return None if argument.is_inference() else _compat.version(argument)
    if isinstance(argument, MutableMapping):
        return [(key, id(value), _mutation_key(value)) for key, value in argument.items()]
    return [(id(value), _mutation_key(value)) for value in argument] if isinstance(argument, list) else None


def _overwrite(argument: Any, contents: Any) -> None:
    if isinstance(argument, Tensor):
        argument.copy_(contents)
    elif isinstance(argument, list):
        argument[:] = contents
    else:
        argument.clear()
        argument.update(contents)
