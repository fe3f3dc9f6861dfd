"""Fills rows with whole examples, and spreads a step's examples evenly over the ranks."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence

import numpy as np

from rankwise.data.examples import PADDING, START

# Examples are packed a window at a time, which bounds the memory and keeps the time linear.
_WINDOW_TOKENS, _WINDOW_EXAMPLES, _WINDOW_ROWS = 1 << 22, 1 << 16, 16


class Packer:
    def __init__(self, length: int) -> None:
        self._length, self._tokens = length, 0
        self._window: list[np.ndarray] = []

    def add(self, example: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the rows of each window that is complete."""
        self._window.append(example)
        self._tokens += len(example)
        if self._tokens >= max(_WINDOW_TOKENS, _WINDOW_ROWS * self._length) or len(self._window) >= _WINDOW_EXAMPLES:
            yield from self.flush()

    def flush(self) -> Iterator[np.ndarray]:
        window, self._window, self._tokens = self._window, [], 0
        for members in best_fit([len(example) for example in window], self._length):
            yield padded([window[member] for member in members], self._length)


def best_fit(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Best-fit decreasing: each index, longest first, goes to the fullest row that has room for it."""
    rows: list[list[int]] = []
    spaces: list[tuple[int, int]] = []
    for index in _longest_first(lengths):
        if (found := bisect_left(spaces, (lengths[index], 0))) < len(spaces):
            space, row = spaces.pop(found)
        else:
            space, row = capacity, len(rows)
            rows.append([])
        rows[row].append(index)
        insort(spaces, (space - lengths[index], row))
    return rows


def balanced(lengths: Sequence[int], count: int) -> list[list[int]]:
    """`count` rows of nearly equal length: each index, longest first, goes to the shortest."""
    rows: list[list[int]] = [[] for _ in range(count)]
    totals = [(0, row) for row in range(count)]
    for index in _longest_first(lengths):
        total, row = totals[0]
        rows[row].append(index)
        heapq.heapreplace(totals, (total + lengths[index], row))
    return rows


def _longest_first(lengths: Sequence[int]) -> list[int]:
    return sorted(range(len(lengths)), key=lambda index: -lengths[index])


def padded(examples: Sequence[np.ndarray], length: int) -> np.ndarray:
    return np.concatenate([*examples, np.full(length - sum(map(len, examples)), PADDING)])


def unpacked(row: np.ndarray) -> list[np.ndarray]:
    row = row[row != PADDING]
    return np.split(row, np.flatnonzero(row & START)[1:])
