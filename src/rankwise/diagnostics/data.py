"""Inputs that vary by rank, position and call, and their right results, at no cost for each call.

Every input is a window on one cyclic table of random values. A call's `draw` moves the window, and each rank adds a
fixed shift of its own. The reduction over ranks is then the same window on a second table, computed once. So a rank's
work does not grow with the world size, and data in a wrong place can be traced by looking it up in the tables.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import torch

from rankwise.diagnostics.collectives import Case, Kind, Route

PERIOD = 262_147  # a prime, so that no likely displacement maps the table onto itself
STRIDE = 162_013  # between draws; the golden section of PERIOD keeps the windows of nearby calls far apart

_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FOLDS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "prod": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
}
_memcmp = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ("memcmp", ctypes.CDLL(None))
)
POISON = 0xFF  # in every byte; a NaN in each float dtype


def bits(values: torch.Tensor) -> torch.Tensor:
    return values.view(_BITS[values.element_size()])


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Compare two contiguous tensors of one size. On a CPU, memcmp is many times faster than torch.equal."""
    if left.is_cpu:
        return not _memcmp(left.data_ptr(), right.data_ptr(), left.nbytes)
    return torch.equal(bits(left), bits(right))


def rounding_unit(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0.0


def exact_limit(dtype: torch.dtype) -> int:
    """Every integer up to this magnitude is exact in `dtype`."""
    return int(1 / rounding_unit(dtype)) if dtype.is_floating_point else torch.iinfo(dtype).max


@dataclass(frozen=True)
class ValueTable:
    """Right values, two periods long so that any window of up to one period is contiguous.

    A float sum depends on its order. There `values` is the sum in rank order, rounded once, and any result from `low`
    to `high` passes. Elsewhere only the bits of `values` do.
    """

    values: torch.Tensor
    low: torch.Tensor | None = None
    high: torch.Tensor | None = None

    @cached_property
    def as_float32(self) -> np.ndarray:
        return self.values.float().numpy()

    def rejects(self, where: slice | torch.Tensor, found: torch.Tensor) -> torch.Tensor:
        if self.low is None or self.high is None:
            return bits(found) != bits(self.values[where])
        return ~((found >= self.low[where]) & (found <= self.high[where]))


def _windows(start: int, flat: torch.Tensor) -> Iterator[tuple[torch.Tensor, slice]]:
    """Cut `flat`, which should hold a table from `start` on, into chunks, each with its part of the table."""
    for chunk in flat.split(PERIOD) if flat.numel() > PERIOD else (flat,):
        yield chunk, slice(start, start + chunk.numel())


class Data:
    """The tables of one group of ranks. Groups with a different `salt` get unrelated data, so cross-talk shows."""

    def __init__(self, seed: int, world: int, device: torch.device, salt: int = 0) -> None:
        self.world, self.device = world, device
        self._seed = (seed, salt)
        self._shifts = [int(shift) for shift in self._random(world) % PERIOD]
        self._tables: dict[tuple[torch.dtype, Kind, str, bool], ValueTable] = {}

    def start(self, case: Case, route: Route) -> int:
        """Where in its table the block that `route` names begins."""
        shift = 0 if route.sender is None else self._shifts[route.sender]
        return (case.draw * STRIDE + shift + route.block * case.count) % PERIOD

    def table(self, case: Case, reduced: bool) -> ValueTable:
        key = (case.dtype, case.kind, case.op, reduced)
        if key not in self._tables:
            columns = self._reduce(case) if reduced else (self._inputs(case),)
            self._tables[key] = ValueTable(*(column.repeat(2).to(self.device) for column in columns))
        return self._tables[key]

    def expected(self, case: Case, route: Route) -> tuple[ValueTable, int]:
        return self.table(case, reduced=route.sender is None), self.start(case, route)

    def fill_input(self, case: Case, rank: int, flat: torch.Tensor) -> None:
        table, start = self.expected(case, Route(rank))
        for chunk, window in _windows(start, flat):
            chunk.copy_(table.values[window])

    def output(self, case: Case, rank: int) -> torch.Tensor:
        """A rank's right [blocks, count] output."""
        blocks = torch.empty(len(case.routes(rank, self.world)), case.count, dtype=case.dtype, device=self.device)
        for table, chunk, window in self._chunks(case, rank, blocks):
            chunk.copy_(table.values[window])
        return blocks

    def wrong(self, case: Case, rank: int, blocks: torch.Tensor) -> torch.Tensor:
        """Which elements of a rank's [blocks, count] output are wrong."""
        marks = [table.rejects(window, chunk) for table, chunk, window in self._chunks(case, rank, blocks)]
        return torch.cat(marks).view(blocks.shape)

    def matches(self, case: Case, rank: int, blocks: torch.Tensor) -> bool:
        """Whether the output has the very bits of the tables: the fast path for a right result."""
        return all(same_bits(chunk, table.values[window]) for table, chunk, window in self._chunks(case, rank, blocks))

    def _chunks(self, case: Case, rank: int, blocks: torch.Tensor) -> Iterator[tuple[ValueTable, torch.Tensor, slice]]:
        for index, route in enumerate(case.routes(rank, self.world)):
            table, start = self.expected(case, route)
            for chunk, window in _windows(start, blocks[index]):
                yield table, chunk, window

    def _random(self, count: int, *stream: int) -> np.ndarray:
        # Raw PCG64 output is the same on every CPU and NumPy version, which torch.randn's is not.
        raw = np.random.PCG64([*self._seed, count, *stream]).random_raw(count)
        return (raw >> np.uint64(1)).astype(np.int64)

    def _inputs(self, case: Case) -> torch.Tensor:
        """Never zero, so that a missing contribution shows in every element."""
        raw = self._random(PERIOD, case.dtype.itemsize, case.kind == "int")
        signs = 1 - 2 * (raw & 1) if case.dtype.is_signed else 1
        raw = raw >> 1
        if case.op == "prod":
            values = signs * np.ones_like(raw)
        elif case.kind == "float":
            values = signs * np.ldexp(1 + (raw >> 10) / 2**52, (raw & 3).astype(np.int32) - 2)  # 0.25 to 4
        elif largest := exact_limit(case.dtype) // self.world:
            # Whole floats stay small, so that a small error is not rounded away.
            values = signs * (1 + raw % (min(largest, 64) if case.dtype.is_floating_point else largest))
        else:  # With so many ranks even ones would overflow: let a quarter as many contribute as could.
            values = signs * (raw % (4 * self.world) < exact_limit(case.dtype))
        return torch.from_numpy(values).to(case.dtype)

    def _reduce(self, case: Case) -> tuple[torch.Tensor, ...]:
        def over_ranks(values: torch.Tensor, op: str = "sum") -> torch.Tensor:
            return reduce(_FOLDS[op], (values[shift : shift + PERIOD] for shift in self._shifts))

        inputs = self.table(case, reduced=False).values.cpu()
        if not case.dtype.is_floating_point:
            result = over_ranks(inputs, case.op)
            return (result.div(self.world, rounding_mode="trunc") if case.op == "avg" else result,)
        divisor = self.world if case.op == "avg" else 1
        result = over_ranks(inputs.to(torch.promote_types(case.dtype, torch.float32)), case.op) / divisor
        if case.op != "avg" and (case.op != "sum" or case.kind == "int"):
            return (result.to(case.dtype),)
        upper = inputs.float().double()  # Summed in two parts, even float64 inputs give an exact reference.
        exact = over_ranks(upper) + over_ranks(inputs.double() - upper)
        slack = self.world * rounding_unit(case.dtype) * over_ranks(upper.abs())
        low, high = (exact - slack) / divisor, (exact + slack) / divisor
        return result.to(case.dtype), low.to(case.dtype), high.to(case.dtype)


class Buffers:
    """Flat `input` and `output`. They share memory where the collective works in place."""

    def __init__(self, case: Case, rank: int, data: Data, empty: Callable[..., torch.Tensor] = torch.empty) -> None:
        def allocate(blocks: int) -> torch.Tensor:
            flat = empty((blocks * case.count + case.misalign,), dtype=case.dtype, device=data.device)
            return flat[case.misalign :] if case.misalign else flat

        self.case, self.rank, self.data = case, rank, data
        self.output = allocate(data.world if case.entry.gathers else 1)
        if case.entry.overwrites:
            self.input = self.output
        elif case.in_place:
            self.input = self.output[rank * case.count : (rank + 1) * case.count]
        else:
            self.input = allocate(case.input_blocks(data.world))

    def load(self) -> None:
        """Poison the output, so that a write that never arrives shows, and then write the input."""
        only_receives = self.case.collective == "broadcast" and self.rank != self.case.root
        if only_receives or self.output is not self.input:
            self.output.view(torch.uint8).fill_(POISON)
        if not only_receives:
            self.data.fill_input(self.case, self.rank, self.input)
