"""Turns a failed allocation, on any device, into one message."""

import ctypes
import errno
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager

from rankwise.errors import RankwiseError

_LONGEST_REASON = 240
_raise_errno = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)(("PyErr_SetFromErrno", ctypes.pythonapi))


@contextmanager
def explaining_out_of_memory(remedy: str = "Use smaller sizes, or fewer ranks.") -> Iterator[None]:
    """Use it in the rank that allocates, inside any clean-up that does I/O.

    torch raises a plain RuntimeError for a failed allocation on the CPU. What marks it is that the thread's errno is
    still ENOMEM, and the next system call may overwrite that.
    """
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        on_cpu = _errno() == errno.ENOMEM and type(error) is RuntimeError
        torch = sys.modules.get("torch")
        if not (on_cpu or isinstance(error, torch.OutOfMemoryError | MemoryError if torch else MemoryError)):
            raise
        reason = str(error).rpartition("DefaultCPUAllocator: ")[2]  # without torch's source location
        detail = f" ({textwrap.shorten(reason, _LONGEST_REASON)})" if reason else ""
        raise RankwiseError(f"Out of memory{detail}. {remedy}") from None


def _errno() -> int | None:
    """C's own errno. `ctypes.get_errno` has only a copy, from the last call made through ctypes."""
    try:
        return _raise_errno(OSError)
    except OSError as error:
        return error.errno
