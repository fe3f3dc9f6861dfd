"""The calls that each workload makes, step by step. Every rank computes the same list."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

import torch

from rankwise.diagnostics.check.settings import CheckSettings
from rankwise.diagnostics.collectives import BETWEEN_TWO, COLLECTIVES, Case, Kind
from rankwise.diagnostics.names import DTYPES

DEFAULT_STEPS = {"sweep": 3, "decode": 24, "zero3": 6, "replay": 500}
_MODEL_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_LARGE_BYTES = 4 << 20  # Larger calls take most of the time, so the dtypes take turns at them.
_ZERO3_UNITS = (49_984, 789_760, 3_152_384)  # the parameters of a transformer block 64, 256 and 512 wide


class Workload:
    def __init__(self, settings: CheckSettings, world: int, first_draw: int = 1) -> None:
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
        main = [dtype for dtype in dtypes if dtype in _MODEL_DTYPES] or dtypes
        featured = main[step % len(main)]
        names = [name for name in COLLECTIVES if name not in ("send", "barrier")]
        roots = itertools.cycle(range(self._world))
        for name, (turn, dtype) in itertools.product(names, enumerate(dtypes, start=step)):
            if self._world > 1 or name not in BETWEEN_TWO:
                cases = self._sizes(name, dtype, turn, self._settings.max_size if dtype is featured else _LARGE_BYTES)
                for case in cases if dtype in main else _every(3, cases, step):
                    root = (next(roots) + step) % self._world if case.entry.rooted else 0
                    yield from self.with_data(replace(case, root=root))
        for root, peer in itertools.permutations(range(self._world), 2):
            for case in _every(3, self._sizes("send", featured, root + peer, _LARGE_BYTES), step):
                yield from self.with_data(replace(case, root=root, peer=peer))
        yield Case("barrier", featured, (1,))

    def _sizes(self, name: str, dtype: torch.dtype, turn: int, limit: int) -> list[Case]:
        """A size for each power of four. In three turns they reach every power of two, and an odd size between."""
        most = max(1, min(limit, self._settings.max_size) // (dtype.itemsize * COLLECTIVES[name].blocks(self._world)))
        cases = []
        for power in range(most.bit_length() // 2 + 1):
            variant = (power + turn) % 3
            count = min(most, (variant + 1) * 4**power)
            if variant == 2:
                cases.append(Case(name, dtype, ((count - 2) | 1 if count > 1 else 1,), misalign=1 + power % 3))
            elif name == "all_gather" and count % 4 == 0:
                cases.append(Case(name, dtype, (4, count // 4), dim=-variant))
            else:
                cases.append(Case(name, dtype, (count,)))
        return list(dict.fromkeys(cases))


def _every(stride: int, cases: list[Case], step: int) -> list[Case]:
    return cases[step % min(stride, len(cases)) :: stride]
