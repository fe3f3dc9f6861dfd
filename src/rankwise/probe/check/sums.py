"""Works back from a wrong sum to the sender whose contribution went wrong.

Any rank can regenerate every contribution. So it asks of each sender: had this one's been dropped, flipped, or swapped
for other data, would the sum be what came?
"""

from dataclasses import dataclass

import torch

from rankwise.probe.check.findings import ALTERED, BIT_FLIP, MISPLACED, MISSING, RESULT, bit_flips
from rankwise.probe.check.lookup import find_home
from rankwise.probe.collectives import Case, Route
from rankwise.probe.data import PERIOD, Data, rounding_unit

_DECOYS = 64
_FEW = 16  # elements that the tests of single values look at
_CONVINCING = 8  # elements beyond which such a test no longer passes by luck


@dataclass(frozen=True)
class Explanation:
    pattern: str
    detail: str
    origins: tuple[int, ...]  # all of them at once if `chance` is 0, otherwise any one
    chance: float = 0.0


class WrongSum:
    def __init__(self, case: Case, data: Data, route: Route, positions: torch.Tensor, got: torch.Tensor) -> None:
        self._case, self._data, self._route, self._positions = case, data, route, positions
        sums, start = data.expected(case, route)
        where = (start + positions) % PERIOD
        starts = torch.tensor([data.start(case, Route(sender, route.block)) for sender in range(data.world)])
        self._inputs = data.table(case, reduced=False).values
        self._parts = self._inputs[(starts.unsqueeze(1) + positions) % PERIOD]  # [sender, element]
        self._wide = torch.float64 if case.dtype.is_floating_point else case.dtype
        self._got = got.to(self._wide)
        self._error = self._got - sums.values[where].to(self._wide)
        magnitude = self._parts.double().abs().sum(0)
        self._rounding = data.world * rounding_unit(case.dtype) * magnitude  # what a sum of fractions may lose

    def from_single_values(self, flip_in_result: bool) -> Explanation | None:
        """A dropped or bit-flipped contribution. Decoy contributions show how often an innocent one would fit too."""
        world, few = self._data.world, min(_FEW, len(self._positions))
        parts = torch.cat([self._parts[:, :few], self._inputs[: _DECOYS * few].view(_DECOYS, few)])
        dropped = self._fits(parts, torch.zeros_like(parts).unsqueeze(-1))
        flipped = self._fits(parts, bit_flips(parts))
        fitting = dropped | flipped
        origins = [*fitting[:world].nonzero().flatten().tolist(), *[RESULT] * flip_in_result]
        if not origins:
            return None
        decoys = int(fitting[world:].sum())
        chance = 0.0 if few >= _CONVINCING and len(origins) == 1 and not decoys else (decoys + 1) / (_DECOYS + 1)
        if dropped[:world].any() and (few > 1 or not (flip_in_result or flipped[:world].any())):
            return Explanation(MISSING, "one rank's values are absent from the sum", tuple(origins), chance)
        where = (
            "the result"
            if origins == [RESULT]
            else "the result or a contribution"
            if flip_in_result
            else "a contribution"
        )
        return Explanation(BIT_FLIP, f"in {where}", tuple(origins), chance)

    def from_many_values(self) -> Explanation | None:
        """Any other change to some contributions: the error then depends on their right values, and on no others'."""
        senders = self._regress()
        if len(senders) > 1:
            rest = (self._error + self._parts[senders].to(self._wide).sum(0, dtype=self._wide)).double().abs()
            if (rest <= self._rounding).all():
                return Explanation(MISSING, "several ranks' values are absent from the sum", tuple(senders))
            return Explanation(ALTERED, "several ranks' values were changed", tuple(senders))
        for sender in senders or range(self._data.world):
            right = self._parts[sender].to(self._wide)
            sent = right + self._error
            home = find_home(self._case, self._data, Route(sender, self._route.block), self._positions, sent)
            if home:
                return Explanation(home.pattern, f"in one rank's contribution {home.detail}", (sender,))
            if len(sent) >= _CONVINCING and torch.equal(sent.sort().values, right.sort().values):
                return Explanation(MISPLACED, "one rank's contribution is in a wrong order", (sender,))
        return Explanation(ALTERED, "one rank's values were changed", tuple(senders)) if senders else None

    def _fits(self, parts: torch.Tensor, options: torch.Tensor) -> torch.Tensor:
        """For each row of `parts`, whether every element has an option that, sent in its place, gives the error."""
        error, got, rounding = (column[: parts.shape[1], None] for column in (self._error, self._got, self._rounding))
        sent = options.to(self._wide)
        change = sent - parts.to(self._wide).unsqueeze(-1)
        if not self._case.dtype.is_floating_point:
            return (change == error).any(-1).all(-1)
        exact = (sent == sent.round()) & (sent.abs() <= parts.abs().unsqueeze(-1)) & (self._case.kind == "int")
        slack = torch.where(exact, 0.0, rounding + self._data.world * rounding_unit(self._case.dtype) * sent.abs())
        near = ((change - error).abs() <= slack) & (change * error > 0) & sent.isfinite()  # Rounding keeps the sign.
        return (near | (sent == got) & sent.isinf() | sent.isnan() & got.isnan()).any(-1).all(-1)

    def _regress(self) -> list[int]:
        """The senders whose least-squares weight in the error is beyond doubt, and far above every other sender's."""
        world, error = self._data.world, self._error.double()
        if len(error) < world + _FEW or not error.isfinite().all():
            return []
        parts = self._parts.double()
        parts, error = parts - parts.mean(1, keepdim=True), error - error.mean()
        inverse = torch.linalg.pinv(parts @ parts.T, hermitian=True)
        weights = inverse @ (parts @ error)
        variance = (error - weights @ parts).square().sum() / (len(error) - world - 1)
        sure = weights.abs() > 6 * (variance * inverse.diagonal()).sqrt() + 1e-6
        if not 0 < sure.sum() < world or weights[~sure].abs().max() * 3 > weights[sure].abs().min():
            return []
        return sure.nonzero().flatten().tolist()
