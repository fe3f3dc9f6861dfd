"""The file behind --log."""

import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.errors import RankwiseError
from rankwise.training.run.paths import is_stored


class StepLog:
    """Exactly one JSON line a step, also after a resume that goes back behind the last line."""

    def __init__(self, path: Path, steps_done: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if is_stored(path):
            os.truncate(path, _bytes_up_to(path, steps_done))
        self._file = path.open("ab", buffering=0)

    def write(self, record: Mapping[str, Any]) -> None:
        # JSON has no NaN.
        fields = {key: value if math.isfinite(value) else None for key, value in record.items() if value is not None}
        try:
            self._file.write(f"{json.dumps(fields)}\n".encode())
        except OSError as error:
            raise RankwiseError(f"Cannot write --log {self._file.name}: {error.strerror}.") from None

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
