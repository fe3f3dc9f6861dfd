"""A run's saves in --out, those of a run that it replaces, its snapshots in memory, and when each is due."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from rankwise.checkpoint.background import PendingSave
from rankwise.checkpoint.folder import clear_unfinished, read_manifest, remove_save, saves_in, writing
from rankwise.checkpoint.snapshots import Snapshots
from rankwise.checkpoint.values import decode
from rankwise.distributed.agreement import on_first_rank
from rankwise.errors import CheckpointError, TrainingError
from rankwise.train.run.options import Options
from rankwise.train.run.outputs import CHECKPOINTS, REPLACED_FILE, continues_in_place, is_replaced
from rankwise.train.trainer import Trainer

AUTOMATIC_SECONDS = 15 * 60
_FAILURE_WAIT_SECONDS = 2


class Failures(NamedTuple):
    """How often the run has lost a rank since it `began`, by the monotonic clock."""

    total: int = 0
    began: float = 0.0

    def interval(self, cost: float) -> float:
        """The seconds between checkpoints that lose least, if each takes `cost`: the formula of Young and Daly."""
        return math.sqrt(2 * cost * (time.monotonic() - self.began) / self.total) if self.total else math.inf


def mark_replaced_saves(options: Options, resumed: Path | None) -> None:
    """Mark another run's saves in --out, which only --overwrite allows. Resuming a marked one takes that back."""
    is_in_place, revives = continues_in_place(options, resumed), resumed is not None and is_replaced(resumed)
    for save in saves_in(options.out / CHECKPOINTS) if options.out else ():
        with writing(save):
            if not is_in_place:
                (save / REPLACED_FILE).touch()
            elif revives:
                (save / REPLACED_FILE).unlink(missing_ok=True)


def remove_automatic_saves(out: Path) -> None:
    """Once the model is exported. What a killed save left goes too."""
    folder = out / CHECKPOINTS
    with writing(folder):
        clear_unfinished(folder)
        for save in saves_in(folder):
            with suppress(CheckpointError):  # A damaged save may be one that the user asked for.
                extra = decode(read_manifest(save)["progress"]["extra"])
                if isinstance(extra, dict) and extra.get("automatic"):
                    remove_save(save)
    with suppress(OSError):
        folder.rmdir()


class Saves:
    """Methods are collective, and properties are not."""

    def __init__(
        self,
        options: Options,
        trainer: Trainer,
        last: Path | None,
        lost: Failures,
        snapshots: Snapshots | None,
        unsaved_seconds: float,
    ) -> None:
        """`unsaved_seconds` of training lie between the last save and the snapshot that these ranks began with."""
        self._options, self._trainer, self._lost, self._snapshots = options, trainer, lost, snapshots
        self._folder = (options.out or Path()) / CHECKPOINTS
        self._pending: PendingSave | None = None
        self._snapshot_at = time.monotonic()
        self._begun_at = self._snapshot_at - unsaved_seconds
        self._save_seconds = self._snapshot_seconds = 0.0
        self.last = last
        """The newest save that is known to be committed."""
        self.held_step: int | None = None
        """The step of a save that waits for `release`."""
        self.failures: list[str] = []
        """Why automatic saves failed. Nobody asked for those, so they do not end the run."""

    @property
    def is_writing(self) -> bool:
        return self._pending is not None and not self._pending.done

    @property
    def is_overdue(self) -> bool:
        is_automatic = self._options.out is not None and self._options.save_every is None
        seconds = min(AUTOMATIC_SECONDS, math.inf if self._snapshots else self._lost.interval(self._save_seconds))
        return is_automatic and self._pending is None and time.monotonic() - self._begun_at >= seconds

    @property
    def is_snapshot_due(self) -> bool:
        seconds = self._lost.interval(self._snapshot_seconds)
        return self._snapshots is not None and time.monotonic() - self._snapshot_at >= seconds

    def snapshot(self, extra: dict[str, Any]) -> None:
        """Not while a save is unfinished, since a restart from here would pass over it."""
        if self._snapshots is None or self._pending:
            return
        began, is_written = time.monotonic(), False
        extra = extra | {"automatic": True, "unsaved_seconds": began - self._begun_at}
        with suppress(CheckpointError):  # Nobody asked for it.
            is_written = self._trainer.snapshot(self._snapshots, extra)
        self._snapshot_at = time.monotonic()
        self._snapshot_seconds = self._snapshot_at - began - self._snapshots.mapping_seconds
        self._snapshots = self._snapshots if is_written else None

    def begin(self, extra: dict[str, Any]) -> None:
        """Save in the background. It is committed only after `release`."""
        self.wait()
        self._begun_at = time.monotonic()
        extra = extra | {"automatic": self._options.save_every is None}
        try:
            self._pending = self._trainer.save_in_background(self._folder, extra, self._options.keep_saves, hold=True)
            self.held_step = self._trainer.steps
        except CheckpointError as error:
            self._fail(error)

    def release(self, commit: bool) -> None:
        assert self._pending
        self._pending.allow(commit)
        self.held_step = None
        if not commit:
            pending, self._pending = self._pending, None
            with suppress(CheckpointError, TrainingError):
                pending.wait()
            with suppress(OSError):
                self._folder.rmdir()  # A run that writes nothing leaves no folder behind.

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        try:
            pending.wait()
        except CheckpointError as error:
            self._fail(error)
        else:
            self._committed()
        self._save_seconds = time.monotonic() - self._begun_at

    def save(self, extra: dict[str, Any]) -> None:
        """Returns once it is committed."""
        self.wait()
        self._trainer.save(self._folder, extra, self._options.keep_saves)
        self._committed()

    @contextmanager
    def finishing_on_error(self) -> Iterator[None]:
        """The error may be one rank's, so this is not collective. The save under way is still worth having."""
        try:
            yield
        except Exception:
            if self._pending:
                self._pending.close(_FAILURE_WAIT_SECONDS)
            raise

    def remove_replaced(self) -> None:
        """Once this run has written a save or its model."""

        def remove() -> None:
            for save in filter(is_replaced, saves_in(self._folder)):
                with writing(save):
                    remove_save(save)

        on_first_rank(remove)

    def _committed(self) -> None:
        self.last = on_first_rank(lambda: saves_in(self._folder)[-1])
        self.remove_replaced()

    def _fail(self, error: CheckpointError) -> None:
        if self._options.save_every:
            raise error
        self._lost = self._lost if self._snapshots else Failures()  # A full disk is not tried again at every step.
        self.failures.append(str(error))
