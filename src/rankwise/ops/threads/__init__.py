"""Runs a kernel's tasks on torch's own OpenMP threads. A second pool would compete with those while they spin."""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import torch

from rankwise.ops.jit import compile_kernel

MAX_ARGUMENTS = 32


def run_tasks(kernel: Any, tasks: Sequence[Sequence[int]]) -> None:
    """Call `kernel(*task)` for each task, in any order. It is compiled `for_c`, and takes at most 32 integers."""
    bind_tasks(kernel, tasks)()


def bind_tasks(kernel: Any, tasks: Sequence[Sequence[int]]) -> Callable[[], None]:
    """`run_tasks` with its set-up done, for a caller that repeats the same tasks."""
    if len(tasks) == 1:
        return partial(kernel.ctypes, *tasks[0])
    if not (tasks and torch.get_num_threads() > 1 and (parallel := _openmp_parallel())):
        return partial(_run_in_turn, kernel, tasks)
    table = array("q", [kernel.address, len(tasks), len(tasks[0]), 0, *chain(*tasks), *[0] * MAX_ARGUMENTS])
    # The whole team even for fewer tasks: libgomp ends the threads that a region leaves out.
    arguments = _load_worker().address, table.buffer_info()[0], torch.get_num_threads(), 0

    def run() -> None:
        table[3] = 0
        parallel(*arguments)

    return run


def _run_in_turn(kernel: Any, tasks: Sequence[Sequence[int]]) -> None:
    for task in tasks:
        kernel.ctypes(*task)


def split_evenly(size: int, parts: int, multiple: int = 1) -> list[tuple[int, int]]:
    """The start and length of at most `parts` spans of `size`. Each starts at a `multiple`, and none is empty."""
    units = -(-size // multiple)
    parts = max(min(parts, units), 1)
    bounds = [min(units * part // parts * multiple, size) for part in range(parts + 1)]
    return [(start, stop - start) for start, stop in pairwise(bounds) if stop > start]


def has_threads() -> bool:
    """Whether `run_tasks` can use more than one."""
    return _openmp_parallel() is not None


@cache
def _openmp_parallel() -> Callable[..., None] | None:
    """`GOMP_parallel`, which the Intel and LLVM runtimes export too."""
    try:
        function = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so")).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint), None
    return function


@cache
def _load_worker() -> Any:
    from rankwise.ops.threads.worker import take_tasks

    return compile_kernel(take_tasks, for_c=True)
