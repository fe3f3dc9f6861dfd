"""How the ranks of a new group tell each other things, before they have a transport."""

import json
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from rankwise.backend.errors import StalledRankError, name_ranks


class Rendezvous:
    def __init__(self, store: dist.Store, rank: int, ranks: Sequence[int], timeout: timedelta) -> None:
        # A store outlives its groups, and torch reuses their names. Counting uses keeps old keys out of sight.
        self.store = dist.PrefixStore(f"use{store.add(f'uses/{rank}', 1)}", store)
        self.rank, self.ranks, self.timeout = rank, list(ranks), timeout

    def gather(self, topic: str, value: Any, allowance: timedelta = timedelta()) -> list[Any]:
        """Every rank's value, which must suit JSON. `allowance` is added to the timeout."""
        keys = [f"{topic}/{rank}" for rank in range(len(self.ranks))]
        self.store.set(keys[self.rank], json.dumps(value))
        try:
            self.store.wait(keys, self.timeout + allowance)
        except RuntimeError:
            missing = [rank for rank, key in zip(self.ranks, keys, strict=True) if not self.store.check([key])]
            if missing:
                seconds = (self.timeout + allowance).total_seconds()
                message = f"{name_ranks(missing)} did not join the new group within {seconds:g} s."
                raise StalledRankError(message, missing) from None
        return [json.loads(value) for value in self.store.multi_get(keys)]
