"""Works back from a wrong sum to the sender whose contribution went wrong.

Any rank can regenerate every contribution. So it asks of each sender: had this one's been dropped, flipped, or swapped
for other data, would the sum be what came?
"""

from collections.abc import Iterable

import torch

from rankwise.diagnostics.check.findings import RESULT, Explanation, Pattern, bit_flips, find_match
from rankwise.diagnostics.collectives import Case, Route
from rankwise.diagnostics.data import PERIOD, Data, exact_limit, rounding_unit

_CONTROLS = 64
_FEW = 16  # elements that the tests of single values look at
_SIGNIFICANT = 8  # elements beyond which such a test no longer passes by chance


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
        self._magnitude = self._parts.double().abs().sum(0)
        self._rounding = data.world * rounding_unit(case.dtype)  # the share of the magnitude that rounding may lose

    def from_single_values(self, flip_in_result: bool) -> Explanation | None:
        """A dropped or bit-flipped contribution. Unrelated values, as controls, show how often one fits by chance."""
        world, few = self._data.world, min(_FEW, len(self._positions))
        parts = torch.cat([self._parts[:, :few], self._inputs[: _CONTROLS * few].view(_CONTROLS, few)])
        dropped = self._fits(parts, torch.zeros_like(parts).unsqueeze(-1))
        flipped = self._fits(parts, bit_flips(parts))
        fitting = dropped | flipped
        origins = [*fitting[:world].nonzero().flatten().tolist(), *[RESULT] * flip_in_result]
        if not origins:
            return None
        flukes = int(fitting[world:].sum())
        chance = 0.0 if few >= _SIGNIFICANT and len(origins) == 1 and not flukes else (flukes + 1) / (_CONTROLS + 1)
        if dropped[:world].any() and (few > 1 or not (flip_in_result or flipped[:world].any())):
            return Explanation(Pattern.MISSING, "one rank's values are absent from the sum", tuple(origins), chance)
        where = " or ".join(["the result"] * flip_in_result + ["a contribution"] * (origins != [RESULT]))
        return Explanation(Pattern.BIT_FLIP, f"one flipped bit in {where} explains it", tuple(origins), chance)

    def from_many_values(self) -> Explanation | None:
        """Any other change to some contributions: the error then depends on their right values, and on no others'."""
        senders = senders_behind(self.samples())
        if len(senders) > 1:
            residual = (self._error + self._parts[senders].to(self._wide).sum(0, dtype=self._wide)).double().abs()
            if (residual <= self._rounding * self._magnitude).all():
                return Explanation(Pattern.MISSING, "several ranks' values are absent from the sum", tuple(senders))
            return Explanation(Pattern.ALTERED, "several ranks' values were changed", tuple(senders))
        if found := self._from_elsewhere(senders or range(self._data.world)):
            return found
        return Explanation(Pattern.ALTERED, "one rank's values were changed", tuple(senders)) if senders else None

    def _from_elsewhere(self, senders: Iterable[int]) -> Explanation | None:
        """Work out what each sender would have had to send, and look that up."""
        matches = []
        for sender in senders:
            right = self._parts[sender].to(self._wide)
            sent = right + self._error
            if match := find_match(self._case, self._data, Route(sender, self._route.block), self._positions, sent):
                matches.append((match.misfit, sender, match))
            elif len(sent) >= _SIGNIFICANT and torch.equal(sent.sort().values, right.sort().values):
                return Explanation(Pattern.MISPLACED, "one rank's contribution is in a wrong order", (sender,))
        if not matches:
            return None
        # Where large values took the place of small ones, every sender fits roughly.
        misfit, _, match = min(matches)
        closest = tuple(sender for other, sender, _ in matches if other <= 2 * misfit)
        detail = f"in one rank's contribution {match.detail}"
        return Explanation(match.pattern, detail, closest, chance=0.0 if len(closest) == 1 else 1.0)

    def _fits(self, parts: torch.Tensor, options: torch.Tensor) -> torch.Tensor:
        """For each row of `parts`, whether every element has an option that, sent in its place, gives the error."""
        error, got, magnitude = (column[: parts.shape[1], None] for column in (self._error, self._got, self._magnitude))
        sent, right = options.to(self._wide), parts.to(self._wide).unsqueeze(-1)
        change = sent - right
        if not self._case.dtype.is_floating_point:
            return (change == error).any(-1).all(-1)
        slack = self._rounding * (magnitude + sent.abs())
        if self._case.kind == "int":  # Unless the sum outgrows the exact range, only a fraction can be rounded.
            exact = magnitude - right.abs() + sent.abs() <= exact_limit(self._case.dtype)
            slack = torch.where(exact, slack.minimum(4 * (sent - sent.round()).abs()), slack)
        near = ((change - error).abs() <= slack) & (change * error > 0) & sent.isfinite()  # Rounding keeps the sign.
        return (near | (sent == got) & sent.isinf() | sent.isnan() & got.isnan()).any(-1).all(-1)

    def samples(self) -> torch.Tensor:
        """A row for each wrong element: each sender's right value, and then the error."""
        rows = torch.cat([self._parts.double(), self._error.double().unsqueeze(0)]).T
        return rows[rows[:, -1].isfinite()]


def senders_behind(samples: torch.Tensor) -> list[int]:
    """The senders whose least-squares weight in the error is beyond doubt, and far above every other sender's."""
    if len(samples) < samples.shape[-1] + _FEW:
        return []
    centred = samples - samples.mean(0)
    parts, error = centred[:, :-1], centred[:, -1]
    error = error / error.abs().max()
    if not error.isfinite().all():  # The same error everywhere says nothing of who added it.
        return []
    inverse = torch.linalg.pinv(parts.T @ parts, hermitian=True)
    weights = inverse @ (error @ parts)
    variance = (error - parts @ weights).square().sum() / (len(samples) - samples.shape[-1])
    sure = weights.abs() > 6 * (variance * inverse.diagonal()).sqrt() + 1e-6 * weights.abs().max()
    if sure.all() or not sure.any() or weights[~sure].abs().max() * 3 > weights[sure].abs().min():
        return []
    return sure.nonzero().flatten().tolist()
