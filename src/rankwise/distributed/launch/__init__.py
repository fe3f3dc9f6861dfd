"""Starting ranks on this host, or joining those that torchrun, srun or mpirun started."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

from rankwise.distributed.launch.job import Job, find_job
from rankwise.distributed.launch.resources import choose_device, keep_freed_memory
from rankwise.errors import InputError

__all__ = ["DEFAULT_TIMEOUT", "Job", "choose_device", "find_job", "importing", "is_first_rank", "run"]

DEFAULT_TIMEOUT = timedelta(minutes=30)
Result = TypeVar("Result")


@contextmanager
def importing() -> Iterator[None]:
    """Around a command's heavy imports. Their objects live until exit, so they are frozen out of garbage collection.

    That shortens both start-up and exit, and lets forked ranks go on sharing those pages.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def is_first_rank() -> bool:
    """Whether this process prints and writes files: a launcher's rank 0, or the one that starts the ranks."""
    job = find_job()
    return job is None or job.rank == 0


def run(
    fn: Callable[..., Result],
    *args: Any,
    ranks: int | None,
    backend: str = "rankwise",
    device: str = "cpu",
    timeout: float | timedelta = DEFAULT_TIMEOUT,
    is_script: bool = False,
    restartable: bool = False,
) -> Result:
    """Call `fn(*args)` on every rank, inside a default process group whose collectives have `timeout`.

    Under a launcher this process is one of the ranks, `ranks` must be None or their number, and the result is this
    rank's. Otherwise `ranks` processes are started (None is one), the result is rank 0's, and the error that began
    a failure is raised here. On CUDA they are spawned, not forked, so `fn` and `args` must pickle.
    Bind what is large to `fn`, which is written once for all of them.
    With `is_script` they are always spawned, and end as Python programs do, with exit handlers and no result.
    With `restartable`, a rank that dies or stalls ends the others at once, and raises `RankLost`.
    """
    from rankwise.distributed.launch import supervisor, worker, world

    settings = world.GroupSettings.checked(backend, device, timeout)
    job = find_job()
    if job is None:
        entrypoint = worker.Entrypoint(fn, args)
        return supervisor.supervise(entrypoint, 1 if ranks is None else ranks, settings, is_script, restartable)
    if ranks not in (None, job.world_size):
        raise InputError(
            f"This run needs {ranks} ranks, but {job.launcher} started {job.world_size}. Make the two equal."
        )
    keep_freed_memory()
    world.join(job, settings)
    result = fn(*args)
    if not is_script:  # whose exit handlers may still communicate
        world.leave()
    return result
