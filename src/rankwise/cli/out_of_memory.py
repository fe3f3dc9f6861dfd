"""Turns a failed allocation, on any device, into one message."""

import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.errors import RankwiseError

_LONGEST_REASON = 240


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        torch = sys.modules.get("torch")
        # torch has no error type for a failed allocation on the CPU, so only its text tells.
        _, on_cpu, reason = str(error).rpartition("DefaultCPUAllocator: ")
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError if torch else MemoryError)):
            raise
        detail = f" ({textwrap.shorten(reason, _LONGEST_REASON)})" if reason else ""
        raise RankwiseError(f"Out of memory{detail}. {remedy}") from None
