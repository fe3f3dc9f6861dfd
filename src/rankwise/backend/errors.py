"""What the backend raises when the fault is another rank's, and what it logs. Ranks are named by their world rank."""

import json
import logging
from collections.abc import Iterable
from functools import cache
from typing import Self

from torch.distributed import DistBackendError

from rankwise.errors import RankwiseError

log = logging.getLogger("rankwise")


class CollectiveError(DistBackendError, RankwiseError):
    """The group has failed, and every later call on it fails too. `ranks` are those at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)

    def copy(self) -> Self:
        """A copy to raise, so that the one that is kept holds no traceback, and no tensors through it."""
        return type(self)(str(self), self.ranks)

    def to_json(self, limit: int) -> str:
        """At most `limit` characters, for another rank to raise."""
        message, ranks = str(self), self.ranks[: limit // 32]
        while len(text := json.dumps([type(self).__name__, message, ranks])) > limit:
            message = message[: len(message) * 9 // 10]
        return text

    @staticmethod
    def from_json(text: str | bytes) -> "CollectiveError":
        name, message, ranks = json.loads(text)
        kinds = {kind.__name__: kind for kind in (MismatchError, DeadRankError, StalledRankError)}
        return kinds.get(name, CollectiveError)(message, ranks)


class MismatchError(CollectiveError):
    """Ranks made calls that do not fit together."""


class DeadRankError(CollectiveError):
    """A rank died or left while others needed it."""


class StalledRankError(CollectiveError):
    """A rank is alive, but did not make its call within the timeout."""


def reentered(rank: int) -> CollectiveError:
    return CollectiveError(
        f"rank {rank} called a collective from a signal handler that had interrupted another on the same group. "
        "Set a flag in the handler, and communicate after it has returned.",
        [rank],
    )


@cache
def warn_once(message: str) -> None:
    log.warning(message)
