"""Compiles the kernels once for a user and a machine, and loads them from the cache after that."""

import hashlib
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from inspect import signature
from pathlib import Path
from typing import Any, NamedTuple


class Kernels(NamedTuple):
    reducer: Any  # a C function; the collective kernel calls it by address, so it is compiled only once
    collective: Callable[..., int]
    push: Callable[..., int]
    peek: Callable[..., tuple[int, int, int]]
    pull: Callable[..., int]
    await_bell: Callable[..., bool]


@cache
def load_kernels() -> Kernels:
    import numba
    from llvmlite.binding import get_host_cpu_features

    from rankwise.backend.kernels import bells, collective, intrinsics, reducers, rings

    if not get_host_cpu_features().get("f16c"):
        raise OSError("the kernels need a CPU with F16C")
    options = {"cache": _cache_folder() is not None, **intrinsics.OPTIONS}

    def integers(function: Callable) -> tuple:
        return (numba.int64,) * len(signature(function).parameters)

    def entry(function: Callable) -> Callable:
        # `compile` returns the bare entry point, which skips the dispatcher's look at the argument types.
        return numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function).compile(integers(function))

    with _one_process_at_a_time(), _our_cache(numba.config):
        reducer = numba.cfunc(numba.void(*integers(reducers.reduce)), **options)(reducers.reduce)
        return Kernels(
            reducer, *map(entry, (collective.collective, rings.push, rings.peek, rings.pull, bells.await_bell))
        )


@cache
def _cache_folder() -> Path | None:
    """A folder that only this user can write to, since the cache holds code. It is named after the kernels' source."""
    source = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for root in (Path(home, "rankwise"), Path(tempfile.gettempdir(), f"rankwise-{os.getuid()}")):
        with suppress(OSError):
            root.mkdir(0o700, parents=True, exist_ok=True)
            status = root.lstat()
            if stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid() and not status.st_mode & 0o022:
                folder = root / f"kernels-{hashlib.sha256(source).hexdigest()[:16]}"
                folder.mkdir(0o700, exist_ok=True)
                (folder / "lock").touch()
                return folder
    return None


@contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """The first rank compiles, and the others wait and then read its work."""
    import fcntl

    folder = _cache_folder()
    with open(folder / "lock" if folder else os.devnull, "w") as lock:
        with suppress(OSError):  # some network file systems have no locks; then every rank compiles
            if folder and not (folder / "complete").exists():
                fcntl.flock(lock, fcntl.LOCK_EX)
            if folder and (folder / "complete").exists():
                fcntl.flock(lock, fcntl.LOCK_UN)
        yield
        if folder:
            (folder / "complete").touch()


@contextmanager
def _our_cache(config: Any) -> Iterator[None]:
    usual, config.CACHE_LOCATOR_CLASSES = config.CACHE_LOCATOR_CLASSES, f"{__name__}.CacheLocator"
    try:
        yield
    finally:
        config.CACHE_LOCATOR_CLASSES = usual


class CacheLocator:
    """Numba's own locators watch only the file that a kernel is in, and would miss a change to its helpers."""

    @classmethod
    def from_function(cls, _function: Callable, _file: str) -> "CacheLocator":
        return cls()

    def ensure_cache_path(self) -> None:
        """`_cache_folder` has made it."""

    def get_cache_path(self) -> str:
        return str(_cache_folder())

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return "0"
