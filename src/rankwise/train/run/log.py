"""The file behind --log."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.errors import InputError
from rankwise.train.run.lock import try_lock
from rankwise.train.run.paths import is_stored


class StepLog:
    """Exactly one JSON line a step, also after a resume that goes back behind the last line."""

    def __init__(self, path: Path, steps_done: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        if is_stored(path) and not try_lock(self._file):
            self._file.close()
            raise InputError(f"Another run is writing to --log {path}. Choose another path.")
        # Earlier lines go only when there is a step to replace them.
        self._bytes_kept = _bytes_up_to(path, steps_done) if is_stored(path) else None

    def write(self, record: Mapping[str, Any]) -> None:
        if self._bytes_kept is not None:
            self._file.truncate(self._bytes_kept)
            self._bytes_kept = None
        # JSON has no NaN.
        fields = {key: value if math.isfinite(value) else None for key, value in record.items() if value is not None}
        self._file.write(f"{json.dumps(fields)}\n".encode())

    def close(self) -> None:
        self._file.close()


def _bytes_up_to(path: Path, step: int) -> int:
    size = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            size += len(line)
    return size
