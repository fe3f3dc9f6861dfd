"""The backend's kernels, compiled."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from rankwise.ops.jit import compile_kernel


class Kernels(NamedTuple):
    reducer: Any  # a C function; the collective kernel calls it by address, so it is compiled only once
    collective: Callable[..., int]
    direct: Callable[..., int]
    direct_send: Callable[..., bool]
    direct_recv: Callable[..., int]
    push: Callable[..., int]
    peek: Callable[..., tuple[int, int, int]]
    pull: Callable[..., int]
    await_bell: Callable[..., bool]


@cache
def load_kernels() -> Kernels:
    from llvmlite.binding import get_host_cpu_features

    from rankwise.backend.shm.kernels import collective, direct, futex, reducers, rings

    if not get_host_cpu_features().get("f16c"):
        raise OSError("the kernels need a CPU with F16C")
    entries = (
        *(collective.collective, direct.direct, direct.direct_send, direct.direct_recv),
        *(rings.push, rings.peek, rings.pull, futex.await_bell),
    )
    return Kernels(compile_kernel(reducers.reduce, for_c=True), *map(compile_kernel, entries))
