"""The paths that a run reads and writes, checked first so that it loses neither its own work nor anyone's files."""

import os
from pathlib import Path

from rankwise.errors import InputError
from rankwise.training.run.options import Options, flag

CHECKPOINTS = "checkpoints"
# How our own files begin. A run replaces those of an earlier run, and nothing else.
_OWN_BEGINNINGS = {"log": b'{"step": ', "trace": b'{"traceEvents": '}


def resume_folder(options: Options) -> Path | None:
    """The checkpoints of an earlier run's --out, or whatever other folder --resume names."""
    if options.resume is None:
        return None
    folder = options.resume[0] if options.resume else Path(options.out or "")
    return folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder


def continues_in_place(options: Options) -> bool:
    """Whether the run resumes from a checkpoint in its own --out."""
    source = resume_folder(options)
    return bool(source and options.out and source.resolve().is_relative_to((options.out / CHECKPOINTS).resolve()))


def check_data(options: Options) -> None:
    for path in options.data + options.eval_data:
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name its files, such as {path / '*.txt'}.")
        if not path.exists():
            raise InputError(f"The data file {path} does not exist.")
        if not path.is_file():
            raise InputError(f"{path} is not a regular file. Write the data to one first.")


def check_outputs(options: Options) -> None:
    written = {name: path for name in ("out", *_OWN_BEGINNINGS) if (path := getattr(options, name))}
    taken = {path.resolve(): name for name in ("data", "eval_data") for path in getattr(options, name)}
    for name, path in written.items():
        if (other := taken.setdefault(path.resolve(), name)) != name:
            raise InputError(f"{flag(name)} and {flag(other)} are both {path}. Choose another path for {flag(name)}.")
        _require_writable(name, path)
        if not options.overwrite and _holds_other_things(name, path, options):
            resume = "--resume to continue its run, or " if any(path.glob(f"{CHECKPOINTS}/save-*")) else ""
            raise InputError(f"{flag(name)} {path} is not empty. Choose another path, or add {resume}--overwrite.")


def _require_writable(name: str, path: Path) -> None:
    existing = next(candidate for candidate in (path, *path.absolute().parents) if os.path.exists(candidate))
    needs_folder = name == "out" or existing != path
    if existing.is_dir() != needs_folder:
        found = "a file, not a folder" if needs_folder else "a folder, not a file"
        raise InputError(f"Cannot write {flag(name)} {path}: {existing} is {found}. Choose another path.")
    if not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write {flag(name)} {path}: {existing} is not writable. Choose another path.")


def _holds_other_things(name: str, path: Path, options: Options) -> bool:
    if name == "out":
        return path.is_dir() and not continues_in_place(options) and any(path.iterdir())
    if not is_stored(path):
        return False
    with path.open("rb") as file:
        return file.read(len(_OWN_BEGINNINGS[name])) not in (b"", _OWN_BEGINNINGS[name])


def is_stored(path: Path) -> bool:
    """Whether this is an existing file, and not a stream. /dev/stdout is a stream even when it leads to a file."""
    return path.is_file() and path.parent not in (Path("/dev"), Path("/dev/fd"))
