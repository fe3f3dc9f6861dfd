"""A checkpoint folder: numbered saves, each committed by one rename and covered by checksums."""

import fcntl
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from rankwise.errors import CheckpointError, InputError

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SAVES_KEPT = 2
_SAVE_NAME = re.compile(r"save-(\d+)")
_UNFINISHED = ".unfinished-save-"
_DIRECT_BYTES = 8 << 20  # a multiple of any disk's block, and so short a write that a kill need not wait for it


def saves_in(folder: Path) -> list[Path]:
    """The committed saves, oldest first."""
    numbered = [(int(match[1]), path) for path in folder.glob("save-*") if (match := _SAVE_NAME.fullmatch(path.name))]
    return [path for _, path in sorted(numbered)]


def latest_save(path: Path) -> Path:
    """`path` if it is one save, otherwise the newest save in it."""
    if _SAVE_NAME.fullmatch(path.name) and path.is_dir() and not saves_in(path):
        return path
    if saves := saves_in(path):
        return saves[-1]
    if (path / MANIFEST).is_file():
        return path
    raise InputError(f"{path} holds no finished checkpoint. Give a folder that trainer.save() or --save-every wrote.")


def clear_unfinished(folder: Path) -> None:
    for leftover in folder.glob(f"{_UNFINISHED}*"):
        shutil.rmtree(leftover)


def begin_save(folder: Path) -> Path:
    """Clear what killed saves left behind, and make the folder in which the next save is written."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        clear_unfinished(folder)
        saves = saves_in(folder)
        number = int(saves[-1].name.removeprefix("save-")) + 1 if saves else 1
        draft = folder / f"{_UNFINISHED}{number:06}"
        draft.mkdir()
    return draft


def write_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    with writing(file):
        file.touch()
        usual_mode = file.stat().st_mode  # safetensors would ignore the umask, and hide the file from a team
        save_file({key: tensor.cpu().contiguous() for key, tensor in tensors.items()}, file, {"format": "pt"})
        file.chmod(usual_mode)
        sync(file)


def write_staged(file: Path, content: memoryview) -> dict[str, Any]:
    """Write page-aligned bytes, and `describe` them.

    They bypass the page cache where the file system allows it: copying them there takes the step's CPU time.
    """
    with writing(file), file.open("wb", buffering=0) as opened:
        flags = fcntl.fcntl(opened, fcntl.F_GETFL)
        with suppress(OSError):  # If the cause is another, the plain writes meet it again.
            fcntl.fcntl(opened, fcntl.F_SETFL, flags | getattr(os, "O_DIRECT", 0))
            while (start := opened.tell()) + _DIRECT_BYTES <= len(content):
                opened.write(content[start : start + _DIRECT_BYTES])
        fcntl.fcntl(opened, fcntl.F_SETFL, flags)
        while (start := opened.tell()) < len(content):
            opened.write(content[start : start + _DIRECT_BYTES])
        os.fsync(opened)
    return {"bytes": len(content), "xxh3_128": xxhash.xxh3_128_hexdigest(content)}


def describe(file: Path) -> dict[str, Any]:
    with file.open("rb") as opened:
        checksum = hashlib.file_digest(opened, xxhash.xxh3_128).hexdigest()
    return {"bytes": file.stat().st_size, "xxh3_128": checksum}


def commit(draft: Path, manifest: dict[str, Any], keep: int) -> None:
    for name in manifest["files"]:
        if not (draft / name).is_file():
            raise CheckpointError(f"Rank 0 cannot see {draft / name}. Save to a folder that all hosts share.")
    content = {"format_version": FORMAT_VERSION, **manifest}
    with writing(draft):
        (draft / MANIFEST).write_text(json.dumps({**content, "checksum": _checksum(content)}))
        sync(draft / MANIFEST)
        sync(draft)
        draft.rename(draft.with_name(f"save-{draft.name.removeprefix(_UNFINISHED)}"))
        sync(draft.parent)
        for old in saves_in(draft.parent)[:-keep]:
            remove_save(old)


def remove_save(save: Path) -> None:
    """Renamed first, so that a kill leaves no half of a save under a committed name."""
    shutil.rmtree(save.rename(save.with_name(_UNFINISHED + save.name)))


def read_manifest(save: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((save / MANIFEST).read_bytes())
        checksum, version = manifest.pop("checksum"), manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(save / MANIFEST, f"it cannot be read ({error})") from None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{save / MANIFEST} has format version {version}, and this rankwise reads up to {FORMAT_VERSION}. "
            "Upgrade rankwise."
        )
    if checksum != _checksum(manifest):
        raise _damaged(save / MANIFEST, "its checksum is wrong")
    return manifest


def verify_file(file: Path, recorded: dict[str, Any]) -> None:
    try:
        found = describe(file)
    except OSError as error:
        raise _damaged(file, f"it cannot be read ({error.strerror})") from None
    if found["bytes"] != recorded["bytes"]:
        raise _damaged(file, f"it has {found['bytes']} bytes, not {recorded['bytes']}")
    if found != recorded:
        raise _damaged(file, "its checksum is wrong")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot write {path}: {error}. What was saved before is unchanged. Free some space or use another folder."
        ) from None


def _damaged(file: Path, reason: str) -> CheckpointError:
    earlier = [save for save in saves_in(file.parent.parent) if save.name < file.parent.name]
    remedy = f"Load the save before it, {earlier[-1]}." if earlier else "Load another checkpoint."
    return CheckpointError(f"{file} is damaged: {reason}. Nothing was loaded. {remedy}")


def _checksum(content: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(content, sort_keys=True).encode())


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
