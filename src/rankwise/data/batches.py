"""Cuts a corpus into sequences and orders them. The order depends on the seed alone, never on the layout."""

import mmap
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from rankwise.data.corpus import Corpus
from rankwise.ops.cross_entropy import IGNORED

_SHUFFLE_ROUNDS = 6


class Sequences:
    """Consecutive runs of `length` tokens, of which dp rank `rank` of `ranks` reads its share of each batch."""

    def __init__(self, corpus: Corpus, length: int, rank: int, ranks: int) -> None:
        self.count = corpus.tokens // length
        self._rank, self._ranks = rank, ranks
        with corpus.file.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapping.madvise(mmap.MADV_RANDOM)
        self._rows = np.frombuffer(self._mapping, corpus.dtype, self.count * length).reshape(self.count, length)

    def shuffled(self, position: int, size: int, seed: int) -> dict[str, Tensor]:
        """The batch that follows `position` sequences of training. Each epoch is another order of all of them."""
        positions = (divmod(each, self.count) for each in self._share(position, size))
        ids = self._read([permuted(index, self.count, f"{seed} {epoch}") for epoch, index in positions])
        return {"input_ids": ids, "labels": ids}

    def in_order(self, size: int, most_batches: int) -> Iterator[dict[str, Tensor]]:
        """Each sequence once. Rows that only fill the last batch have no valid token."""
        for position in range(0, min(self.count, size * most_batches), size):
            positions = self._share(position, size)
            ids = self._read([each % self.count for each in positions])
            is_padding = torch.tensor(positions).unsqueeze(1) >= self.count
            yield {"input_ids": ids, "labels": ids.masked_fill(is_padding, IGNORED)}

    def _share(self, position: int, size: int) -> range:
        share = size // self._ranks
        return range(position + share * self._rank, position + share * (self._rank + 1))

    def _read(self, indices: Sequence[int]) -> Tensor:
        ids = torch.from_numpy(self._rows[indices].astype(np.int64))
        # The pages stay in the kernel's cache, but leave this process's resident set.
        self._mapping.madvise(mmap.MADV_DONTNEED)
        return ids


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
