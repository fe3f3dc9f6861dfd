"""The flags that both commands share: how many ranks, and the files that results go to."""

import json
import os
from pathlib import Path
from typing import Any

from rankwise.distributed import launch
from rankwise.errors import InputError

DEFAULT_RANKS = 2


def count_ranks(ranks: int | None) -> int:
    job = launch.find_job()
    return ranks if ranks is not None else job.world_size if job else DEFAULT_RANKS


def require_writable(flag: str, path: Path | None) -> None:
    """Before the run, so that its results are not lost. Only rank 0's host need have the folder."""
    job = launch.find_job()
    if path is None or (job and job.rank):
        return
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise InputError(
            f"{flag} {path} cannot be written. Name a file in a folder that exists and that you may write to."
        )


def write_json(path: Path | None, content: dict[str, Any]) -> None:
    if path is not None:
        path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
