"""Keeps two runs from writing to one --out."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from rankwise.errors import InputError

LOCK_FILE = ".rankwise-lock"
# The ranks of a run that was killed take a moment to end.
_WAIT_SECONDS, _POLL_SECONDS = 0.5, 0.02


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The kernel releases the lock however the run ends. A run that writes nothing leaves no folder behind."""
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    with _acquire(out):
        try:
            yield
        finally:
            with suppress(OSError):
                (out / LOCK_FILE).unlink()
                for folder in created:
                    folder.rmdir()


def _acquire(out: Path) -> IO[bytes]:
    deadline = time.monotonic() + _WAIT_SECONDS
    while True:
        try:
            out.mkdir(parents=True, exist_ok=True)
            file = (out / LOCK_FILE).open("ab")
        except OSError as error:
            raise InputError(f"Cannot write --out {out}: {error.strerror}. Choose another path.") from None
        # The run that held this file may have removed it since it was opened.
        if try_lock(file) and os.fstat(file.fileno()).st_nlink:
            return file
        file.close()
        if time.monotonic() > deadline:
            raise InputError(f"Another run is writing to --out {out}. Wait for it to end, or choose another path.")
        time.sleep(_POLL_SECONDS)


def try_lock(file: IO[bytes]) -> bool:
    """False if another process holds the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks, which must not stop every run.
        return not isinstance(error, BlockingIOError)
    return True
