"""Orders a run's rows and gives each rank its share. A step's examples depend on the seed, never on the layout."""

import math
import mmap
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
import torch
import xxhash
from torch import Tensor

from rankwise.data.corpus import Corpus
from rankwise.data.examples import PADDING, START, TOKEN, TRAINED
from rankwise.data.packing import balanced, padded, unpacked
from rankwise.ops.cross_entropy import IGNORED

_SHUFFLE_ROUNDS = 6


@dataclass(frozen=True)
class Source:
    corpus: Corpus
    rows: range
    weight: float = 0.0
    """Its share of the rows, relative to the other sources'. By default its size."""


@dataclass(frozen=True)
class Dataset:
    """Rows of `length` tokens. A position counts the rows that training has taken, over all epochs."""

    sources: tuple[Source, ...]
    length: int
    is_packed: bool
    """Whether rows hold whole examples. An epoch's last step is then short, and a stream's runs into the next."""

    @cached_property
    def count(self) -> int:
        return sum(len(source.rows) for source in self.sources)

    def position_after(self, position: int, batch: int, steps: int = 1) -> int:
        if not self.is_packed:
            return position + steps * batch
        epoch, index = divmod(position, self.count)
        if steps < (first := math.ceil((self.count - index) / batch)):
            return position + steps * batch
        epochs, rest = divmod(steps - first, math.ceil(self.count / batch))
        return (epoch + 1 + epochs) * self.count + rest * batch

    def steps_until(self, position: int, batch: int, epochs: float) -> int:
        """From `position` to the end of so many epochs."""
        end = round(epochs * self.count)
        if not self.is_packed or end <= position:
            return max(end - position, 0) // batch
        first = min(end, (position // self.count + 1) * self.count) - position
        whole, rest = divmod(end - position - first, self.count)
        return math.ceil(first / batch) + whole * math.ceil(self.count / batch) + math.ceil(rest / batch)

    @cached_property
    def rows_per_source(self) -> list[int]:
        """How many of an epoch's rows each source gives."""
        weights = list(accumulate((source.weight or len(source.rows) for source in self.sources), initial=0))
        return [stop - start for start, stop in pairwise(round(each / weights[-1] * self.count) for each in weights)]

    def in_order(self, index: int) -> tuple[int, int]:
        """The source, and its row."""
        source, index = _locate(index, [len(each.rows) for each in self.sources])
        return source, self.sources[source].rows[index]

    def shuffled(self, position: int, seed: int) -> tuple[int, int]:
        """Each epoch is another order. A source that is mixed with others gives all its rows before it repeats one."""
        epoch, index = divmod(position, self.count)
        source, index = _locate(permuted(index, self.count, f"{seed} {epoch}"), self.rows_per_source)
        rows = self.sources[source].rows
        if len(self.sources) > 1:
            passes, index = divmod(epoch * self.rows_per_source[source] + index, len(rows))
            index = permuted(index, len(rows), f"{seed} {passes} {source}")
        return source, rows[index]


def _locate(index: int, sizes: list[int]) -> tuple[int, int]:
    starts = list(accumulate(sizes, initial=0))
    part = bisect_right(starts, index) - 1
    return part, index - starts[part]


class Sequences:
    """The share of each batch that is for data rank `rank` of `ranks`.

    A step's examples are packed again, into one row for each microbatch, so that all are equally long and
    next to nothing is padding. More rows are used where those would be longer than `widest`. With `masks_padding`
    they have an `attention_mask`, for a loss that would count the padding otherwise.
    """

    def __init__(
        self,
        data: Dataset,
        rank: int,
        ranks: int,
        microbatches: int = 1,
        widest: int | None = None,
        masks_padding: bool = False,
    ) -> None:
        self.count, self._data, self._masks_padding = data.count, data, masks_padding
        self._rank, self._ranks, self._microbatches, self._widest = rank, ranks, microbatches, widest or math.inf
        self._mappings = []
        for source in data.sources:
            with source.corpus.file.open("rb") as file:
                self._mappings.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            self._mappings[-1].madvise(mmap.MADV_RANDOM)

    def shuffled(self, position: int, size: int, seed: int) -> dict[str, Tensor]:
        """The batch that follows `position` rows of training."""
        if self._data.is_packed:
            return self._repacked(self._step_rows(position, size, seed), size)
        return _batch(self._read([self._data.shuffled(each, seed) for each in self._share(position, size)]))

    def tokens(self, position: int, size: int, seed: int) -> int:
        """In that batch, over all ranks and without padding."""
        if self._data.is_packed:
            return int((self._step_rows(position, size, seed) != PADDING).sum())
        return size * self._data.length

    def in_order(self, size: int, most_batches: int | None) -> Iterator[dict[str, Tensor]]:
        """Each row once. Rows that only fill the last batch have no valid token."""
        for position in range(0, self.count, size)[:most_batches]:
            if self._data.is_packed:
                positions = range(position, min(position + size, self.count))
                yield self._repacked(self._read([self._data.in_order(each) for each in positions]), size)
                continue
            positions = self._share(position, size)
            rows = self._read([self._data.in_order(each % self.count) for each in positions])
            rows[np.array(positions) >= self.count] &= TOKEN
            yield _batch(rows)

    def _share(self, position: int, size: int) -> range:
        share = size // self._ranks
        return range(position + share * self._rank, position + share * (self._rank + 1))

    def _step_rows(self, position: int, size: int, seed: int) -> np.ndarray:
        positions = range(position, self._data.position_after(position, size))
        return self._read([self._data.shuffled(each, seed) for each in positions])

    def _read(self, places: Sequence[tuple[int, int]]) -> np.ndarray:
        rows = np.empty((len(places), self._data.length), np.uint32)
        for row, (source, index) in zip(rows, places, strict=True):
            corpus = self._data.sources[source].corpus
            offset = index * len(row) * np.dtype(corpus.dtype).itemsize
            row[:] = np.frombuffer(self._mappings[source], corpus.dtype, len(row), offset)
            if not corpus.counts:
                row |= TRAINED
        for mapping in self._mappings:  # The pages stay in the kernel's cache, but leave this process's resident set.
            mapping.madvise(mmap.MADV_DONTNEED)
        return rows

    def _repacked(self, packed: np.ndarray, size: int) -> dict[str, Tensor]:
        stored = [unpacked(row) for row in packed]
        examples = [example for row in stored for example in row]
        lengths, parts = [len(example) for example in examples], self._ranks * self._microbatches
        for count in range(parts * max(math.ceil(sum(lengths) / self._widest / parts), 1), size + 1, parts):
            rows = [[examples[index] for index in row] for row in balanced(lengths, count)]
            if max(sum(map(len, row)) for row in rows) <= self._widest:
                break
        else:
            rows = sorted(stored, key=lambda row: -sum(map(len, row))) + [[]] * (size - len(stored))
        share = rows[self._rank :: self._ranks]
        width = max(2, *(sum(map(len, row)) for row in share))
        tokens = np.stack([padded(row, width) for row in share])
        mask = {"attention_mask": torch.from_numpy(tokens != PADDING).long()} if self._masks_padding else {}
        return _batch(tokens, self._data.length) | mask


def _batch(rows: np.ndarray, longest: int | None = None) -> dict[str, Tensor]:
    """With `longest`, the rows are packed. Their padding is a document of its own, which trains nothing."""
    is_padding = rows == PADDING
    ids = np.where(is_padding, 0, rows & TOKEN).astype(np.int64)
    batch = {"input_ids": ids, "labels": np.where((rows >= TRAINED) & ~is_padding, ids, IGNORED)}
    if longest:
        starts = (rows & START).astype(bool)
        starts[:, 1:] &= ~is_padding[:, :-1]
        columns = np.arange(rows.shape[1])
        batch["position_ids"] = (columns - np.maximum.accumulate(starts * columns, axis=1)) % longest
    return {key: torch.from_numpy(value) for key, value in batch.items()}


def permuted(index: int, count: int, key: str) -> int:
    """A keyed shuffle of range(count) that needs no table: a Feistel network, repeated until it lands in range."""
    bits = -(-(count - 1).bit_length() // 2)
    mask = (1 << bits) - 1
    while True:
        left, right = index >> bits, index & mask
        for round_number in range(_SHUFFLE_ROUNDS):
            left, right = right, left ^ (xxhash.xxh3_64_intdigest(f"{key} {round_number} {right}".encode()) & mask)
        index = left << bits | right
        if index < count:
            return index
