"""Checks a command's --json and --plot before it does its work, so that no result is lost."""

import os
from pathlib import Path

from rankwise.errors import InputError

_PICTURES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")


def check_outputs(json: Path | None = None, plot: Path | None = None, is_writer: bool = True) -> None:
    """Under a launcher, only the host of the rank that `is_writer` need have the folders."""
    if plot and plot.suffix.lower() not in _PICTURES:
        raise InputError(f"--plot {plot} names no picture format. End it with one of {', '.join(_PICTURES)}.")
    for path in filter(None, (json, plot) if is_writer else ()):
        if not path.parent.is_dir():
            raise InputError(f"{path} cannot be written: there is no folder {path.parent}. Make it first.")
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise InputError(f"Cannot write {path}: it is a folder, or not writable. Choose another file.")
