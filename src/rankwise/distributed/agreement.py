"""Checks and failures that all ranks share, so that every rank raises or none does and none is left waiting.

Each function is collective over `group`, by default the world. `errors` has the parts that the backend needs too.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch.distributed as dist

from rankwise.distributed.group import Group
from rankwise.errors import InputError, RankwiseError, gather_or_raise, name_ranks

T = TypeVar("T")

_DIFFERENCE = "{name} is {first} on rank {first_rank} and {other} on rank {other_rank}."


def gather_from_all(value: T) -> list[T]:
    return Group.world().all_gather_object(value)


def on_all_ranks(work: Callable[[], T], group: Group | None = None) -> list[T]:
    """Run `work` on every rank and return all results, or raise the first rank's `RankwiseError` on every rank."""
    return gather_or_raise(
        work,
        (group or Group.world()).all_gather_object,
        encode=lambda error: error if isinstance(error, RankwiseError) else None,
        decode=lambda error: error,
    )


def on_each_rank(work: Callable[[], T]) -> T:
    """As `on_all_ranks`, but each rank keeps its own result, which need not pickle."""
    results: list[T] = []
    on_all_ranks(lambda: results.append(work()))
    return results[0]


def on_first_rank(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 alone, and give its result or its error to every rank."""
    results: list[Any] = on_all_ranks(work if dist.get_rank() == 0 else lambda: None)
    return results[0]


def require_same(
    values: Mapping[Any, Any],
    remedy: str = "",
    group: Group | None = None,
    template: str = _DIFFERENCE,
    missing: Any = None,
) -> None:
    """Raise `InputError` on every rank at the first name whose value differs from the first rank's.

    The message is `template`, filled in, and then `remedy`. Beside the default's fields, `{listing}` is a line for
    each distinct value with its ranks. A rank that lacks the name has the value `missing`.
    """
    group = group or Group.world()
    of_ranks = dict(zip(group.world_ranks, group.all_gather_object(dict(values)), strict=True))
    (first_rank, firsts), *rest = of_ranks.items()
    for rank, others in rest:
        for name in firsts | others:
            first, other = firsts.get(name, missing), others.get(name, missing)
            if first != other:
                listing = _listing({rank: str(each.get(name, missing)) for rank, each in of_ranks.items()})
                difference = template.format(
                    name=name, first=first, first_rank=first_rank, other=other, other_rank=rank, listing=listing
                )
                raise InputError(f"{difference} {remedy}".rstrip())


def _listing(of_ranks: Mapping[int, str], most: int = 4) -> str:
    holders = defaultdict(list)
    for rank, value in of_ranks.items():
        holders[value].append(rank)
    lines = ""
    for value, ranks in holders.items():
        more = f" and {len(ranks) - most} more" if len(ranks) > most else ""
        lines += f"\n  {name_ranks(ranks[:most])}{more}: {value}"
    return lines
