"""The errors that rankwise raises on purpose, and how any layer names, finds and tells the ranks at fault.

The backend's own errors subclass torch's, in `backend.errors`.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class RankwiseError(Exception):
    """A fault whose message says all that a user needs. Commands print it without a traceback and exit 1."""


class InputError(RankwiseError, ValueError):
    """Bad input: the message gives the values, the rule and the remedy. Commands exit 2."""


class UnsupportedError(InputError):
    """A model, optimizer or layout that cannot be run rightly, refused before work starts."""


class CheckpointError(RankwiseError):
    """A checkpoint that is damaged, does not fit the model, or could not be written."""


class TrainingError(RankwiseError, RuntimeError):
    """A run that cannot go on rightly, such as replicas that differ or gradients that stay non-finite."""


def require_range(flag: str, value: float | None, least: float, most: float = 10**9) -> None:
    """None is a flag that was not given. A `most` that is a float only rules out infinity, and so is not shown."""
    if value is not None and not least <= value <= most:
        limit = f" and at most {most:,}" if isinstance(most, int) else ""
        raise InputError(f"{flag} is {value}, and must be a finite number, at least {least}{limit}.")


def name_ranks(ranks: Iterable[int], compact: bool = False) -> str:
    """As "rank 1, rank 2", which a search of the logs for one rank finds; or with `compact` as "ranks 1, 2"."""
    numbers = [str(rank) for rank in sorted(ranks)]
    if compact and len(numbers) != 1:
        return f"ranks {', '.join(numbers)}"
    return ", ".join(f"rank {number}" for number in numbers)


def outvoted(votes: Mapping[T, Hashable]) -> list[T]:
    """The voters who differ from the commonest value, or all of them where no one value is commonest."""
    (usual, count), *others = Counter(votes.values()).most_common()
    is_tied = bool(others) and others[0][1] == count
    return [voter for voter, value in votes.items() if is_tied or value != usual]


def gather_or_raise(
    work: Callable[[], T],
    all_gather: Callable[[Any], Sequence[Any]],
    encode: Callable[[Exception], Any],
    decode: Callable[[Any], Exception],
) -> list[T]:
    """Run `work` on every rank and return all results, or raise the first failed rank's error on every rank.

    `encode` turns an error into something that `all_gather` can carry, and `decode` turns that into the error to raise.
    An error for which `encode` gives None is raised on its own rank alone, without communicating.
    """
    result = report = None
    try:
        result = work()
    except Exception as error:
        if (report := encode(error)) is None:
            raise
    results, reports = zip(*all_gather([result, report]), strict=True)
    for report in reports:
        if report is not None:
            raise decode(report)
    return list(results)
