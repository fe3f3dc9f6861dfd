"""Proves which modules treat each token alone, by watching every operator of the model on a few short batches.

Only shapes and operators count, never values. So the weights are zeros that take no memory, matmuls are skipped, and
a convolution that starts as the identity is found as surely as any other.
"""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from rankwise import _compat
from rankwise._compat import tensors_in, tree_leaves
from rankwise.distributed import rng
from rankwise.errors import UnsupportedError
from rankwise.module_state import evaluating
from rankwise.ops import patch
from rankwise.parallel.context.plan import (
    Attend,
    Boundary,
    ContextPlan,
    Family,
    Place,
    input_shape,
    map_arguments,
    map_tensors,
)
from rankwise.parallel.context.tracing import tokenwise
from rankwise.parallel.context.tracing.lengths import LengthWatcher

_PRIMES = (47, 43, 41, 37, 31, 29, 23, 19, 17, 13, 11, 7, 5)
_KEYS = 4


def trace_model(model: nn.Module, blocks: Sequence[nn.Module], family: Family) -> ContextPlan:
    """The same on every rank, with no communication. The model may be on the meta device."""
    trace = _Trace(model, blocks, family)
    sizes = {size for tensor in (*model.parameters(), *model.buffers()) for size in tensor.shape}
    longest = family.longest_row(model) or _PRIMES[0] + 3
    primes = [each for each in _PRIMES if each < longest - 2 and not any(size and size % each == 0 for size in sizes)]
    if len(primes) < 2:
        trace.refuse(f"its rows hold at most {longest} tokens, which is too few to trace")
    long, short = primes[0], primes[len(primes) // 2]
    # With one number of rows, a reshape that mixes tokens could pass for one that only splits off the rows.
    batches = (2, long, False, True), (3, short, True, True), (2, short, True, False)
    for rows, length, has_options, is_training in batches:
        try:
            trace.run(rows, length, has_options, is_training)
        except UnsupportedError:
            raise
        except Exception as error:  # the model's own code
            trace.refuse(f"its forward fails on {rows} rows of {length} token ids ({type(error).__name__}: {error})")
    return trace.plan()


@dataclass(eq=False)
class _Call:
    """One call of a module. A *region* is a block, or a module that the blocks' caller runs after the last one."""

    module: nn.Module
    parent: "_Call | None"
    is_region: bool = False
    has_rows: bool = False
    attends: bool = False
    boundary: Boundary = field(default_factory=Boundary)

    def lineage(self) -> Iterator["_Call"]:
        yield self
        yield from self.parent.lineage() if self.parent else ()

    @property
    def region(self) -> "_Call | None":
        return next((call for call in self.lineage() if call.is_region), None)


_Result = tuple[nn.Module, Place]
"""One of the tensors that a region returns."""


class _Trace(_compat.TorchDispatchMode):
    """Each call owns the tensors that it made, and copies of its arguments and of its children's results.

    So a call that reads another's tensor got it by a side channel, and the two must agree on whole rows or local ones.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[nn.Module], family: Family) -> None:
        super().__init__()
        self._model, self._blocks, self._family = model, list(blocks), family
        self._calls: list[_Call] = []
        self._mixers: set[nn.Module] = set()
        self._links: set[tuple[_Call, _Call]] = set()
        self._passed_on: set[_Result] = set()
        self._read_outside: set[_Result] = set()
        self._numbers: dict[tuple[nn.Module, bool], dict[int, list[Any]]] = defaultdict(dict)
        self._current = self._outside = _Call(model, None)
        self._owners, self._unwritten = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._rows, self._length, self._is_training = 0, 0, True
        self._after_blocks: _Call | None = None

    def refuse(self, reason: str) -> NoReturn:
        raise UnsupportedError(
            f"The rows of {type(self._model).__name__} cannot be split over cp: {reason}. Use tp, dp or pp instead."
        )

    def run(self, rows: int, length: int, has_options: bool, is_training: bool) -> None:
        self._rows, self._length, self._is_training, model = rows, length, is_training, self._model
        device = next((weight.device for weight in model.parameters() if not weight.is_meta), torch.device("cpu"))
        tensors = {
            name: torch.zeros((), dtype=tensor.dtype, device=device).expand(tensor.shape)
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        tensors |= {name: held.to(device, copy=True) for name, held in model.named_buffers() if not held.is_meta}
        args, kwargs = self._family.call(model, torch.full((rows, length), 2, device=device), has_options)
        with (
            torch.no_grad(),
            nullcontext() if is_training else evaluating(model),
            rng.fork(device),
            _dropping_caches(model),
            torch.compiler.set_stance("force_eager"),
            patch.intercepted(model.modules(), self._call),
            self._family.around_attention([model], self._attend),
        ):
            with LengthWatcher(length, self._note_mixing), self:
                torch.func.functional_call(model, tensors, args, kwargs)
            if any(map(self._is_kept_local, self._owners.values())):
                gc.collect()
            self._links |= {(self._outside, owner) for owner in self._owners.values() if self._is_kept_local(owner)}
        self._owners.clear()

    def _note_mixing(self) -> None:
        if self._current.region is not None:
            self._mixers.add(self._current.module)

    def _is_kept_local(self, owner: _Call | _Result) -> bool:
        """Of a tensor that outlives the forward, where any code may read it."""
        return isinstance(owner, _Call) and self._is_local(owner)

    # Operators.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name, call = kwargs or {}, tokenwise.name_of(operator), self._current
        if name in ("mm", "addmm", "bmm", "grouped_mm"):
            left, right = args[1:3] if name == "addmm" else args[:2]
            result = right.new_zeros((*left.shape[:-1], right.shape[-1]))
        elif _compat.is_mutating(operator) and isinstance(args[0], Tensor) and 0 in args[0].stride():
            result = args[0]  # a weight, whose elements all share one address here
        else:
            result = operator(*args, **kwargs)
        inputs, outputs = tensors_in((args, kwargs)), tensors_in(result)
        if torch.Tag.nondeterministic_seeded in operator.tags and not self._has_tokens(outputs[0]):
            if call.region is not None:  # all ranks must make the same draw for a row, as in stochastic depth
                self._mixers.add(call.region.module)
            if outputs[0].dim() == 0:
                outputs[0].fill_(1)  # no layer drop
        if name == "expand" and not self._has_tokens(inputs[0]):
            outputs = [result := result.clone()] if self._has_tokens(result) else outputs

        for tensor in filter(self._has_tokens, inputs):
            self._read(tensor, call)
        if call.region is not None:
            if not tokenwise.is_tokenwise(operator, args, kwargs, inputs, outputs, self._length):
                self._note_mixing()
            self._check_written(operator, name, inputs, outputs)
            # A number that differs between two lengths was computed from the length.
            numbers = self._numbers[call.module, self._is_training].setdefault(self._length, [])
            if tokenwise.is_elementwise(operator) or name == "scalar_tensor":
                numbers += [repr(each) for each in (*args, *kwargs.values()) if isinstance(each, int | float)]
            elif name == "lift_fresh" and result.numel() <= _KEYS:
                numbers.append(repr(result.tolist()))
        for tensor in filter(self._has_tokens, outputs):
            self._owners.setdefault(tensor.untyped_storage(), call)
        return result

    def _has_tokens(self, tensor: Tensor) -> bool:
        return bool(tokenwise.token_dims(tensor, self._length))

    def _owner(self, tensor: Tensor) -> _Call | _Result:
        return self._owners.get(tensor.untyped_storage(), self._outside) if type(tensor) is Tensor else self._outside

    def _read(self, tensor: Tensor, call: _Call) -> None:
        owner = self._owner(tensor)
        if not isinstance(owner, _Call):
            self._read_outside.add(owner)
            owner = self._outside
        if owner is not call:
            self._links.add((call, owner))

    def _check_written(self, operator: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """An empty tensor that no operator has written was filled by a kernel that we cannot see into."""
        read, made = ([t.untyped_storage() for t in each if type(t) is Tensor] for each in (inputs, outputs))
        if "empty" in name:
            self._unwritten.update(dict.fromkeys(made if any(map(self._has_tokens, outputs)) else (), self._current))
        elif _compat.is_mutating(operator):
            for storage in made:
                self._unwritten.pop(storage, None)
        elif not operator.is_view:
            self._mixers |= {self._unwritten[storage].module for storage in read if storage in self._unwritten}

    def _attend(self, layer: nn.Module, attend: Attend, query: Tensor, key: Tensor, value: Tensor, mask: Any) -> Any:
        """Attention to a few fixed keys is token-wise, if the model's attention function does nothing else."""
        call, length = self._current, self._length
        has_tokens = all(tokenwise.token_dims(each, length) == [2] for each in (query, key, value))
        fits = has_tokens and query.shape[2] == key.shape[2] == length and call.module is layer
        if fits and (mask is None or (isinstance(mask, Tensor) and mask.shape[2:] == (length, length))):
            call.attends = True
            for tensor in (key, value):
                self._read(tensor, call)
            keys, values = (each.new_zeros((*each.shape[:2], _KEYS, each.shape[3])) for each in (key, value))
            with suppress(RuntimeError):  # another argument, such as a bias, has an entry for each key
                return attend(query, keys, values, query.new_zeros((len(query), 1, length, _KEYS)))
        self._note_mixing()
        return attend(query, key, value, mask)

    # Modules.

    def _call(self, module: nn.Module, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parent = self._current
        is_region = parent.region is None and (module in self._blocks or parent is self._after_blocks)
        call = _Call(module, parent, is_region, has_rows=input_shape(args, kwargs) == (self._rows, self._length))
        self._calls.append(call)
        if call.region is not None:
            args, kwargs = map_arguments(lambda place, each: self._enter(call, parent, place, each), args, kwargs)
            if not call.boundary.arguments or self._has_length((args, kwargs)):
                self._links |= {(call, parent), (parent, call)}
        self._current = call
        try:
            if self._family.is_routed_experts(module):
                for tensor in filter(self._has_tokens, inputs := tensors_in((args, kwargs))):
                    self._read(tensor, call)
                output: Any = torch.zeros_like(inputs[0])
            else:
                output = run(*args, **kwargs)
        finally:
            self._current = parent
        if module is self._blocks[-1]:
            self._after_blocks = parent
        if call.region is None:
            for name, dim in self._family.collected(output):
                output[name] = map_tensors(partial(self._collect, dim), output[name])
            return output
        if self._has_length(output):
            self._links |= {(call, parent), (parent, call)}
        return map_tensors(lambda place, each: self._leave(call, parent, place, each), output)

    def _has_length(self, value: Any) -> bool:
        leaves = (part for leaf in tree_leaves(value) for part in (leaf if isinstance(leaf, torch.Size) else [leaf]))
        return any(isinstance(leaf, int) and leaf and leaf % self._length == 0 for leaf in leaves)

    def _enter(self, call: _Call, parent: _Call, place: Place, tensor: Tensor) -> Tensor:
        if (dim := self._cuttable_dim(tensor)) is None:
            return tensor
        if call.is_region and isinstance(owner := self._owner(tensor), tuple):
            self._passed_on.add(owner)
        else:
            self._read(tensor, parent)
        call.boundary.arguments[place] = dim
        return self._copy(tensor, call)

    def _leave(self, call: _Call, parent: _Call, place: Place, tensor: Tensor) -> Tensor:
        if (dim := self._cuttable_dim(tensor)) is None:
            return tensor
        self._read(tensor, call)
        call.boundary.results[place] = dim
        return self._copy(tensor, (call.module, place) if call.is_region else parent)

    def _collect(self, dim: int | None, _place: Place, tensor: Tensor) -> Tensor:
        size = tensor.shape[dim or 0] if tensor.dim() > abs(dim or 0) else 0
        tokens = self._length * (self._rows if dim is None else 1)
        return self._copy(tensor, self._outside) if size == tokens else tensor

    def _cuttable_dim(self, tensor: Tensor) -> int | None:
        dims = tokenwise.token_dims(tensor, self._length)
        return dims[0] if len(dims) == 1 and tensor.shape[dims[0]] == self._length else None

    def _copy(self, tensor: Tensor, owner: _Call | _Result) -> Tensor:
        with _compat.disable_dispatch_modes():
            copy = tensor.clone()
        if type(tensor) is Tensor and (maker := self._unwritten.get(tensor.untyped_storage())):
            self._mixers.add(maker.module)
        self._owners[copy.untyped_storage()] = owner
        return copy

    # The conclusion.

    def _is_local(self, call: _Call) -> bool:
        return call.region is not None and not any(each.module in self._mixers for each in call.lineage())

    def plan(self) -> ContextPlan:
        for (module, _), by_length in self._numbers.items():
            if len(set(map(tuple, by_length.values()))) > 1:
                self._mixers.add(module)
        while split := [pair for pair in self._links if self._is_local(pair[0]) != self._is_local(pair[1])]:
            self._mixers |= {call.module for pair in split for call in pair if self._is_local(call)}

        blocks = [call for call in self._calls if call.module in self._blocks]
        callers = [call for call in blocks[0].lineage() if call.parent and call.region is None] if blocks else []
        if not any(call.has_rows for call in callers):
            self.refuse("no module calls its blocks on a batch of [rows, length] tokens")
        entry = next(call.module for call in callers if call.has_rows)
        unseen = [block for block in self._blocks if not any(call.module is block for call in blocks)]
        plan = ContextPlan(entry, [call.module for call in callers], {}, {}, {}, unseen)
        for call in self._calls:
            module, results, region = call.module, call.boundary.results, call.region
            if region is None:
                continue
            if call.attends and self._is_local(call):
                plan.attention.setdefault(region.module, []).append(module)
            if call.is_region and self._is_local(call):
                stays = self._passed_on - self._read_outside
                results = {place: dim for place, dim in results.items() if (module, place) not in stays}
                boundary = plan.local.setdefault(module, Boundary())
            elif call.is_region or (call.parent and self._is_local(call.parent) and not self._is_local(call)):
                results = {} if call.is_region else results
                boundary = plan.gathered.setdefault(module, Boundary())
            else:
                continue
            boundary.arguments |= call.boundary.arguments
            boundary.results |= results
        return plan


@contextmanager
def _dropping_caches(model: nn.Module) -> Iterator[None]:
    """A table that a module cached meanwhile may have been computed from zeros."""
    saved = [(module, dict(vars(module)), dict(_compat.own_buffers(module))) for module in model.modules()]
    try:
        yield
    finally:
        for module, attributes, buffers in saved:
            now, before = vars(module) | _compat.own_buffers(module), attributes | buffers
            if any(isinstance(value, Tensor) and value is not before.get(name) for name, value in now.items()):
                for table, earlier in ((vars(module), attributes), (_compat.own_buffers(module), buffers)):
                    table.clear()
                    table.update(earlier)
