"""A pipeline schedule: the actions that each rank runs, in order."""

import json
import os
from collections.abc import Sequence
from typing import Any

from rankwise.errors import InputError
from rankwise.schedules import validation

MAX_FILE_BYTES = 64 * 2**20


class Schedule:
    """A list of (kind, stage, microbatch) for each rank. One that is incomplete or would deadlock cannot be made.

    Attributes:
        ranks: each rank's actions, in order.
        stage_ranks: the rank of each stage.
        microbatches: how many microbatches make one step.
        splits_backward: whether there are W actions. Without them, B computes the weight gradient too.
        order: all actions in one sequence that respects every rank's order and every dependency.
    """

    def __init__(self, ranks: Sequence[Sequence[Sequence[str | int]]], name: str = "custom") -> None:
        self.name = name
        self.ranks = validation.parse_rows(ranks)
        self.stage_ranks = validation.find_stage_ranks(self.ranks)
        self.microbatches = 1 + max(action.microbatch for row in self.ranks for action in row)
        self.splits_backward = any(action.kind == "W" for row in self.ranks for action in row)
        kinds = "FBW" if self.splits_backward else "FB"
        validation.check_complete(self.ranks, self.stage_ranks, self.microbatches, kinds)
        self.order = validation.running_order(self.ranks, self.stage_ranks)

    def to_json(self, **extra: Any) -> str:
        """JSON text with one line for each rank. `extra` adds keys, which `from_json` ignores."""
        head = {
            "name": self.name,
            "microbatches": self.microbatches,
            "stage_ranks": self.stage_ranks,
            "splits_backward": self.splits_backward,
            **extra,
        }
        fields = "".join(f" {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items())
        rows = ",\n".join(f"  {json.dumps(row)}" for row in self.ranks)
        return f'{{\n{fields} "ranks": [\n{rows}\n ]\n}}\n'

    @classmethod
    def from_json(cls, text: str | bytes) -> "Schedule":
        """Read `{"ranks": [[["F", stage, microbatch], ...], ...]}`, with an optional "name"."""
        try:
            document = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError(f"The schedule is not valid JSON: {error}.") from None
        if not isinstance(document, dict) or "ranks" not in document:
            raise InputError(
                'The schedule has no "ranks" key. Write {"ranks": [[["F", stage, microbatch], ...], ...]}.'
            )
        name = document.get("name", "custom")
        if not isinstance(name, str) or not name.isprintable() or len(name) > 80:
            raise InputError('The "name" of a schedule must be one line of printable text, at most 80 characters.')
        return cls(document["ranks"], name)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Schedule":
        """Read a JSON file."""
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise InputError(f"A schedule file has at most {MAX_FILE_BYTES >> 20} MiB, and this one is larger.")
            return cls.from_json(content)
        except OSError as error:
            raise InputError(f"Cannot read the schedule {path}: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"{path}: {error}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Schedule) and self.ranks == other.ranks

    def __hash__(self) -> int:
        return hash(self.ranks)

    def __repr__(self) -> str:
        sizes = f"{len(self.ranks)} ranks, {len(self.stage_ranks)} stages, {self.microbatches} microbatches"
        return f"<Schedule {self.name}: {sizes}>"
