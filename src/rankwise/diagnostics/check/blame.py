"""Weighs the failures of a whole run, and names the fewest senders, receivers and links that explain them all.

Each wrong block is a clue, with a set of causes that could each have produced it. Causes that explain exactly the same
clues cannot be told apart, and the verdict says so. Ranks here are world ranks.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from rankwise.diagnostics.check.findings import RESULT, Trace
from rankwise.diagnostics.check.sums import senders_behind
from rankwise.diagnostics.names import ranks_name

_LUCK = 0.2  # the greatest chance of coincidence at which the one sender that fits every failure is named
_OVERWHELMING = math.log(1e4)  # the likelihood ratio at which a sender that fits only some of them is named
_SAMPLES = 256
_PLACES = 4  # at which failures must follow one sender's data before the link is named rather than the receiver


class Cause(NamedTuple):
    """A faulty sender, receiver, or link between the two. With neither, something that all ranks share."""

    sender: int | None = None
    receiver: int | None = None


@dataclass(frozen=True)
class Clue:
    group: tuple[int, ...]
    victims: frozenset[int]  # One of them may have relayed the damage to the rest. Empty if all ranks have it.
    unwitnessed: bool  # no other rank received the same data, to show whether they left the sender sound
    origins: frozenset[int]

    def causes(self) -> frozenset[Cause]:
        senders = self.origins - {RESULT}
        found = {Cause(sender) for sender in senders if not self.victims or self.unwitnessed}
        if not self.victims and RESULT in self.origins:
            found.add(Cause())
        return frozenset(found | self.links() | {Cause(None, victim) for victim in self.victims})

    def links(self) -> set[Cause]:
        return {Cause(sender, victim) for victim in self.victims for sender in self.origins - {RESULT, victim}}


class _Tally:
    """Wrong sums that each fit several origins, or none, or might fit one by luck. Together they say more."""

    def __init__(self, group: tuple[int, ...]) -> None:
        self._group = group
        self.victims: set[frozenset[int]] = set()
        self._common = frozenset([*group, RESULT])  # the origins that fit them all
        self._chance = 1.0
        self._scores = dict.fromkeys(group, 0.0)
        self._samples: dict[Hashable, deque] = defaultdict(lambda: deque(maxlen=_SAMPLES + 4 * len(group)))

    def add(self, clue: Clue, trace: Trace, sort: Hashable) -> None:
        self.victims.add(clue.victims)
        self._samples[sort].extend(trace.samples)
        if trace.chance < 1:
            self._common &= clue.origins
            self._chance *= trace.chance
            for rank in self._group:  # "This rank causes half of the failures", against "it fits only by luck".
                self._scores[rank] += math.log(0.5 + 0.5 * (rank in clue.origins) / trace.chance)

    def proven(self) -> set[int]:
        if RESULT in self._common and self._chance < 1:  # No sender is needed to explain them.
            return {RESULT} if len(self._common) == 1 else set()
        pools = (torch.tensor(list(rows), dtype=torch.float64) for rows in self._samples.values())
        correlated = {self._group[sender] for pool in pools for sender in senders_behind(pool)}
        return correlated | {rank for rank, score in self._scores.items() if score > _OVERWHELMING}

    def likely(self) -> set[int]:
        return set(self._common) if len(self._common) == 1 and self._chance <= _LUCK else set()


@dataclass(frozen=True)
class Conclusion:
    text: str
    suspects: tuple[int, ...] = ()
    link: tuple[int, int] | None = None
    settled: bool = True  # False if more failures might say more


class Blame:
    def __init__(self, world: int) -> None:
        self._world = world
        self._clues: set[Clue] = set()
        self._tallies: dict[Clue, _Tally] = {}
        self._places: dict[Cause, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
        self._tied: set[Cause] = set()

    def add(self, clue: Clue, place: tuple[int, int] | None) -> None:
        """A clue with one sure origin. `place` is the first wrong element's distance from each end of the output.

        It is None if the damage has the very bounds of the origin's data.
        """
        self._clues.add(clue)
        for link in clue.links():
            starts, ends = self._places[link]
            if place and link not in self._tied:
                starts.add(place[0])
                ends.add(place[1])
            if place is None or min(len(starts), len(ends)) >= _PLACES:
                self._tied.add(link)

    def add_doubtful(self, clue: Clue, trace: Trace, sort: Hashable) -> None:
        """A wrong sum whose origin is unsure. Values can be compared between those of one `sort`."""
        # Where each rank has a sum of its own, a bad sender shows only in all of them together.
        key = replace(clue, victims=frozenset() if clue.unwitnessed else clue.victims, origins=frozenset())
        self._tallies.setdefault(key, _Tally(clue.group)).add(clue, trace, sort)

    def conclusions(self) -> list[Conclusion]:
        clues, tied, guessed = set(self._clues), set(self._tied), False
        for key, tally in self._tallies.items():
            proven = tally.proven()
            origins = proven or (set() if self._clues else tally.likely())
            guessed |= origins != proven
            sets = [frozenset([origin]) for origin in origins] or [frozenset([*key.group, RESULT])]
            pooled = {replace(key, victims=victims, origins=each) for each in sets for victims in tally.victims}
            clues |= pooled
            tied |= {link for clue in pooled if proven for link in clue.links()}
        found = [_conclude(causes, tied, guessed) for causes in _fewest_causes(clues)]
        accused = {rank for conclusion in found if not conclusion.link for rank in conclusion.suspects}
        if len(accused) == self._world > 1:
            return [Conclusion("All ranks fail alike, so the evidence cannot tell them apart: suspect the library.")]
        return sorted(found, key=lambda conclusion: (not conclusion.suspects, conclusion.suspects, conclusion.text))


def _fewest_causes(clues: set[Clue]) -> list[set[Cause]]:
    """A greedy cover. Each step gives all the causes that explain the very same clues. Sharp clues count first."""
    left, cover = {clue.causes(): len(clue.origins) == 1 for clue in clues}, []
    while left:
        explains = Counter(cause for causes in left for cause in causes)
        sharply = Counter(cause for causes, sharp in left.items() if sharp for cause in causes)
        best = max(sorted(explains, key=str), key=lambda cause: (sharply[cause], explains[cause]))
        explained = [causes for causes in left if best in causes]
        cover.append(set(explained[0].intersection(*explained)))
        left = {causes: sharp for causes, sharp in left.items() if best not in causes}
    return cover


def _conclude(causes: set[Cause], tied: set[Cause], guessed: bool) -> Conclusion:
    senders = sorted(sender for sender, receiver in causes if receiver is None and sender is not None)
    receivers = sorted(receiver for sender, receiver in causes if sender is None and receiver is not None)
    links = [(sender, receiver) for sender, receiver in causes if sender is not None and receiver is not None]
    if Cause() in causes and len(senders) == 1:  # Only the crossing groups of a layout narrow it down so far.
        text = f"Rank {senders[0]} is the one rank that is in every group with wrong results."
        return Conclusion(text, (senders[0],), settled=False)
    if Cause() in causes or len(senders) > 1 or len(receivers) > 1:
        where = f"The wrong results are on {ranks_name(receivers)}" if receivers else "Several ranks hold wrong results"
        text = f"{where}, but the evidence cannot tell which rank or link spoiled them."
        return Conclusion(text, tuple(receivers), settled=False)
    if not receivers:
        doubt = ", by the best fit to very few failures" if guessed else ""
        return Conclusion(f"Rank {senders[0]} sends bad data{doubt}.", (senders[0],), settled=not guessed)
    if len(links) != 1:
        return Conclusion(
            f"Rank {receivers[0]} gets wrong results where others get right ones: it, or the links to it.",
            (receivers[0],),
        )
    sender, receiver = link = links[0]
    if senders:
        text = (
            f"Data from rank {sender} reach rank {receiver} wrong: the link, or either end; the evidence cannot tell."
        )
        return Conclusion(text, link, link, settled=False)
    if Cause(*link) in tied:
        return Conclusion(f"The link from rank {sender} to rank {receiver} spoils data.", link, link)
    text = f"Rank {receiver} gets wrong results. The evidence cannot tell it from its link from rank {sender}."
    return Conclusion(text, (receiver,), settled=False)
