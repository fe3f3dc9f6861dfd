"""Starts ranks on this host, waits for them, finds the cause of a failure, and leaves none behind."""

import math
import multiprocessing
import os
import pickle
import signal
import sys
import tempfile
import time
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import psutil
import torch.distributed as dist

from rankwise.backend.errors import StalledRankError
from rankwise.backend.watchdog import Deadline
from rankwise.distributed.launch import resources
from rankwise.distributed.launch.worker import FORWARDED_SIGNALS, Entrypoint, RankFailure, WorkerSpec, run_worker
from rankwise.distributed.launch.world import GroupSettings
from rankwise.errors import InputError, RankwiseError
from rankwise.limits import open_file_shortage, raise_open_file_limit
from rankwise.scoped import handling

_MAX_RANKS = 512
_FILES_PER_RANK, _SPARE_FILES = 4, 32  # the last rank inherits three pipes for each of the others, and adds a socket
_GRACE_SECONDS = 1.0  # from a failure or Ctrl-C to SIGTERM
_TERMINATE_SECONDS = 10.0  # from SIGTERM to SIGKILL
_SCRIPT_GRACE_SECONDS = 30.0  # from a first Ctrl-C to SIGTERM, as under torchrun: a script may save a checkpoint
_POLL_SECONDS = 0.2


class RankTraceback(Exception):
    """Carries a rank's traceback as the cause of its error in the launcher."""


