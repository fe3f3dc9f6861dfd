"""Checks one rank's results, and names the pattern of a wrong one. A right one costs a single comparison."""

from dataclasses import dataclass

import torch
from xxhash import xxh3_64_intdigest

from rankwise.diagnostics.check.findings import (
    MIN_SAMPLE,
    RESULT,
    BlockTrace,
    Explanation,
    Finding,
    Pattern,
    bit_flips,
    find_match,
)
from rankwise.diagnostics.check.sums import WrongSum
from rankwise.diagnostics.collectives import Case, Route
from rankwise.diagnostics.communicators import MalformedResult
from rankwise.diagnostics.data import PERIOD, POISON, Data, bits

EXACT = 0  # the digest of a result that equals the reference bit for bit
_SAMPLE = 2048  # wrong elements that are studied
_POOLED = 8  # of them are kept, where one failure alone does not show the sender


@dataclass(frozen=True)
class Outcome:
    """`digest` and `blocks` are kept for a float sum that is within its bound but was added in another order."""

    finding: Finding | None = None
    digest: int = EXACT
    blocks: torch.Tensor | None = None


class Inspector:
    def __init__(self, rank: int, world: int, seed: int, salt: int, device: torch.device) -> None:
        self.rank = rank
        self.data = Data(seed, world, device, salt)
        self._host_data = self.data if device.type == "cpu" else Data(seed, world, torch.device("cpu"), salt)
        self._first_runs: dict[Case, Outcome] = {}

    def inspect(self, case: Case, blocks: torch.Tensor | MalformedResult) -> Outcome:
        if isinstance(blocks, MalformedResult):
            traces = tuple(BlockTrace(route, frozenset([RESULT])) for route in case.routes(self.rank, self.data.world))
            return Outcome(Finding(Pattern.MALFORMED, "the communicator returned it", traces, *blocks))
        if self.data.matches(case, self.rank, blocks):
            outcome = Outcome()
        elif (wrong := self.data.wrong(case, self.rank, blocks)).any():
            return Outcome(_diagnose(case, self.rank, self._host_data, blocks.cpu(), wrong.cpu()))
        else:
            kept = blocks.to("cpu", copy=True)
            outcome = Outcome(None, 1 + xxh3_64_intdigest(kept.view(torch.uint8).numpy().data), kept)
        return self._against_first_run(case, outcome) if case.kind == "float" and case.entry.reduces else outcome

    def values(self, case: Case, outcome: Outcome) -> torch.Tensor:
        """The result behind an outcome that is within the bound."""
        return self._host_data.output(case, self.rank) if outcome.blocks is None else outcome.blocks

    def compare(self, case: Case, outcome: Outcome, other: torch.Tensor, of_repeat: bool) -> Finding:
        """Two float sums, both within the bound, that should have had the same bits."""
        got = self.values(case, outcome)
        wrong = bits(got) != bits(other)
        one_bit_apart = (bits(bit_flips(got[wrong][:64])) == bits(other[wrong][:64]).unsqueeze(-1)).any(-1).all()
        pattern = Pattern.BIT_FLIP if one_bit_apart else Pattern.UNREPEATABLE if of_repeat else Pattern.DISAGREES
        reference = "the first run of this call" if of_repeat else "the other ranks"
        detail = f"within the bound, but not the bits of {reference}"
        traces = (BlockTrace(case.routes(self.rank, self.data.world)[0], frozenset(), chance=1.0),)
        return Finding(pattern, detail, traces, of_repeat=of_repeat, **_first_wrong(case, got, other, wrong))

    def _against_first_run(self, case: Case, outcome: Outcome) -> Outcome:
        first = self._first_runs.setdefault(case, outcome)
        if len(self._first_runs) > 2:  # A repeat comes two calls after its first run.
            del self._first_runs[next(iter(self._first_runs))]
        if first.digest == outcome.digest:
            return outcome
        finding = self.compare(case, outcome, self.values(case, first), of_repeat=True)
        return Outcome(finding, outcome.digest, outcome.blocks)


