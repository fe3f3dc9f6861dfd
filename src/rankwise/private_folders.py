"""Folders that only this user can write to, for files that are trusted: compiled code and the ranks' store."""

import os
import stat
import tempfile
from contextlib import suppress
from pathlib import Path


def private_folder(path: Path) -> Path | None:
    """The folder, made if need be. None if that fails, or if it is a link, another user's or open to others."""
    with suppress(OSError):
        path.mkdir(0o700, parents=True, exist_ok=True)
        status = path.lstat()
        if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022:
            return path
    return None


def private_temporary_folder() -> Path | None:
    with suppress(OSError):  # there may be no temporary folder at all
        return private_folder(Path(tempfile.gettempdir(), f"rankwise-{os.getuid()}"))
    return None