class RankExit(RankwiseError):
    """A rank died, or its script failed. `status` is its exit status, or minus the signal that killed it."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class RankLost(RankwiseError):
    """Those `ranks` died or stalled, and nobody had asked the run to end."""

    def __init__(self, message: str, ranks: list[int]) -> None:
        super().__init__(message)
        self.ranks = ranks


def require_startable(ranks: int) -> None:
    if not 1 <= ranks <= _MAX_RANKS:
        raise InputError(f"Cannot start {ranks} ranks on one host. Use from 1 to {_MAX_RANKS}.")


def supervise(
    entrypoint: Entrypoint, world_size: int, settings: GroupSettings, is_script: bool, restartable: bool
) -> Any:
    require_startable(world_size)
    raise_open_file_limit()
    if shortage := open_file_shortage(_FILES_PER_RANK * world_size + _SPARE_FILES):
        raise InputError(f"Cannot start {world_size} ranks: {shortage}")
    threads = resources.threads_per_rank(world_size, resources.usable_cores())
    reader, writer = multiprocessing.Pipe(duplex=False)
    with reader, writer, tempfile.TemporaryDirectory(prefix="rankwise-") as folder:
        spec = WorkerSpec(entrypoint, world_size, threads, settings, folder, (reader, writer), is_script)
        ranks = _Workers(is_script, restartable)
        try:
            with handling(ranks.forward, *FORWARDED_SIGNALS):
                ranks.start(spec)
                ranks.wait(settings.timeout.total_seconds() if restartable and world_size == 1 else math.inf)
                ranks.terminate()
        finally:
            ranks.kill()
    return ranks.result()


class _Workers:
    def __init__(self, is_script: bool, restartable: bool) -> None:
        self._is_script, self._restartable = is_script, restartable
        self._lost: RankLost | None = None
        self._processes: list[BaseProcess] = []
        self._pending: dict[int, Connection] = {}
        self._reports: dict[int, Any] = {}
        self._deadline = float("inf")
        self._interrupted = False
        self._terminating = False

    def start(self, spec: WorkerSpec) -> None:
        # Forking saves each rank its imports, but CUDA and macOS's libraries do not survive it.
        forks = spec.settings.device == "cpu" and sys.platform == "linux" and not self._is_script
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        if forks:
            resources.prepare_to_fork(kernels=spec.settings.backend == "rankwise" and spec.world_size > 1)
        else:
            spec.entrypoint.store(spec.folder)
        # Signals wait until each rank has its own handlers.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, FORWARDED_SIGNALS)
        try:
            for rank in range(spec.world_size):
                self._pending[rank], report = context.Pipe(duplex=False)
                with report:
                    process = context.Process(target=run_worker, args=(spec, rank, report), name=f"rank {rank}")
                    process.start()
                self._processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def forward(self, number: int, _frame: object) -> None:
        self._restartable, self._lost = False, None
        for process in self._processes:
            if process.pid is not None and process.is_alive():
                os.kill(process.pid, number)
        if number == signal.SIGINT:
            self._start_grace(_SCRIPT_GRACE_SECONDS if self._is_script and not self._interrupted else _GRACE_SECONDS)
            self._interrupted = True

    def wait(self, stop_seconds: float = math.inf) -> None:
        """A lone rank has no peer to notice a stall, so it is lost once it has been stopped for `stop_seconds`."""
        stopped = Deadline(stop_seconds)
        while self._pending and time.monotonic() < self._deadline:
            # Polled too, because a dead rank's own children can hold its pipe open.
            wait(list(self._pending.values()), _POLL_SECONDS)
            for rank, connection in list(self._pending.items()):
                if not self._processes[rank].is_alive() or connection.poll():
                    self._collect(rank)
                elif stop_seconds == math.inf or psutil.Process(self._processes[rank].pid).status() != "stopped":
                    stopped.restart()
                elif stopped.has_passed() and self._restartable:
                    self._lost = RankLost(f"rank {rank} has been stopped for {stop_seconds:g} s.", [rank])
                    return

    def terminate(self) -> None:
        """Ask the ranks that are still at work to end. They may catch this, to write a report."""
        if self._lost:
            return
        self._terminating = True
        self._deadline = time.monotonic() + (_GRACE_SECONDS if self._interrupted else _TERMINATE_SECONDS)
        for rank in self._pending:
            self._processes[rank].terminate()
        self.wait()
        for process in self._processes if self._is_script else ():  # one that failed still flushes its files
            process.join(max(0, self._deadline - time.monotonic()))

    def _collect(self, rank: int) -> None:
        with self._pending.pop(rank) as connection:
            try:
                report = pickle.loads(connection.recv_bytes()) if connection.poll() else self._death(rank)
            except (EOFError, OSError):
                report = self._death(rank)
        self._reports[rank] = report
        if isinstance(report, RankFailure) and not (self._terminating or self._interrupted):
            self._start_grace()
            if self._restartable and isinstance(error := report.error, RankExit | StalledRankError) and not self._lost:
                self._lost = RankLost(str(error), error.ranks if isinstance(error, StalledRankError) else [rank])
                self._deadline = 0
            # A rank that is lost after another's Python error is lost because of it.
            self._restartable &= isinstance(report.error, RankExit | dist.DistError)

    def _death(self, rank: int) -> RankFailure | None:
        process = self._processes[rank]
        process.join(_GRACE_SECONDS)
        if self._is_script and process.exitcode == 0:
            return None
        status = process.exitcode or 0
        how = f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
        hint = " The kernel does that when memory runs out." if status == -signal.SIGKILL else ""
        # A death is noticed late, so it sorts before the errors that it caused; last if our own SIGTERM caused it.
        when = float("inf" if self._terminating else "-inf")
        return RankFailure(rank, when, RankExit(f"rank {rank} {how}.{hint}", status or 1))

    def _start_grace(self, seconds: float = _GRACE_SECONDS) -> None:
        self._deadline = min(self._deadline, time.monotonic() + seconds)

    def kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.join()
            process.close()
        for connection in self._pending.values():
            connection.close()

    def result(self) -> Any:
        failures = [report for report in self._reports.values() if isinstance(report, RankFailure)]
        if not failures and not self._pending:
            return self._reports[0]
        if self._interrupted:
            raise KeyboardInterrupt
        if self._lost:
            raise self._lost
        cause = min(failures, key=_likeliest_cause_first)
        raise cause.error from RankTraceback(f"on rank {cause.rank}\n{cause.traceback.rstrip()}")


def _likeliest_cause_first(failure: RankFailure) -> tuple[bool, bool, float]:
    # A communication error is what a rank sees of a peer's failure, and may be reported before it.
    return failure.time == float("inf"), isinstance(failure.error, dist.DistError), failure.time
