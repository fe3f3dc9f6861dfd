"""Puts the process groups of a script that knows nothing of rankwise on our backend.

The launcher has made the default group already. The script's `init_process_group` adopts it, so no rank opens
MASTER_PORT, and each later group that would have used Gloo is made with our backend instead.
"""

import inspect
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from itertools import count
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d

from rankwise import _compat
from rankwise.backend import NAME


def take_over_process_groups() -> None:
    """For the rest of this process's life."""
    _compat.map_new_backends(lambda backend: NAME if "gloo" in str(backend) else backend)
    for name, wrap in (("init_process_group", _adopting), ("monitored_barrier", _on_our_backend)):
        replacement = wrap(getattr(dist, name))
        setattr(dist, name, replacement)
        setattr(distributed_c10d, name, replacement)


def _adopting(init: Callable[..., None]) -> Callable[..., None]:
    store, rank, size, generations = _compat.default_store(), dist.get_rank(), dist.get_world_size(), count()

    @wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        timeout, generation = given.get("timeout"), next(generations)
        if given.get("rank", -1) not in (-1, rank) or given.get("world_size", -1) not in (-1, size):
            if generation == 0 and dist.is_initialized():  # the script wants a world of its own, not the launcher's
                dist.destroy_process_group()
            init(*args, **kwargs)
        elif not dist.is_initialized():
            new_store = dist.PrefixStore(f"generation-{generation}", store)
            init(NAME, store=new_store, rank=rank, world_size=size, timeout=timeout)
        elif timeout is not None:
            _compat.set_group_timeout(timeout)

    return init_process_group


def _on_our_backend(barrier: Callable[..., None]) -> Callable[..., None]:
    """torch allows `monitored_barrier` on Gloo alone. Our ordinary barrier names the late ranks too."""

    @wraps(barrier)
    def monitored_barrier(group: Any = None, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        if dist.get_rank(group) < 0 or dist.get_backend(group) != NAME:
            barrier(group, timeout, wait_all_ranks)
        else:
            work: Any = dist.barrier(group, async_op=True)
            work.wait(timedelta(seconds=timeout) if isinstance(timeout, float) else timeout or timedelta())

    return monitored_barrier
