"""Names the pattern of a wrong result, and traces each wrong block to the data that were spoiled."""

import torch

from rankwise.diagnostics.buffers import POISON
from rankwise.diagnostics.check.findings import (
    BIT_FLIP,
    MISPLACED,
    MISSING,
    RESULT,
    UNKNOWN,
    Finding,
    Trace,
    bit_flips,
    first_wrong,
)
from rankwise.diagnostics.check.lookup import LEAST_SAMPLE, Home, find_home
from rankwise.diagnostics.check.sums import Explanation, WrongSum
from rankwise.diagnostics.collectives import Case, Route
from rankwise.diagnostics.data import PERIOD, Data, bits

_SAMPLE = 2048  # wrong elements that are studied
_POOLED = 8  # of them are kept, where one failure alone does not show the sender


def diagnose(case: Case, rank: int, data: Data, got: torch.Tensor, wrong: torch.Tensor) -> Finding:
    """`got` is a rank's [blocks, count] output on the CPU, and `wrong` marks at least one element of it."""
    routes, wanted = case.routes(rank, data.world), data.output(case, rank)
    spoiled = wrong.any(1).nonzero().flatten().tolist()
    block = _WrongBlock(case, data, routes[spoiled[0]], got[spoiled[0]], wrong[spoiled[0]])
    place = first_wrong(case, got, wanted, wrong)
    if case.entry.reduces:
        wrong_sum = WrongSum(case, data, routes[0], block.positions, block.got)
        found = block.explain_sum(wrong_sum, _reordered(got, wanted, wrong))
        if found.chance:
            samples = tuple(map(tuple, wrong_sum.samples()[:_POOLED].tolist()))
            traces = [Trace(routes[0], frozenset(found.origins), found.chance, samples=samples)]
        else:
            traces = [Trace(routes[0], frozenset([origin]), whole=True) for origin in found.origins]
        return Finding(found.pattern, found.detail, tuple(traces), **place)
    home = block.blank() or block.flip() or block.home()
    if not home and _reordered(got, wanted, wrong):
        home = Home(MISPLACED, "the right values are in a wrong order", foreign=len(spoiled) > 1)
    home = home or Home(UNKNOWN, block.unexplained())
    traces = [_trace_copy(routes[index], wrong[index], home.foreign) for index in spoiled]
    return Finding(home.pattern, home.detail, tuple(traces), **place)


def _trace_copy(route: Route, wrong: torch.Tensor, foreign: bool) -> Trace:
    """No sender can put another sender's data in its block."""
    origin = RESULT if foreign or route.sender is None else route.sender
    return Trace(route, frozenset([origin]), whole=len(wrong) >= 8 and int(wrong.sum()) > 0.9 * len(wrong))


def _reordered(got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor) -> bool:
    found, right = bits(got[wrong]), bits(wanted[wrong])
    return bool(found.sum() == right.sum()) and torch.equal(found.sort().values, right.sort().values)


class _WrongBlock:
    def __init__(self, case: Case, data: Data, route: Route, got: torch.Tensor, wrong: torch.Tensor) -> None:
        self._case, self._data, self._route = case, data, route
        self.positions = wrong.nonzero().flatten()[:_SAMPLE]
        self.got = got[self.positions]

    def blank(self) -> Home | None:
        if len(self.got) == 1 and self.flip():
            return None
        if (self.got.view(torch.uint8) == POISON).all():
            return Home(MISSING, "the output was never written")
        return None if self.got.any() else Home(MISSING, "zeros came instead")

    def flip(self) -> Home | None:
        table, start = self._data.expected(self._case, self._route)
        where = (start + self.positions[:64, None]) % PERIOD
        mends = ~table.rejects(where, bit_flips(self.got[:64]))  # [element, bit]
        if not mends.any(1).all():
            return None
        common = mends.all(0).nonzero().flatten().tolist()
        return Home(BIT_FLIP, f"bit {common[0]}" if len(common) == 1 else "one bit in each wrong element")

    def home(self) -> Home | None:
        return find_home(self._case, self._data, self._route, self.positions, self.got)

    def explain_sum(self, wrong_sum: WrongSum, reordered: bool) -> Explanation:
        telling = len(self.got) >= LEAST_SAMPLE
        if telling and (blank := self.blank()):
            return Explanation(blank.pattern, blank.detail, (RESULT,))
        if telling and reordered:
            return Explanation(MISPLACED, "the right values are in a wrong order", (RESULT,))
        if found := wrong_sum.from_single_values(flip_in_result=self.flip() is not None):
            return found
        if home := self.home():
            return Explanation(home.pattern, home.detail, (RESULT,))
        return wrong_sum.from_many_values() or Explanation(UNKNOWN, self.unexplained(), (), chance=0.5)

    def unexplained(self) -> str:
        return "no known pattern fits" if self.got.isfinite().all() else "NaN or infinity came instead"
