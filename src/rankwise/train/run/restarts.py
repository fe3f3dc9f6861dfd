"""Starts a run's ranks again, from the process that prepared it, when one is killed or stalls."""

import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from multiprocessing.reduction import DupFd
from pathlib import Path
from typing import Any

from rankwise.checkpoint.folder import saves_in
from rankwise.checkpoint.snapshots import Snapshots, open_snapshots
from rankwise.distributed.launch.supervisor import RankLost
from rankwise.errors import CheckpointError, RankwiseError, TrainingError
from rankwise.train.run.outputs import CHECKPOINTS, continues_in_place
from rankwise.train.run.resuming import SavedRun
from rankwise.train.run.saving import Failures
from rankwise.train.run.setup import Setup

_STARTING = -1
_FIELD_BYTES = 8


class Progress:
    """What rank 0 has done, in a nameless file that outlives it."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherited, (DupFd(self._descriptor),)

    @property
    def steps(self) -> int:
        """Done by the latest ranks, counting those of the save that they began with."""
        return int.from_bytes(os.pread(self._descriptor, _FIELD_BYTES, 0), signed=True)

    @steps.setter
    def steps(self, steps: int) -> None:
        os.pwrite(self._descriptor, steps.to_bytes(_FIELD_BYTES, signed=True), 0)

    @property
    def schedule(self) -> dict[str, Any] | None:
        """What `auto` chose. It goes by timings, so it might choose another, which rounds differently."""
        try:
            return json.loads(os.pread(self._descriptor, os.fstat(self._descriptor).st_size, _FIELD_BYTES))
        except ValueError:  # There is none, or the rank was killed before it had used or written it.
            return None

    @schedule.setter
    def schedule(self, choice: dict[str, Any]) -> None:
        os.pwrite(self._descriptor, json.dumps(choice).encode(), _FIELD_BYTES)


def _inherited(descriptor: Any) -> Progress:
    return Progress(descriptor.detach())


@dataclass(frozen=True)
class Attempt:
    """One start of the ranks. The defaults are for a launcher's, which we do not restart."""

    progress: Progress | None = None
    furthest: int = _STARTING
    """The last step that earlier attempts reached."""
    failures: Failures = Failures()  # noqa: RUF009
    snapshots: Snapshots | None = None
    """Only after a failure, since they cost time and memory."""
    from_snapshot: bool = False

    @property
    def is_restart(self) -> bool:
        """Whether earlier ranks began to train, and so have checked the outputs and shown the settings."""
        return self.furthest != _STARTING


def run_with_restarts(setup: Setup, start: Callable[[Setup, Attempt], int], report: Callable[[str], None]) -> int:
    """`start` runs the ranks to their end. `report` is told of each restart."""
    options, began = setup.options, time.monotonic()
    earlier, model_files = _saves(setup), _model_files(setup)
    failures: list[tuple[int, list[int]]] = []
    with ExitStack() as stack:
        progress = Progress(stack.enter_context(tempfile.TemporaryFile()).fileno())
        attempt = Attempt(progress)
        while True:
            progress.steps = _STARTING
            try:
                return start(setup, attempt)
            except RankLost as error:
                failures.append((progress.steps, error.ranks))
                reason = _why_not_restart(failures, options.max_restarts)
                if _model_files(setup) != model_files:
                    reason = f"The weights in {options.model} have changed, so the run was not restarted."
                if new_saves := [save for save in _saves(setup) if save not in earlier]:
                    setup = replace(setup, saved=SavedRun.read(new_saves[-1]))
                saved_step = setup.saved.step if setup.saved else 0
                if reason is not None:
                    if attempt.snapshots and attempt.snapshots.steps > saved_step:
                        _persist(attempt.snapshots, setup)
                    has_save = _saves(setup) != earlier or continues_in_place(options, setup.resumed)
                    resume = " Add --resume to continue from the last save." if reason and has_save else ""
                    raise RankwiseError(f"{error} {reason}{resume}".rstrip()) from None
                snapshots = attempt.snapshots or stack.enter_context(open_snapshots(setup.sizes.layout.world_size))
                place = f"the save of step {saved_step}" if setup.saved else "the beginning"
                from_snapshot = False
                if snapshots and (step := snapshots.steps) >= saved_step:
                    place, from_snapshot = f"the snapshot of step {step}", True
                report(f"{error}\nRestarting from {place} ({len(failures)} of at most {options.max_restarts}).")
            furthest, lost = max(attempt.furthest, progress.steps), Failures(len(failures), began)
            attempt = Attempt(progress, furthest, lost, snapshots, from_snapshot)


def _why_not_restart(failures: list[tuple[int, list[int]]], max_restarts: int) -> str | None:
    """Each failure is the steps done, and the ranks that were lost. Chance alone may hit one place twice."""
    if len(failures) > max_restarts:
        return f"The run has used up --max-restarts {max_restarts}." if max_restarts else ""
    steps = failures[-1][0]
    is_same_fault = failures[-2:] == [failures[-1]] * 2 and steps != _STARTING
    if is_same_fault or [step for step, _ in failures[-3:]] == [steps] * 3:
        place = "while starting" if steps == _STARTING else f"after step {steps}"
        return f"The run has failed {place} before, with no progress since, so it was not restarted."
    return None


def _persist(snapshots: Snapshots, setup: Setup) -> None:
    if setup.options.out:
        trained = [name for name, weight in setup.model.named_parameters() if weight.requires_grad]
        with suppress(CheckpointError, TrainingError):  # The earlier saves remain.
            snapshots.persist(setup.options.out / CHECKPOINTS, trained)


def _saves(setup: Setup) -> list[Path]:
    return saves_in(setup.options.out / CHECKPOINTS) if setup.options.out else []


def _model_files(setup: Setup) -> dict[Path, tuple[int, int] | None]:
    """The files that new ranks would read the weights from. An export into --model replaces them."""
    stored = setup.weights.tensors.values() if setup.weights else ()
    files = {part.file for tensor in stored for part in tensor.parts}
    return {file: (file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None for file in files}
