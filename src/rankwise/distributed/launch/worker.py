"""The life of one rank that we started: join, call the function, report, and never outlive the launcher."""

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
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch.distributed as dist

from rankwise.distributed.launch import resources, world

FORWARDED_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Call:
    fn: Callable[..., Any]
    args: tuple[Any, ...]

    def __call__(self) -> Any:
        return self.fn(*self.args)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned rank needs its own copy, as a forked one has. Multiprocessing's pickler would share tensors.
        return pickle.loads, (pickle.dumps(partial(self.fn, *self.args)),)


@dataclass(frozen=True)
class Task:
    """What every rank is given."""

    call: Call
    world_size: int
    threads: int
    settings: world.GroupSettings
    folder: str
    # Nothing is ever sent: the reading end sees the end of the file once the launcher is gone, however it went.
    lifeline: tuple[Connection, Connection]


@dataclass(frozen=True)
class Failure:
    rank: int
    time: float
    error: BaseException
    traceback: str = ""


def work(task: Task, rank: int, report: Connection) -> None:
    """Send the function's result, or a `Failure`, through `report`."""
    watcher = threading.Thread(target=_end_with_launcher, args=(task,), daemon=True)
    try:
        watcher.start()
        _take_signals()
        _prepare(task, rank)
        result = task.call()
        _send(report, result if rank == 0 else None)
        # Peers may still be reading this rank's memory or sockets.
        watcher.join()
    except BaseException as error:
        _send(report, Failure(rank, time.monotonic(), _portable(error), traceback.format_exc()))
    finally:
        os._exit(1)  # No teardown: it could wait for a peer that is gone.


def _prepare(task: Task, rank: int) -> None:
    size = str(task.world_size)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    torch.set_num_threads(task.threads)
    resources.keep_freed_memory()
    store = dist.FileStore(os.path.join(task.folder, "store"), task.world_size)
    world.join_locally(store, rank, task.world_size, task.settings)


def _take_signals() -> None:
    def interrupt_once(*_: object) -> None:
        # Ctrl-C arrives twice, from the terminal and from the launcher.
        signal.signal(signal.SIGINT, lambda *_: None)
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, interrupt_once)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # It ends the launcher, and then the ranks clear up and follow.
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FORWARDED_SIGNALS)


def _end_with_launcher(task: Task) -> None:
    reader, writer = task.lifeline
    writer.close()
    reader.poll(None)
    shutil.rmtree(task.folder, ignore_errors=True)
    os._exit(1)


def _send(report: Connection, message: Any) -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    # Plain pickle copies tensors. Connection.send would share them with a process that is about to end.
    report.send_bytes(pickle.dumps(message))


def _portable(error: BaseException) -> BaseException:
    """The error, if it survives the trip to the launcher, or else its text."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
