"""The calls that each workload makes, step by step. Every rank computes the same list."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from rankwise.probe.check.settings import Settings
from rankwise.probe.collectives import BETWEEN_TWO, COLLECTIVES, Case, Kind
from rankwise.probe.names import DTYPES

DEFAULT_STEPS = {"sweep": 2, "decode": 24, "zero3": 6, "replay": 500}
_MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_ZERO3_UNITS = (49_984, 789_760, 3_152_384)  # the parameters of a transformer block 64, 256 and 512 wide


class Workload:
    def __init__(self, settings: Settings, world: int, first_draw: int = 1) -> None:
        self._settings, self._world = settings, world
        self.name = "replay" if settings.replay else settings.workload
        self._draws = itertools.count(first_draw)
        self._streams: dict[Case, Iterator[Case]] = {}

    def step(self, number: int) -> Iterable[Case]:
        if replay := self._settings.replay:  # In turn with other data, or a stale result would be right.
            return replay.case, replace(replay.case, draw=replay.case.draw + 1)
        return {"sweep": self._sweep, "decode": self._decode, "zero3": self._zero3}[self.name](number)

    def largest(self) -> int:
        """The bytes of the largest call."""
        if self.name == "sweep":
            return self._settings.max_size
        if self.name == "decode":
            figures = self._settings.decode
            elements = max(max(figures.tokens) * max(figures.hidden, figures.vocab), figures.prefill * figures.hidden)
            return elements * max(dtype.itemsize for dtype in self._dtypes((torch.bfloat16,)))
        return max((case.nbytes(self._world) for case in Workload(self._settings, self._world).step(0)), default=0)

    def with_data(self, case: Case) -> list[Case]:
        """The calls that check one shape: each kind of data, and each float sum twice.

        Other data always come between a call and its repeat, or a stale result would be right.
        """

        def fresh(kind: Kind) -> Case:
            return replace(case, kind=kind, draw=next(self._draws))

        if self._settings.data == "int" or not case.dtype.is_floating_point:
            return [fresh("int")]
        first, second = fresh("float"), fresh("int" if self._settings.data == "both" else "float")
        repeats = [call for call in (first, second) if call.kind == "float" and case.entry.reduces]
        return [first, second, *repeats]

    def _take(self, case: Case, calls: int) -> Iterator[Case]:
        """Exactly `calls` calls of this shape, going on next time with whichever data are then due."""
        if case not in self._streams:
            self._streams[case] = itertools.chain.from_iterable(map(self.with_data, itertools.repeat(case)))
        return itertools.islice(self._streams[case], calls)

    def _dtypes(self, default: Iterable[torch.dtype]) -> list[torch.dtype]:
        floats_only = self._settings.data == "float"
        return [dtype for dtype in self._settings.dtypes or default if dtype.is_floating_point or not floats_only]

    def _decode(self, step: int) -> Iterator[Case]:
        figures = self._settings.decode
        tokens = figures.tokens[step % len(figures.tokens)]
        for dtype in self._dtypes((torch.bfloat16,)):
            yield from self._take(Case("all_reduce", dtype, (tokens, figures.hidden)), figures.all_reduces)
            logits = (tokens, max(1, figures.vocab // self._world))
            yield from self._take(Case("all_gather", dtype, logits, dim=-1), 1)
            if figures.prefill and step % figures.prefill_every == 0:
                yield from self.with_data(Case("all_reduce", dtype, (figures.prefill, figures.hidden)))

    def _zero3(self, step: int) -> Iterator[Case]:
        for dtype, parameters in itertools.product(self._dtypes(_MODEL_DTYPES), _ZERO3_UNITS):
            shard = (-(-parameters // self._world),)
            yield from self.with_data(Case("all_gather", dtype, shard, in_place=True, asynchronous=True))
            yield from self.with_data(Case("reduce_scatter", dtype, shard, asynchronous=True))

    def _sweep(self, step: int) -> Iterator[Case]:
        dtypes = self._dtypes(DTYPES.values())
        names = [name for name in COLLECTIVES if name not in ("send", "barrier")]
        roots = itertools.count(step)
        for name, dtype in itertools.product(names, dtypes):
            if self._world > 1 or name not in BETWEEN_TWO:
                for case in self._sizes(name, dtype, step, every=1 if dtype in _MODEL_DTYPES else 3):
                    root = next(roots) % self._world if case.entry.rooted else 0
                    yield from self.with_data(replace(case, root=root))
        for root, peer in itertools.permutations(range(self._world), 2):
            for case in self._sizes("send", dtypes[step % min(3, len(dtypes))], step, every=4):
                yield from self.with_data(replace(case, root=root, peer=peer))
        yield Case("barrier", dtypes[0], (1,))

    def _sizes(self, name: str, dtype: torch.dtype, step: int, every: int) -> list[Case]:
        """Powers of four up to the limit. In turn they are kept, or made odd and misaligned."""
        most = max(1, self._settings.max_size // (dtype.itemsize * COLLECTIVES[name].blocks(self._world)))
        counts = sorted({min(most, 4**power) for power in range(most.bit_length() // 2 + 1)})
        cases = [
            Case(name, dtype, ((count - 1) | 1,), misalign=1 + place % 3)
            if (place + step) % 2
            else Case(name, dtype, (count,))
            for place, count in enumerate(counts)
        ]
        return cases[step % min(every, len(cases)) :: every]
