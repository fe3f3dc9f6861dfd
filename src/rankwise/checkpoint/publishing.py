"""Replaces a set of files in a folder all at once, and leaves the folder's other entries alone.

One rename cannot replace several files, and the folder itself may be a mount point or hold open logs. So each name
first becomes a symbolic link through `current`, which leads to hard links of the old files. Renaming `current` then
switches every name to the new files, and `finalize` turns the links back into plain files.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from rankwise.checkpoint.folder import sync

_STAGING = ".unfinished-export"
_NO_LINKS = (errno.EPERM, errno.EOPNOTSUPP, errno.ENOSYS, errno.EXDEV, errno.EMLINK)


def begin(folder: Path) -> Path:
    """An empty folder in which to write the new files."""
    folder.mkdir(parents=True, exist_ok=True)
    finalize(folder)
    draft = folder / _STAGING / "new"
    draft.mkdir(parents=True)
    return draft


def publish(folder: Path, obsolete: Iterable[Path]) -> None:
    """Switch to the draft's files, and away from the `obsolete` ones. Call `finalize` next, even if this fails."""
    staging = folder / _STAGING
    new = _files(staging / "new")
    names = sorted({*new, *(file.relative_to(folder) for file in obsolete)})
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(folder / name))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    _sync_tree(staging)
    try:
        _link_old_files(folder, names)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise
        _move_in(folder, names, new)
    else:
        _symlink(staging, staging / "current", "new")
        sync(staging)


def finalize(folder: Path) -> None:
    """Make plain files of whichever set is current, and remove the other. It also recovers from a kill."""
    staging = folder / _STAGING
    names = {*_files(staging / "old"), *_files(staging / "new")}
    for name in sorted(names):
        link, file = folder / name, staging / "current" / name
        if link.is_symlink() and os.readlink(link) == _through_current(name):
            if file.exists():
                _replace(staging, link, file)
            else:
                link.unlink()
    for parent in filter(Path.is_dir, {(folder / name).parent for name in names}):
        sync(parent)
    for leftover in folder.glob(f"{_STAGING}*"):
        shutil.rmtree(leftover, ignore_errors=True)  # NFS keeps a file that a reader still has open


def _link_old_files(folder: Path, names: list[Path]) -> None:
    """Afterwards each name leads through `current` to what it held before, or to nothing if it is new."""
    staging = folder / _STAGING
    for name in names:
        file, kept = folder / name, staging / "old" / name
        kept.parent.mkdir(parents=True, exist_ok=True)
        if file.is_symlink():
            kept.symlink_to(file.resolve())
        elif file.exists():
            kept.hardlink_to(file)
    _symlink(staging, staging / "current", "old")
    _sync_tree(staging)
    for name in names:
        _symlink(staging, folder / name, _through_current(name))
    for parent in {(folder / name).parent for name in names}:
        sync(parent)


def _move_in(folder: Path, names: list[Path], new: list[Path]) -> None:
    """Without links, as on a mounted bucket: configs go first and return last, so that a mixture never loads."""

    def is_config(name: Path) -> bool:
        return name.name in ("config.json", "adapter_config.json")

    for name in sorted(names, key=is_config, reverse=True):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(new, key=is_config):
        (folder / _STAGING / "new" / name).replace(folder / name)


def _through_current(name: Path) -> str:
    return os.path.relpath(Path(_STAGING, "current", name), name.parent)


def _symlink(staging: Path, link: Path, target: str) -> None:
    (original := staging / uuid.uuid4().hex).symlink_to(target)
    _replace(staging, link, original)


def _replace(staging: Path, path: Path, original: Path) -> None:
    """Make `path` a hard link of `original`, which stays, since a reader may be part-way through following it."""
    os.link(original, spare := staging / uuid.uuid4().hex, follow_symlinks=False)
    spare.replace(path)


def _files(root: Path) -> list[Path]:
    return [path.relative_to(root) for path in root.rglob("*") if not path.is_dir()]


def _sync_tree(root: Path) -> None:
    for path in (*root.rglob("*"), root):
        if not path.is_symlink():
            sync(path)
