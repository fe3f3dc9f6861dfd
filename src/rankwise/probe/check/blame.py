"""Weighs the failures of a whole run, and names the fewest senders, receivers and links that explain them all.

Each wrong block is a clue, with a set of causes that could each have produced it. Causes that explain exactly the same
clues cannot be told apart, and the verdict says so. Ranks here are world ranks.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.probe.check.findings import RESULT
from rankwise.probe.names import ranks_name

_LUCK = 0.2  # the greatest chance of coincidence at which the one sender that fits every failure is named
_OVERWHELMING = math.log(1e4)  # the likelihood ratio at which a sender that fits only some of them is named
_PLACES = 4  # at which failures must follow one sender's data before the link is named rather than the receiver


class Cause(NamedTuple):
    """A faulty sender, receiver, or link between the two. With neither, something that all ranks share."""

    sender: int | None = None
    receiver: int | None = None


@dataclass(frozen=True)
class Clue:
    group: tuple[int, ...]
    receiver: int | None  # None if all that received these data had them wrong
    unwitnessed: bool  # no third rank received the same data, to show whether they left the sender sound
    origins: frozenset[int]

    def causes(self) -> frozenset[Cause]:
        senders = self.origins - {RESULT}
        found = {Cause(sender) for sender in senders if self.receiver is None or self.unwitnessed}
        if self.receiver is None:
            return frozenset(found | ({Cause()} if RESULT in self.origins else set()))
        links = {Cause(sender, self.receiver) for sender in senders - {self.receiver}}
        return frozenset(found | links | {Cause(None, self.receiver)})


@dataclass
class _Tally:
    """Wrong sums of one sort that each fit several origins, or might fit one by luck."""

    common: frozenset[int]
    chance: float = 1.0
    scores: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    receivers: set[int | None] = field(default_factory=set)

    def add(self, clue: Clue, chance: float) -> None:
        self.receivers.add(clue.receiver)
        if chance < 1:
            self.common &= clue.origins
            self.chance *= chance
            for rank in clue.group:  # "This rank causes half of the failures", against "it fits only by luck".
                self.scores[rank] += math.log(0.5 + 0.5 * (rank in clue.origins) / chance)

    def origins(self, group: tuple[int, ...]) -> list[frozenset[int]]:
        if self.common == {RESULT} or (len(self.common) == 1 and self.chance <= _LUCK):
            return [self.common]
        sure = [frozenset([rank]) for rank, score in self.scores.items() if score > _OVERWHELMING]
        return sure if sure and RESULT not in self.common else [frozenset([*group, RESULT])]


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
        self._tallies: dict[tuple[tuple[int, ...], int | None, bool], _Tally] = {}
        self._places: dict[Cause, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
        self._tied: set[Cause] = set()

    def add(self, clue: Clue, chance: float, whole: bool, place: tuple[int, int]) -> None:
        """`place` is the first wrong element's distance from the output's start and from its end."""
        if chance:
            sort = (clue.group, None if clue.unwitnessed else clue.receiver, clue.unwitnessed)
            self._tallies.setdefault(sort, _Tally(frozenset([*clue.group, RESULT]))).add(clue, chance)
            return
        self._clues.add(clue)
        link = Cause(*clue.origins, clue.receiver)
        if whole:
            self._tied.add(link)
        for seen, distance in zip(self._places[link], place, strict=True):
            if len(seen) < _PLACES:
                seen.add(distance)

    def conclusions(self) -> list[Conclusion]:
        from_sums = {
            Clue(group, receiver, unwitnessed, origins)
            for (group, _, unwitnessed), tally in self._tallies.items()
            for origins in tally.origins(group)
            for receiver in tally.receivers
        }
        tied = self._tied | {Cause(*clue.origins, clue.receiver) for clue in from_sums if len(clue.origins) == 1}
        tied |= {link for link, places in self._places.items() if min(map(len, places)) >= _PLACES}
        found = [_conclude(causes, tied) for causes in _fewest_causes(self._clues | from_sums)]
        accused = {rank for conclusion in found if not conclusion.link for rank in conclusion.suspects}
        if len(accused) == self._world > 1:
            return [
                Conclusion("All ranks fail alike, so the evidence cannot tell one from another: suspect the library.")
            ]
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


def _conclude(causes: set[Cause], tied: set[Cause]) -> Conclusion:
    senders = sorted(sender for sender, receiver in causes if receiver is None and sender is not None)
    receivers = [receiver for sender, receiver in causes if sender is None and receiver is not None]
    links = [(sender, receiver) for sender, receiver in causes if sender is not None and receiver is not None]
    if Cause() in causes or len(senders) > 1:
        where = f"The wrong results are on {ranks_name(receivers)}" if receivers else "Several ranks hold wrong results"
        return Conclusion(f"{where}, but the evidence cannot tell which rank or link spoiled them.", settled=False)
    if not receivers:
        return Conclusion(f"Rank {senders[0]} sends bad data.", (senders[0],))
    if len(links) != 1:
        return Conclusion(f"Rank {receivers[0]} gets wrong results where the others get right ones.", (receivers[0],))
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
