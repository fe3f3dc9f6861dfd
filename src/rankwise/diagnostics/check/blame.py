"""Weighs the failures of a whole run, and names the fewest senders, receivers and links that explain them all.

Each wrong block is a symptom, with a set of causes that could each have produced it. Causes that explain exactly the
same symptoms cannot be told apart, and the verdict says so. Ranks here are world ranks.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from rankwise.diagnostics.check.findings import RESULT, BlockTrace
from rankwise.diagnostics.check.sums import senders_behind
from rankwise.errors import name_ranks

_MAX_CHANCE = 0.2  # the greatest chance of coincidence at which the one sender that fits every failure is named
_DECISIVE = math.log(1e4)  # the likelihood ratio at which a sender that fits only some of them is named
_SAMPLES = 256
_OFFSETS = 4  # at which failures must follow one sender's data before the link is named rather than the receiver


class Cause(NamedTuple):
    """A faulty sender, receiver, or link between the two. With neither, something that all ranks share."""

    sender: int | None = None
    receiver: int | None = None


@dataclass(frozen=True)
class Symptom:
    group: tuple[int, ...]
    affected: frozenset[int]  # One of them may have relayed the error to the rest. Empty if all ranks have it.
    sole_receiver: bool  # no other rank received the same data, to show whether they left the sender intact
    origins: frozenset[int]

    def causes(self) -> frozenset[Cause]:
        senders = self.origins - {RESULT}
        found = {Cause(sender) for sender in senders if not self.affected or self.sole_receiver}
        if not self.affected and RESULT in self.origins:
            found.add(Cause())
        return frozenset(found | self.links() | {Cause(None, receiver) for receiver in self.affected})

    def links(self) -> set[Cause]:
        return {Cause(sender, receiver) for receiver in self.affected for sender in self.origins - {RESULT, receiver}}


class _PooledSums:
    """Wrong sums that each fit several origins, or none, or might fit one by chance. Together they say more."""

    def __init__(self, group: tuple[int, ...]) -> None:
        self._group = group
        self.affected: set[frozenset[int]] = set()
        self._common = frozenset([*group, RESULT])  # the origins that fit them all
        self._chance = 1.0
        self._scores = dict.fromkeys(group, 0.0)
        self._samples: dict[Hashable, deque] = defaultdict(lambda: deque(maxlen=_SAMPLES + 4 * len(group)))

    def add(self, symptom: Symptom, trace: BlockTrace, kind: Hashable) -> None:
        self.affected.add(symptom.affected)
        self._samples[kind].extend(trace.samples)
        if trace.chance < 1:
            self._common &= symptom.origins
            self._chance *= trace.chance
            for rank in self._group:  # "This rank causes half of the failures", against "it fits only by chance".
                self._scores[rank] += math.log(0.5 + 0.5 * (rank in symptom.origins) / trace.chance)

    def proven(self) -> set[int]:
        if RESULT in self._common and self._chance < 1:  # No sender is needed to explain them.
            return {RESULT} if len(self._common) == 1 else set()
        tensors = (torch.tensor(list(rows), dtype=torch.float64) for rows in self._samples.values())
        correlated = {self._group[sender] for rows in tensors for sender in senders_behind(rows)}
        return correlated | {rank for rank, score in self._scores.items() if score > _DECISIVE}

    def likely(self) -> set[int]:
        return set(self._common) if len(self._common) == 1 and self._chance <= _MAX_CHANCE else set()


@dataclass(frozen=True)
class Conclusion:
    text: str
    suspects: tuple[int, ...] = ()
    link: tuple[int, int] | None = None
    conclusive: bool = True  # False if more failures might say more


class Blame:
    def __init__(self, world: int) -> None:
        self._world = world
        self._symptoms: set[Symptom] = set()
        self._pools: dict[Symptom, _PooledSums] = {}
        self._offsets: dict[Cause, tuple[set[int], set[int]]] = defaultdict(lambda: (set(), set()))
        self._confirmed_links: set[Cause] = set()  # links whose errors follow one sender's data

    def add(self, symptom: Symptom, offset: tuple[int, int] | None) -> None:
        """A symptom with one sure origin. `offset` is the first wrong element's distance from each end of the output.

        It is None if the wrong elements coincide with the origin's data.
        """
        self._symptoms.add(symptom)
        for link in symptom.links():
            starts, ends = self._offsets[link]
            if offset and link not in self._confirmed_links:
                starts.add(offset[0])
                ends.add(offset[1])
            if offset is None or min(len(starts), len(ends)) >= _OFFSETS:
                self._confirmed_links.add(link)

    def add_uncertain(self, symptom: Symptom, trace: BlockTrace, kind: Hashable) -> None:
        """A wrong sum whose origin is unsure. Values can be compared between those of one `kind`."""
        # Where each rank has a sum of its own, a bad sender shows only in all of them together.
        key = replace(symptom, affected=frozenset() if symptom.sole_receiver else symptom.affected, origins=frozenset())
        self._pools.setdefault(key, _PooledSums(symptom.group)).add(symptom, trace, kind)

    def conclusions(self) -> list[Conclusion]:
        symptoms, confirmed_links, guessed = set(self._symptoms), set(self._confirmed_links), False
        for key, pool in self._pools.items():
            proven = pool.proven()
            origins = proven or (set() if self._symptoms else pool.likely())
            guessed |= origins != proven
            sets = [frozenset([origin]) for origin in origins] or [frozenset([*key.group, RESULT])]
            pooled = {replace(key, affected=affected, origins=each) for each in sets for affected in pool.affected}
            symptoms |= pooled
            confirmed_links |= {link for symptom in pooled if proven for link in symptom.links()}
        found = [_conclude(causes, confirmed_links, guessed) for causes in _fewest_causes(symptoms)]
        suspected = {rank for conclusion in found if not conclusion.link for rank in conclusion.suspects}
        if len(suspected) == self._world > 1:
            return [Conclusion("All ranks fail alike, so the evidence cannot tell them apart: suspect the library.")]
        return sorted(found, key=lambda conclusion: (not conclusion.suspects, conclusion.suspects, conclusion.text))


def _fewest_causes(symptoms: set[Symptom]) -> list[set[Cause]]:
    """A greedy cover. Each step gives all the causes that explain the same symptoms. Those with one origin go first."""
    left, cover = {symptom.causes(): len(symptom.origins) == 1 for symptom in symptoms}, []
    while left:
        explains = Counter(cause for causes in left for cause in causes)
        certain = Counter(cause for causes, is_certain in left.items() if is_certain for cause in causes)
        best = max(sorted(explains, key=str), key=lambda cause: (certain[cause], explains[cause]))
        explained = [causes for causes in left if best in causes]
        cover.append(set(explained[0].intersection(*explained)))
        left = {causes: is_certain for causes, is_certain in left.items() if best not in causes}
    return cover


def _conclude(causes: set[Cause], confirmed_links: set[Cause], guessed: bool) -> Conclusion:
    senders = sorted(sender for sender, receiver in causes if receiver is None and sender is not None)
    receivers = sorted(receiver for sender, receiver in causes if sender is None and receiver is not None)
    links = [(sender, receiver) for sender, receiver in causes if sender is not None and receiver is not None]
    if Cause() in causes and len(senders) == 1:  # Only the crossing groups of a layout narrow it down so far.
        text = f"Rank {senders[0]} is the one rank that is in every group with wrong results."
        return Conclusion(text, (senders[0],), conclusive=False)
    if Cause() in causes or len(senders) > 1 or len(receivers) > 1:
        ranks = name_ranks(receivers, compact=True)
        where = f"The wrong results are on {ranks}" if receivers else "Several ranks hold wrong results"
        text = f"{where}, but the evidence cannot tell which rank or link spoiled them."
        return Conclusion(text, tuple(receivers), conclusive=False)
    if not receivers:
        doubt = ", by the best fit to very few failures" if guessed else ""
        return Conclusion(f"Rank {senders[0]} sends bad data{doubt}.", (senders[0],), conclusive=not guessed)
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
        return Conclusion(text, link, link, conclusive=False)
    if Cause(*link) in confirmed_links:
        return Conclusion(f"The link from rank {sender} to rank {receiver} spoils data.", link, link)
    text = f"Rank {receiver} gets wrong results. The evidence cannot tell it from its link from rank {sender}."
    return Conclusion(text, (receiver,), conclusive=False)
