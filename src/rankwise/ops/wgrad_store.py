"""The queue in which weight gradients wait between a backward pass and the moment that a schedule picks."""

from collections import deque
from collections.abc import Callable, Iterable
from contextvars import ContextVar, Token
from functools import cache
from typing import Self

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwise._compat import parameters_of
from rankwise.errors import TrainingError

_active: ContextVar["WeightGradStore | None"] = ContextVar("weight_grad_store", default=None)
_Work = tuple[Callable[[], object], torch.Tensor | None]


def active_store() -> "WeightGradStore | None":
    """The store of the enclosing `with`. Read it during forward: CUDA's backward runs on another thread."""
    return _active.get()


class WeightGradStore:
    """Holds the weight gradients of the split layers whose forward ran inside `with store:`.

    After each microbatch's backward, `flush` closes its batch; `pop` runs the oldest batch.
    """

    def __init__(self) -> None:
        self._open: list[_Work] = []
        self._closed: deque[list[_Work]] = deque()
        self._entries: list[Token[WeightGradStore | None]] = []
        _guard_optimizers()

    def __enter__(self) -> Self:
        self._entries.append(_active.set(self))
        return self

    def __exit__(self, *exception: object) -> None:
        _active.reset(self._entries.pop())

    def __len__(self) -> int:
        """The number of closed batches."""
        return len(self._closed)

    def __bool__(self) -> bool:
        return True

    def put(self, work: Callable[[], object], weight: torch.Tensor | None = None) -> None:
        """Add `work` to the open batch. No optimizer will step `weight` until it has run."""
        self._open.append((work, weight))
        _count_pending(weight, 1)

    def flush(self) -> None:
        """Close the open batch, even an empty one, so that batches pair with microbatches."""
        self._closed.append(self._open)
        self._open = []

    @torch.no_grad()
    def pop(self) -> None:
        """Run the oldest closed batch, letting go of each activation as soon as it has been used."""
        if not self._closed:
            raise TrainingError("pop() found no batch of weight gradients. Call flush() after each backward.")
        batch = deque(self._closed.popleft())
        while batch:
            work, weight = batch.popleft()
            _count_pending(weight, -1)
            work()

    def clear(self) -> None:
        """Drop all pending weight gradients without running them."""
        self.flush()
        while self._closed:
            for _, weight in self._closed.pop():
                _count_pending(weight, -1)


def _count_pending(weight: torch.Tensor | None, change: int) -> None:
    if weight is not None:
        weight.pending_gradients = getattr(weight, "pending_gradients", 0) + change  # type: ignore[attr-defined]


def refuse_pending(weights: Iterable[torch.Tensor]) -> None:
    """Raise if a store still holds a gradient of any of `weights`."""
    waiting = sum(getattr(weight, "pending_gradients", 0) for weight in weights)
    if waiting:
        raise TrainingError(
            f"Cannot step with {waiting} weight gradients pending in a WeightGradStore. "
            "Call flush() and pop() for every microbatch first, or clear() to drop them."
        )


@cache
def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: refuse_pending(parameters_of(optimizer)))
