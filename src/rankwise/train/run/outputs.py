"""A run's files: checks made before it starts, so that it overwrites nothing, and the lock on --out."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from rankwise.data.files import local_files
from rankwise.errors import InputError
from rankwise.train.run.options import Options, flag

CHECKPOINTS = "checkpoints"
# Says which run the model in --out is from, so that the same command may replace it.
RUN_FILE = ".rankwise-run.json"
# How our own files begin. A run replaces those of an earlier run, and nothing else.
_OWN_PREFIXES = {"log": b'{"step": ', "trace": b'{"traceEvents": '}
# In a save of a run that --overwrite replaces. The save stays until the new run has written one, or its model.
REPLACED_FILE = "replaced"
LOCK_FILE = ".rankwise-lock"
# The ranks of a run that was killed take a moment to end.
_LOCK_WAIT_SECONDS, _LOCK_POLL_SECONDS = 0.5, 0.02


def continues_in_place(options: Options, save: Path | None) -> bool:
    """Whether the run resumes from a checkpoint in its own --out."""
    return bool(save and options.out and save.resolve().is_relative_to((options.out / CHECKPOINTS).resolve()))


def is_replaced(save: Path) -> bool:
    return (save / REPLACED_FILE).exists()


def check_data(options: Options) -> None:
    for path in options.data + options.eval_data:
        local_files(path)


def check_outputs(options: Options, save: Path | None, run: dict[str, Any] | None = None) -> None:
    """`save` is what the run resumes from, and `run` its own `RUN_FILE`, once that is known."""
    written = {name: path for name in ("out", *_OWN_PREFIXES) if (path := getattr(options, name))}
    inputs = [(path, name) for name in ("data", "eval_data") for path in getattr(options, name)]
    taken = {file.resolve(): name for path, name in inputs for file in (path, *local_files(path))}
    for name, path in written.items():
        if (other := taken.setdefault(path.resolve(), name)) != name:
            raise InputError(f"{flag(name)} and {flag(other)} are both {path}. Choose another path for {flag(name)}.")
        if folders := [folder for folder in path.resolve().parents if taken.get(folder) in ("data", "eval_data")]:
            raise InputError(f"{flag(name)} {path} is inside the data folder {folders[0]}. Choose a path outside it.")
        require_writable(name, path)
        is_taken = _holds_another_run(path, options, save, run) if name == "out" else _is_another_file(name, path)
        if is_taken and not options.overwrite:
            can_resume = not all(map(is_replaced, path.glob(f"{CHECKPOINTS}/save-*")))
            resume = "a bare --resume to continue its run, or " if can_resume else ""
            raise InputError(f"{flag(name)} {path} is not empty. Choose another path, or add {resume}--overwrite.")


def require_writable(name: str, path: Path) -> None:
    existing = next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))
    needs_folder = name == "out" or existing != path
    if existing.is_dir() != needs_folder:
        found = "a file, not a folder" if needs_folder else "a folder, not a file"
        raise InputError(f"Cannot write {flag(name)} {path}: {existing} is {found}. Choose another path.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write {flag(name)} {path}: {existing} is not writable. Choose another path.")


def _holds_another_run(out: Path, options: Options, save: Path | None, run: dict[str, Any] | None) -> bool:
    if not out.is_dir() or continues_in_place(options, save):
        return False
    own = {LOCK_FILE}
    if options.resume is not None and not any(out.glob(f"{CHECKPOINTS}/save-*")):
        # The same command may have been here before, and have finished or been killed without a save.
        if (out / RUN_FILE).is_file() and (run is None or (out / RUN_FILE).read_bytes() == run_file_content(run)):
            return False
        files = (path.resolve() for path in (options.log, options.trace) if path)
        own |= {path.relative_to(out.resolve()).parts[0] for path in files if out.resolve() in path.parents}
        own |= {CHECKPOINTS, RUN_FILE, *options.report}
    return any(entry.name not in own for entry in out.iterdir())


def run_file_content(run: dict[str, Any]) -> bytes:
    return f"{json.dumps(run, indent=1, sort_keys=True)}\n".encode()


def _is_another_file(name: str, path: Path) -> bool:
    if not is_regular_file(path):
        return False
    with path.open("rb") as file:
        return file.read(len(_OWN_PREFIXES[name])) not in (b"", _OWN_PREFIXES[name])


def is_regular_file(path: Path) -> bool:
    return path.is_file() and not is_stream(path)


def is_stream(path: Path) -> bool:
    """/dev/stdout is a stream even when it leads to a file."""
    return path.parent in (Path("/dev"), Path("/dev/fd")) or path.is_fifo()


@contextmanager
def locked(out: Path) -> Iterator[None]:
    """The kernel releases the lock however the run ends. A run that writes nothing leaves no folder behind."""
    created = [folder for folder in (out, *out.parents) if not folder.exists()]
    with _acquire(out):
        try:
            yield
        finally:
            with suppress(OSError):
                (out / LOCK_FILE).unlink()
                for folder in created:
                    folder.rmdir()


def _acquire(out: Path) -> IO[bytes]:
    deadline = time.monotonic() + _LOCK_WAIT_SECONDS
    while True:
        try:
            out.mkdir(parents=True, exist_ok=True)
            file = (out / LOCK_FILE).open("ab")
        except OSError as error:
            raise InputError(f"Cannot write --out {out}: {error.strerror}. Choose another path.") from None
        # The run that held this file may have removed it since it was opened.
        if try_lock(file) and os.fstat(file.fileno()).st_nlink:
            return file
        file.close()
        if time.monotonic() > deadline:
            raise InputError(f"Another run is writing to --out {out}. Wait for it to end, or choose another path.")
        time.sleep(_LOCK_POLL_SECONDS)


def try_lock(file: IO[bytes]) -> bool:
    """False if another process holds the file."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some cluster file systems are mounted without locks, which must not stop every run.
        return not isinstance(error, BlockingIOError)
    return True
