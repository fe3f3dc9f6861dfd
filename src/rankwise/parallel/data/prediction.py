"""Spares GPU ranks the host round trips of `Lockstep`, by predicting that a step repeats the one before it.

If every rank would send what it sent last step, every answer is last step's. So once steps repeat, ranks use those
answers without asking, and all launch the same collectives whatever their models do. A rank that differs says so in an
all-reduce on the device. All then raise `Misprediction` before any update, and the step runs again with round trips.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from rankwise.distributed.group import Group
from rankwise.parallel.data.lockstep import Lockstep, NextOp

_BACKOFF = 4  # after a misprediction, so many times more steps must repeat before the next try


class Misprediction(Exception):
    """Raised on all ranks. The step's gradients are not valid."""


class PredictedLockstep(Lockstep):
    """Predicts which gradients are used or left to reduce and, with `predicts_order`, ZeRO-3's gathers and reductions.

    A rank that leaves that order abandons its pass, so `predicts_order` needs passes with no other communication.
    """

    def __init__(self, group: Group, predicts_order: bool) -> None:
        super().__init__(group)
        self._predicts_order = predicts_order
        self._last_order: list[tuple[NextOp, int]] = []
        self._order: list[tuple[NextOp, int]] = []
        self._expected: deque[tuple[NextOp, int]] = deque()
        self._flags: list[bool] = []
        self._sums: list[int] = []
        self._repeats, self._repeats_needed = 0, 1
        self._in_step = self._is_predicting = self._flags_changed = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Around all passes of a step, which ends with `confirm_step`. Outside it nothing is predicted."""
        self._in_step, self._is_predicting = True, self._repeats >= self._repeats_needed
        self._last_order, self._order = self._order, []
        self._expected.extend(self._last_order if self._is_predicting else ())
        self._flags_changed = self.paths_differed = False
        try:
            yield
        except BaseException as error:
            self._repeats = 0
            self._repeats_needed *= _BACKOFF if isinstance(error, Misprediction) else 1
            raise
        finally:
            self._in_step = self._is_predicting = False
            self._expected.clear()

    @property
    def has_changed(self) -> bool:
        """Whether this rank's step has differed from its last, or from a peer's."""
        return self._flags_changed or self._order != self._last_order or (self._predicts_order and self.paths_differed)

    def confirm_step(self, has_changed_anywhere: bool) -> None:
        if self._is_predicting and has_changed_anywhere:
            raise Misprediction
        if self._in_step:
            self._repeats = 0 if has_changed_anywhere else self._repeats + 1

    def sum_flags(self, flags: list[bool]) -> list[int]:
        if not self._in_step:
            return super().sum_flags(flags)
        self._flags_changed |= flags != self._flags
        if not self._is_predicting:
            self._flags, self._sums = flags, super().sum_flags(flags)
        return self._sums

    def sync(self, op: NextOp, index: int = 0) -> list[int]:
        if op is NextOp.RESHARD or not self._follow(op, index):
            return super().sync(op, index)
        if op is NextOp.GATHER and self.gather:
            self.gather(index)
        return [index] * self._group.size

    def confirm_pass(self, has_problem: Callable[[], Tensor]) -> bool:
        if not self._follow(NextOp.RESHARD, 0):
            return False
        left_order, problems = self._count_ranks(False, has_problem())
        if left_order:
            raise Misprediction
        return not problems

    def _follow(self, op: NextOp, index: int) -> bool:
        """Record the operation. True if it is the predicted one, False if there is no prediction."""
        if self._in_step and self._predicts_order:
            self._order.append((op, index))
        if not self._expected:
            return False
        if self._expected[0] != (op, index):
            self._abandon_pass()
        self._expected.popleft()
        return True

    def _abandon_pass(self) -> NoReturn:
        """The peers will launch the rest of the pass's predicted collectives, so join those first."""
        for op, index in self._expected:
            if op is NextOp.RESHARD:
                break
            if join := {NextOp.GATHER: self.gather, NextOp.REDUCE: self.join_reduction}.get(op):
                join(index)
        self._expected.clear()
        self._count_ranks(True, torch.zeros((), dtype=torch.bool, device=self._group.device))
        raise Misprediction

    def _count_ranks(self, has_left_order: bool, has_problem: Tensor) -> list[int]:
        flags = torch.stack([torch.full_like(has_problem, has_left_order), has_problem])
        return self._group.all_reduce(flags.int()).tolist()
