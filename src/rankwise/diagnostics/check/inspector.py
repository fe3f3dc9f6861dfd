"""Checks one rank's results. A right one costs a single comparison, whatever the world size."""

from dataclasses import dataclass

import torch
from xxhash import xxh3_64_intdigest

from rankwise.diagnostics.check.findings import MALFORMED, RESULT, Finding, Trace, difference
from rankwise.diagnostics.check.patterns import diagnose
from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import MalformedResult
from rankwise.diagnostics.data import Data

TABLED = 0  # the digest of a result that has the very bits of the tables


@dataclass(frozen=True)
class Outcome:
    """`digest` and `blocks` are kept for a float sum that is within its bound but was added in another order."""

    finding: Finding | None = None
    digest: int = TABLED
    blocks: torch.Tensor | None = None


_RIGHT = Outcome()


class Inspector:
    def __init__(self, rank: int, world: int, seed: int, salt: int, device: torch.device) -> None:
        self.rank = rank
        self.data = Data(seed, world, device, salt)
        self._host_data = self.data if device.type == "cpu" else Data(seed, world, torch.device("cpu"), salt)
        self._first_runs: dict[Case, Outcome] = {}

    def inspect(self, case: Case, blocks: torch.Tensor | MalformedResult) -> Outcome:
        if isinstance(blocks, MalformedResult):
            traces = tuple(Trace(route, frozenset([RESULT])) for route in case.routes(self.rank, self.data.world))
            return Outcome(Finding(MALFORMED, "the communicator returned it", traces, blocks.got, blocks.wanted))
        if self.data.matches(case, self.rank, blocks):
            outcome = _RIGHT
        elif (wrong := self.data.wrong(case, self.rank, blocks)).any():
            return Outcome(diagnose(case, self.rank, self._host_data, blocks.cpu(), wrong.cpu()))
        else:
            kept = blocks.to("cpu", copy=True)
            outcome = Outcome(None, 1 + xxh3_64_intdigest(kept.view(torch.uint8).numpy().data), kept)
        return self._against_first_run(case, outcome) if case.kind == "float" and case.entry.reduces else outcome

    def values(self, case: Case, outcome: Outcome) -> torch.Tensor:
        """The result behind an outcome that is within the bound."""
        return self._host_data.output(case, self.rank) if outcome.blocks is None else outcome.blocks

    def compare(self, case: Case, outcome: Outcome, other: torch.Tensor, of_repeat: bool) -> Finding:
        route = case.routes(self.rank, self.data.world)[0]
        return difference(case, route, self.values(case, outcome), other, of_repeat)

    def _against_first_run(self, case: Case, outcome: Outcome) -> Outcome:
        first = self._first_runs.setdefault(case, outcome)
        if len(self._first_runs) > 2:  # A repeat comes two calls after its first run.
            del self._first_runs[next(iter(self._first_runs))]
        if first.digest == outcome.digest:
            return outcome
        finding = self.compare(case, outcome, self.values(case, first), of_repeat=True)
        return Outcome(finding, outcome.digest, outcome.blocks)