def _diagnose(case: Case, rank: int, data: Data, got: torch.Tensor, wrong: torch.Tensor) -> Finding:
    """Name the pattern, and trace each wrong block to its origin.

    `got` is a rank's [blocks, count] output on the CPU, and `wrong` marks at least one element of it.
    """
    routes, wanted = case.routes(rank, data.world), data.output(case, rank)
    wrong_blocks = wrong.any(1).nonzero().flatten().tolist()
    block = _WrongBlock(case, data, routes[wrong_blocks[0]], got[wrong_blocks[0]], wrong[wrong_blocks[0]])
    place = _first_wrong(case, got, wanted, wrong)
    if case.entry.reduces:
        wrong_sum = WrongSum(case, data, routes[0], block.positions, block.got)
        found = block.explain_sum(wrong_sum, _reordered(got, wanted, wrong))
        if found.chance:
            samples = tuple(map(tuple, wrong_sum.samples()[:_POOLED].tolist()))
            traces = [BlockTrace(routes[0], frozenset(found.origins), found.chance, samples=samples)]
        else:
            traces = [BlockTrace(routes[0], frozenset([origin]), whole=True) for origin in found.origins]
        return Finding(found.pattern, found.detail, tuple(traces), **place)
    match = block.blank() or block.flip() or block.match()
    if not match and _reordered(got, wanted, wrong):
        match = Explanation(Pattern.MISPLACED, "the right values are in a wrong order", foreign=len(wrong_blocks) > 1)
    match = match or Explanation(Pattern.UNKNOWN, block.unexplained())
    traces = [_trace_copy(routes[index], wrong[index], match.foreign) for index in wrong_blocks]
    return Finding(match.pattern, match.detail, tuple(traces), **place)


def _first_wrong(case: Case, got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor) -> dict:
    """The fields of a `Finding` that locate the first wrong element of a [blocks, count] output."""
    index = int(case.join(wrong).view(torch.uint8).flatten().argmax())
    found, right = (case.join(blocks).flatten()[index].item() for blocks in (got, wanted))
    count = int(torch.count_nonzero(wrong))
    return {"index": index, "got": found, "wanted": right, "wrong": count, "elements": wrong.numel()}


def _trace_copy(route: Route, wrong: torch.Tensor, foreign: bool) -> BlockTrace:
    """No sender can put another sender's data in its block."""
    origin = RESULT if foreign or route.sender is None else route.sender
    return BlockTrace(route, frozenset([origin]), whole=len(wrong) >= 8 and int(wrong.sum()) > 0.9 * len(wrong))


def _reordered(got: torch.Tensor, wanted: torch.Tensor, wrong: torch.Tensor) -> bool:
    found, right = bits(got[wrong]), bits(wanted[wrong])
    return bool(found.sum() == right.sum()) and torch.equal(found.sort().values, right.sort().values)


class _WrongBlock:
    def __init__(self, case: Case, data: Data, route: Route, got: torch.Tensor, wrong: torch.Tensor) -> None:
        self._case, self._data, self._route = case, data, route
        self.positions = wrong.nonzero().flatten()[:_SAMPLE]
        self.got = got[self.positions]

    def blank(self) -> Explanation | None:
        if len(self.got) == 1 and self.flip():
            return None
        if (self.got.view(torch.uint8) == POISON).all():
            return Explanation(Pattern.MISSING, "the output was never written")
        return None if self.got.any() else Explanation(Pattern.MISSING, "zeros came instead")

    def flip(self) -> Explanation | None:
        table, start = self._data.expected(self._case, self._route)
        where = (start + self.positions[:64, None]) % PERIOD
        corrects = ~table.rejects(where, bit_flips(self.got[:64]))  # [element, bit]
        if not corrects.any(1).all():
            return None
        common = corrects.all(0).nonzero().flatten().tolist()
        detail = f"bit {common[0]}" if len(common) == 1 else "one bit in each wrong element"
        return Explanation(Pattern.BIT_FLIP, detail)

    def match(self) -> Explanation | None:
        return find_match(self._case, self._data, self._route, self.positions, self.got)

    def explain_sum(self, wrong_sum: WrongSum, reordered: bool) -> Explanation:
        is_enough = len(self.got) >= MIN_SAMPLE
        if is_enough and (blank := self.blank()):
            return blank
        if is_enough and reordered:
            return Explanation(Pattern.MISPLACED, "the right values are in a wrong order")
        found = wrong_sum.from_single_values(flip_in_result=self.flip() is not None) or self.match()
        return found or wrong_sum.from_many_values() or Explanation(Pattern.UNKNOWN, self.unexplained(), (), chance=0.5)

    def unexplained(self) -> str:
        return "no known pattern fits" if self.got.isfinite().all() else "NaN or infinity came instead"
