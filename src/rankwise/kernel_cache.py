"""Compiles a Numba kernel once for a user and a machine, and loads it from the cache after that."""

import hashlib
import inspect
import os
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

OPTIONS = {"_nrt": False, "error_model": "numpy"}  # kernels allocate nothing


def compile_kernel(function: Callable, for_c: bool = False, types: tuple[Any, ...] = ()) -> Any:
    """`function`, to be called without the GIL, or with `for_c` by address. Its helpers lie beside it.

    It takes integers, unless `types` gives the Numba type of each argument.
    """
    import numba

    folder = _cache_folder(Path(inspect.getfile(function)).parent)
    options: dict[str, Any] = {"cache": folder is not None, **OPTIONS}
    types = types or (numba.int64,) * len(inspect.signature(function).parameters)
    with _one_process_at_a_time(folder / function.__name__) if folder else nullcontext(), _our_cache(numba.config):
        if for_c:
            return numba.cfunc(numba.void(*types), **options)(function)
        # `compile` returns the bare entry point, which skips the dispatcher's look at the argument types.
        return numba.njit(nogil=True, no_cfunc_wrapper=True, **options)(function).compile(types)


@cache
def _cache_folder(sources: Path) -> Path | None:
    """A folder that only this user can write to, since the cache holds code. It is named after the kernels' source."""
    source = b"".join(file.read_bytes() for file in sorted(sources.glob("*.py")))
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
def _one_process_at_a_time(compiled: Path) -> Iterator[None]:
    """The first rank compiles and leaves the file `compiled`; the others wait and then read its work."""
    import fcntl

    with open(compiled.with_name("lock"), "w") as lock:
        with suppress(OSError):  # some network file systems have no locks; then every rank compiles
            if not compiled.exists():
                fcntl.flock(lock, fcntl.LOCK_EX)
            if compiled.exists():
                fcntl.flock(lock, fcntl.LOCK_UN)
        yield
        compiled.touch()


@contextmanager
def _our_cache(config: Any) -> Iterator[None]:
    usual, config.CACHE_LOCATOR_CLASSES = config.CACHE_LOCATOR_CLASSES, f"{__name__}.CacheLocator"
    try:
        yield
    finally:
        config.CACHE_LOCATOR_CLASSES = usual


class CacheLocator:
    """Numba's own locators watch only the file that a kernel is in, and would miss a change to its helpers."""

    def __init__(self, file: str) -> None:
        self._folder = _cache_folder(Path(file).parent)

    @classmethod
    def from_function(cls, _function: Callable, file: str) -> "CacheLocator":
        return cls(file)

    def ensure_cache_path(self) -> None:
        """`_cache_folder` has made it."""

    def get_cache_path(self) -> str:
        return str(self._folder)

    def get_source_stamp(self) -> int:
        return 0

    def get_disambiguator(self) -> str:
        return "0"
