"""A rank that we started: it joins the default group, calls the function, reports, and exits with the launcher."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.launch import resources, world

FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class Entrypoint:
    """The function that every rank runs, with its arguments."""

    func: Callable[..., Any]
    args: tuple[Any, ...]
    path: str = ""

    def __call__(self) -> Any:
        return self.func(*self.args)

    def store(self, folder: str) -> None:
        """Write `func` once, with all that is bound to it, for the ranks that will be spawned.

        Through a pipe, each rank's start would wait for the one before to read it. The ranks map the tensors, such as
        a model's random weights, so they share those pages until they write to them, as forked ranks do.
        """
        self.path = os.path.join(folder, "entrypoint")
        torch.save(self.func, self.path, pickle_protocol=pickle.DEFAULT_PROTOCOL)

    def __reduce__(self) -> tuple[Any, ...]:
        # `args` are pickled for each rank, and so may hold a descriptor. Multiprocessing's pickler would share tensors.
        return _load_entrypoint, (self.path, pickle.dumps(self.args))


def _load_entrypoint(path: str, args: bytes) -> Entrypoint:
    function = torch.load(path, weights_only=False, mmap=True)  # from the launcher's private folder
    return Entrypoint(function, pickle.loads(args))


@dataclass(frozen=True)
class WorkerSpec:
    """What every rank is given."""

    entrypoint: Entrypoint
    world_size: int
    threads: int
    settings: world.GroupSettings
    folder: str
    # Nothing is ever sent: the read end gets EOF once the launcher has exited, even by SIGKILL.
    launcher_pipe: tuple[Connection, Connection]
    is_script: bool


@dataclass(frozen=True)
class RankFailure:
    rank: int
    time: float
    error: BaseException
    traceback: str = ""


def run_worker(spec: WorkerSpec, rank: int, report: Connection) -> None:
    """Send the function's result, or a `RankFailure`, through `report`."""
    watcher = threading.Thread(target=_exit_with_launcher, args=(spec,), daemon=True)
    pid = os.getpid()
    try:
        watcher.start()
        _install_signal_handlers()
        _prepare(spec, rank)
        result = spec.entrypoint()
        if spec.is_script:
            return
        _send(report, result if rank == 0 else None)
        # Peers may still be reading this rank's memory or sockets.
        watcher.join()
    except BaseException as error:
        if spec.is_script and os.getpid() != pid:  # a child that the script forked is not the rank
            raise
        _send(report, RankFailure(rank, time.monotonic(), _picklable(error), traceback.format_exc()))
        sys.exit(1)
    finally:
        if not spec.is_script:
            os._exit(1)  # No teardown: it could wait for a peer that is gone.
        os.dup(report.fileno())  # The launcher takes the end of the pipe for the end of the process.


def _prepare(spec: WorkerSpec, rank: int) -> None:
    size = str(spec.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    torch.set_num_threads(spec.threads)
    resources.keep_freed_memory()
    if spec.is_script and sys.__stdin__:  # multiprocessing gives its children /dev/null
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
    store = dist.FileStore(os.path.join(spec.folder, "store"), spec.world_size)
    world.join_locally(store, rank, spec.world_size, spec.settings)


def _install_signal_handlers() -> None:
    def interrupt_once(*_: object) -> None:
        # Ctrl-C arrives twice, from the terminal and from the launcher.
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt_once)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It ends the launcher, and the ranks then clean up and exit.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)


def _exit_with_launcher(spec: WorkerSpec) -> None:
    reader, writer = spec.launcher_pipe
    writer.close()
    reader.poll(None)
    shutil.rmtree(spec.folder, ignore_errors=True)
    os._exit(1)


def _send(report: Connection, message: Any) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Plain pickle copies tensors. Connection.send would share them with a process that is about to end.
    report.send_bytes(pickle.dumps(message))


def _picklable(error: BaseException) -> BaseException:
    """The error if it can be unpickled in the launcher, or else a RuntimeError with its text."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
