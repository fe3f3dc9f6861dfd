"""What a collective raises when the fault is another rank's. Ranks are always named by their world rank."""

from collections.abc import Iterable

from torch.distributed import DistBackendError

from rankwise.errors import RankwiseError


class CollectiveError(DistBackendError, RankwiseError):
    """The group has failed, and every later call on it fails too. `ranks` are those at fault."""

    def __init__(self, message: str, ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = sorted(ranks)


class MismatchError(CollectiveError):
    """Ranks made calls that do not fit together."""


class DeadRankError(CollectiveError):
    """A rank died or left while others needed it."""


class StalledRankError(CollectiveError):
    """A rank is alive, but did not make its call within the timeout."""


def name_ranks(ranks: Iterable[int]) -> str:
    return ", ".join(f"rank {rank}" for rank in ranks)
