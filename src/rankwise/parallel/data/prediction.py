"""Spares GPU ranks the host round trips of `Lockstep`, by predicting that a step repeats the one before it.

If every rank would send what it sent last step, every answer is last step's. So once steps repeat, ranks use those
answers without asking. A rank that differs says so in an all-reduce on the device. All then raise `Misprediction`
before any update, and the step runs again with round trips.

At ZeRO-3 the prediction is the order of gathers and reductions among the calls of the other groups. A rank that leaves
it runs on to the end of the pass, so that its tp, cp, ep and pp peers get every call that they expect. It launches the
predicted gathers and reductions and no others, and catches up with them before each call of another group.

This cannot deadlock. The other groups have levels, from tp up to those that all ZeRO peers call alike, and the ranks of
a group make the same calls at its level and above. Those calls alone decide how far a rank has caught up, so any two
ranks launch the collectives that they share in one order. Calls that user code makes are not seen, so with any such
code the order is not predicted.
"""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice, takewhile

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.distributed.roles import Roles
from rankwise.parallel.data.lockstep import Lockstep, NextOp
from rankwise.scoped import assigned

_BACKOFF = 4  # after a misprediction, so many times more steps must repeat before the next try
_LEVELS = {"tensor": 0, "context": 1, "expert": 2, "data": 3, "pipeline": 3, "world": 3}
_END_OF_PASS = 4

_Entry = tuple[NextOp | None, int]  # a gather or reduction and its index, or None and the level of another call


class Misprediction(Exception):
    """Raised on all ranks. The step's gradients are not valid."""


class PredictedLockstep(Lockstep):
    """Predicts which gradients are used or left to reduce and, given `has_user_code`, ZeRO-3's order."""

    def __init__(self, roles: Roles, has_user_code: Callable[[], bool] | None) -> None:
        super().__init__(roles.gradient)
        self._world, self._has_user_code = roles.world, has_user_code
        self._listeners = [
            (vars(getattr(roles, role)), "before_call", _compat.disable_dynamo(partial(self._before_call, level)))
            for role, level in _LEVELS.items()
        ]
        self._last_order: list[_Entry] = []
        self._order: list[_Entry] = []
        self._expected: deque[_Entry] = deque()
        self._flags: list[bool] = []
        self._sums: list[int] = []
        self._repeats, self._repeats_needed = 0, 1
        self._in_step = self._in_pass = self._predicts_order = self._is_predicting = self._flags_changed = False

    @contextmanager
    def step(self) -> Iterator[None]:
        """Collective. Around all passes of a step, which ends with `confirm_step`. Outside it nothing is predicted."""
        # Hooks come and go, and ranks may differ in them, as when rank 0 alone logs.
        predicts_order = self._has_user_code is not None and not self._world.on_any_rank(self._has_user_code())
        if predicts_order != self._predicts_order:
            self._predicts_order, self._repeats = predicts_order, 0
        self._in_step, self._is_predicting = True, self._repeats >= self._repeats_needed
        self._last_order, self._order = self._order, []
        self._expected.extend(self._last_order if self._is_predicting else ())
        self._flags_changed = self.paths_differed = False
        try:
            with assigned(self._listeners if predicts_order else ()):
                yield
        except BaseException as error:
            self._repeats = 0
            self._repeats_needed *= _BACKOFF if isinstance(error, Misprediction) else 1
            raise
        finally:
            self._in_step = self._in_pass = self._is_predicting = False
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
        if op is NextOp.FORWARD:
            self._in_pass = self._in_step and self._predicts_order
        elif self._in_pass:
            self._order.append((op, index))
        if not (self._in_pass and self._expected):
            return super().sync(op, index)
        if op is not NextOp.FORWARD and not self._skip_to(op, index):
            return []
        if op is NextOp.GATHER and self.gather:
            self.gather(index)
        return [index] * self._group.size

    def confirm_pass(self, has_problem: Callable[[], Tensor]) -> bool:
        is_predicted = self._in_pass and bool(self._expected)
        self._before_call(_END_OF_PASS)
        self._in_pass = False
        if not is_predicted:
            return False
        problem, has_left_order = has_problem(), self._order != self._last_order[: len(self._order)]
        flags = torch.stack([torch.full_like(problem, has_left_order), problem])
        left_order, problems = self._world.all_reduce(flags.int()).tolist()
        if left_order:
            raise Misprediction
        return not problems

    def _skip_to(self, op: NextOp, index: int) -> bool:
        """False if it is not due. Only a gather skips others, so that late buckets never cost a rank its weights."""
        due = takewhile(lambda entry: entry[0], self._expected) if op is NextOp.GATHER else islice(self._expected, 1)
        if (op, index) not in due:
            return False
        while (entry := self._expected.popleft()) != (op, index):
            self._join(*entry)
        return True

    def _before_call(self, level: int) -> None:
        """Catch up with the next predicted call of this level, but pass none of a higher level."""
        if not self._in_pass:
            return
        self._order.append((None, level))
        while self._expected and (self._expected[0][0] or self._expected[0][1] < level):
            self._join(*self._expected.popleft())
        if self._expected and self._expected[0] == (None, level):
            self._expected.popleft()

    def _join(self, op: NextOp | None, index: int) -> None:
        """Launch a collective for the peers' sake."""
        if join := op and {NextOp.GATHER: self.gather, NextOp.REDUCE: self.join_reduction}[op]:
            join(index)
