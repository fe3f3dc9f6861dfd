"""Checkpoints in memory that outlives the ranks, for restarts on one host. One costs only a copy.

There are two slots, so that a kill while one is filled leaves the other whole. Each has a safetensors file for every
rank and a manifest, all of them anonymous files of the launching process. The manifest is written last.
"""

import json
import os
import shutil
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch import Tensor

from rankwise.backend.shm.files import FileHandle, SharedFile
from rankwise.checkpoint import folder, tensors
from rankwise.checkpoint.finite import require_finite_part
from rankwise.checkpoint.staging import SHARE_OF_FREE_MEMORY, FileLayout
from rankwise.distributed.agreement import gather_from_all, on_first_rank
from rankwise.limits import available_memory

Manifest = dict[str, Any]


class _Slot(NamedTuple):
    manifest: str
    files: list[FileHandle]

    def read_manifest(self) -> Manifest | None:
        with suppress(OSError, ValueError):  # It is empty, or a kill cut it short.
            return json.loads(Path(self.manifest).read_bytes())
        return None


class Snapshots:
    """Made by `open_snapshots` in the launching process, which hands it to its ranks."""

    def __init__(self, slots: list[_Slot]) -> None:
        self._slots = slots
        self._mapped: dict[int, Tensor] = {}
        self._next: int | None = None
        self.mapping_seconds = 0.0
        """The part of the last `write` that later ones will not repeat."""

    def newest(self) -> Manifest | None:
        """Not collective. Its parts name their files by absolute paths, and it has no checksums."""
        return max((slot.read_manifest() for slot in self._slots), key=_steps)

    @property
    def steps(self) -> int:
        """Those of the newest, or -1 if there is none."""
        return _steps(self.newest())

    def write(self, header: Manifest, contents: Mapping[str, Tensor], index: tensors.Index) -> bool:
        """Collective. Where the host lacks the room, it frees both slots and returns False."""
        if self._next is None:
            self._next = on_first_rank(lambda: min((0, 1), key=lambda n: _steps(self._slots[n].read_manifest())))
        layout, slot = FileLayout(contents), self._slots[self._next]
        sizes = gather_from_all(layout.nbytes)
        memory = None
        if on_first_rank(lambda: self._make_room(slot, sum(sizes))):
            memory = self._map(self._next, layout.nbytes)
        if memory is not None:
            layout.write_header(memory)
            for key, tensor in contents.items():
                layout.view(memory, key, tensor).copy_(tensor.detach())
            for part in _parts(index):
                part["file"] = slot.files[dist.get_rank()][0]
        parts: list[tensors.Index | None] = gather_from_all(None if memory is None else index | {"files": {}})
        self._next = 1 - self._next
        if on_first_rank(lambda: self._commit(slot, header, parts)):
            return True
        self._mapped.clear()
        return False

    def persist(self, path: Path, trained: Collection[str]) -> None:
        """With no ranks: add the newest to the checkpoint folder `path`. It is unproven, so it replaces no save."""
        slot = max(self._slots, key=lambda slot: _steps(slot.read_manifest()))
        manifest, draft = slot.read_manifest(), folder.begin_save(path)
        assert manifest is not None
        names = {source: tensors.file_name(rank) for rank, (source, _) in enumerate(slot.files)}
        untrained = {name.removeprefix("model/") for name in manifest["tensors"]}.difference(trained)
        try:
            for source, name in names.items():
                require_finite_part(load_file(source), manifest["optimizer_state"], untrained)
                with folder.writing(draft / name):
                    folder.sync(shutil.copyfile(source, draft / name))
                manifest["files"][name] = folder.describe(draft / name)
            for part in _parts(manifest):
                part["file"] = names[part["file"]]
            folder.commit(draft, manifest, keep=len(folder.saves_in(path)) + 1)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _make_room(self, slot: _Slot, nbytes: int) -> bool:
        with suppress(OSError):
            held = sum(os.stat(path).st_size for each in self._slots for path, _ in each.files)
            os.truncate(slot.manifest, 0)
            return len(self._slots) * nbytes <= SHARE_OF_FREE_MEMORY * (available_memory() + held)
        return False

    def _map(self, number: int, nbytes: int) -> Tensor | None:
        began = time.monotonic()
        if number not in self._mapped or len(self._mapped[number]) != nbytes:
            self._mapped.pop(number, None)
            path, name = self._slots[number].files[dist.get_rank()]
            with suppress(OSError), SharedFile(os.open(path, os.O_RDWR), name) as file:
                storage = file.map(nbytes, range(nbytes), huge=True)
                os.ftruncate(file.descriptor, nbytes)  # safetensors refuses trailing bytes
                self._mapped[number] = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        self.mapping_seconds = time.monotonic() - began
        return self._mapped.get(number)

    def _commit(self, slot: _Slot, header: Manifest, parts: list[Any]) -> bool:
        with suppress(OSError):
            if None not in parts:
                Path(slot.manifest).write_text(json.dumps(header | tensors.merge(parts)))
                return True
            for each in self._slots:
                for path in (each.manifest, *(path for path, _ in each.files)):
                    os.truncate(path, 0)
        return False


def _parts(manifest: Manifest) -> Iterator[dict[str, Any]]:
    return (part for entry in manifest["tensors"].values() for part in entry["parts"])


def _steps(manifest: Manifest | None) -> int:
    return manifest["progress"]["steps"] if manifest else -1


@contextmanager
def open_snapshots(ranks: int) -> Iterator[Snapshots | None]:
    """Empty ones, whose memory is freed when the block ends or this process dies. None on a system without them."""
    with ExitStack() as stack:

        def create() -> FileHandle:
            return stack.enter_context(SharedFile.create()).handle

        snapshots = None
        with suppress(OSError):
            slots = [_Slot(create()[0], [create() for _ in range(ranks)]) for _ in range(2)]
            # In a container with its host's /proc, these paths would lead to another process's files.
            if visible := SharedFile.open(slots[0].files[0]):
                visible.close()
                snapshots = Snapshots(slots)
        yield snapshots
