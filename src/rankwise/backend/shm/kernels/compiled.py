"""Compiles the kernels. Numba is imported only then, so that a group without it can fall back to Gloo."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from rankwise.backend import opcodes
from rankwise.ops.jit import compile_kernel


class Kernels(NamedTuple):
    reduce: Any  # a C function; the collective kernel calls it by address, so it is compiled only once
    collective: Callable[..., int]
    fast_collective: Callable[..., int]
    fast_send: Callable[..., bool]
    fast_recv: Callable[..., int]
    push: Callable[..., int]
    peek: Callable[..., tuple[int, int, int]]
    pull: Callable[..., int]
    exchange: Callable[..., tuple[int, int]]
    wait_for_wake: Callable[..., bool]


@cache
def load_kernels() -> Kernels:
    from llvmlite.binding import get_host_cpu_features

    from rankwise.backend.shm.kernels import collective, reductions, rings, torch_abi, waiting

    if not get_host_cpu_features().get("f16c"):
        raise OSError("the kernels need a CPU with F16C")
    entries = (
        *(collective.collective, torch_abi.fast_collective, torch_abi.fast_send, torch_abi.fast_recv),
        *(rings.push, rings.peek, rings.pull, rings.exchange, waiting.wait_for_wake),
    )
    build = partial(compile_kernel, uses=(opcodes,))
    return Kernels(build(reductions.reduce, for_c=True), *map(build, entries))
