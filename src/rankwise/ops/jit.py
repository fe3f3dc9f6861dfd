"""Compiles a Numba kernel once for a user and a machine, and loads it from the cache after that.

Numba runs whatever machine code it finds. So each kernel has a folder of its own, with a checksum that is written last.
"""

import hashlib
import inspect
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from rankwise.private_folders import private_folder, private_temporary_folder

OPTIONS = {"_nrt": False, "error_model": "numpy"}  # kernels allocate nothing
_CHECKSUM = "checksum"
_QUIET_SECONDS = 120
_SHARED_SOURCES = (Path(__file__), Path(__file__).with_name("intrinsics.py"))  # every kernel depends on these


def compile_kernel(
    function: Callable,
    for_c: bool = False,
    types: tuple[Any, ...] = (),
    uses: tuple[ModuleType, ...] = (),
    quiet: bool = False,
) -> Any:
    """Compile `function`, to be called without the GIL, or with `for_c` by address.

    It takes integers, unless `types` gives the Numba type of each argument. The cache key covers the function's folder
    and `intrinsics.py`: `uses` must list any other module whose code or constants it contains. A user is told of the
    wait, unless `quiet`.
    """
    import numba

    types = types or (numba.int64,) * len(inspect.signature(function).parameters)

    def build(cached: bool) -> Any:
        options: dict[str, Any] = {"cache": cached, **OPTIONS}
        if for_c:
            return numba.cfunc(numba.void(*types), **options)(function)
        # `compile` returns the bare entry point, which skips the dispatcher's look at the argument types.
        return numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function).compile(types)

    if parent := _cache_folder(Path(inspect.getfile(function)).parent):
        used = [Path(inspect.getfile(module)).read_bytes() for module in uses]
        folder = parent / f"{function.__name__}-{_variant(function, for_c, types, used)}"
        with suppress(OSError), _intact_or_rebuilding(folder), _caching_in(folder, function):  # the disk may be full
            if not (quiet or (folder / _CHECKSUM).exists()):
                _announce(parent.parent)
            return build(cached=True)
    return build(cached=False)


@cache
def _cache_folder(sources: Path) -> Path | None:
    """A folder that only this user can write to, since the cache holds code. It is named after the kernels' source."""
    source = b"".join(file.read_bytes() for file in (*sorted(sources.glob("*.py")), *_SHARED_SOURCES))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    for find_root in (lambda: private_folder(Path(home, "rankwise")), private_temporary_folder):
        with suppress(OSError):
            if root := find_root():
                folder = root / f"kernels-{_digest(source)}"
                folder.mkdir(0o700, exist_ok=True)
                (folder / "lock").touch()
                return folder
    return None


def _variant(function: Callable, *signature: object) -> str:
    """All else that the machine code depends on. Hosts with different CPUs may share a home folder."""
    import numba
    from numba.core.registry import cpu_target

    cpu = cpu_target.target_context.codegen().magic_tuple()
    return _digest(repr((function.__module__, signature, sys.version_info[:2], numba.__version__, cpu)).encode())


@contextmanager
def _intact_or_rebuilding(folder: Path) -> Iterator[None]:
    """The first rank to find the folder missing or damaged empties it and compiles. The others wait, and then load."""
    import fcntl

    if not _is_intact(folder):
        with open(folder.with_name("lock"), "w") as lock:
            with suppress(OSError):  # some network file systems have no locks; then every rank compiles
                fcntl.flock(lock, fcntl.LOCK_EX)
            if not _is_intact(folder):
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir(0o700, exist_ok=True)
                yield
                (folder / _CHECKSUM).write_text(_checksum(folder))
                return
    yield


def _announce(root: Path) -> None:
    """Print one line for all the kernels and ranks of a first run. They share a file that says when it was printed."""
    marker = root / "announced"
    if not marker.exists() or time.time() - marker.stat().st_mtime > _QUIET_SECONDS:
        marker.touch()
        print("rankwise: compiling kernels for this processor. Later runs reuse them.", file=sys.stderr, flush=True)


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder).encode()
    except OSError:
        return False


def _checksum(folder: Path) -> str:
    return " ".join(_digest(file.read_bytes()) for file in sorted(folder.glob("*.nb[ic]"))) + "\n"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@contextmanager
def _caching_in(folder: Path, function: Callable) -> Iterator[None]:
    from numba import config

    vars(function)["cache_folder"] = folder  # the function is all that Numba gives a locator
    usual, config.CACHE_LOCATOR_CLASSES = config.CACHE_LOCATOR_CLASSES, f"{__name__}.CacheLocator"
    try:
        yield
    finally:
        config.CACHE_LOCATOR_CLASSES = usual


class CacheLocator:
    """Numba's own locators watch only the file that a kernel is in, and would miss a change to its helpers."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @classmethod
    def from_function(cls, function: Callable, _file: str) -> "CacheLocator":
        return cls(vars(function)["cache_folder"])

    def ensure_cache_path(self) -> None:
        """`_intact_or_rebuilding` has made it."""

    def get_cache_path(self) -> str:
        return str(self._folder)

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return "0"
