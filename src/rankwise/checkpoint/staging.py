"""A rank's checkpoint file, built in memory: one copy, which is then hashed and written as it is."""

import json
import mmap
import socket
import threading
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from itertools import accumulate, pairwise

import safetensors.torch
import torch
from torch import Tensor

from rankwise import _compat
from rankwise.backend.shm.files import fault_in
from rankwise.distributed.agreement import gather_from_all
from rankwise.limits import available_memory

SHARE_OF_FREE_MEMORY = 0.5  # the next step's activations need room too
_LENGTH_BYTES = 8
_HEADER_ALIGNMENT = 64


class FileLayout:
    """Where a safetensors file puts these tensors. The library cannot serialize into memory that it is given."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        # The format allows no gaps, so the widest types go first to keep every tensor aligned.
        keys = sorted(tensors, key=lambda key: -tensors[key].itemsize)
        offsets = [0, *accumulate(tensors[key].nbytes for key in keys)]
        self._spans = dict(zip(keys, pairwise(offsets), strict=True))
        entries = {
            key: {"dtype": _dtype_code(tensors[key].dtype), "shape": list(tensors[key].shape), "data_offsets": span}
            for key, span in self._spans.items()
        }
        text = json.dumps({"__metadata__": {"format": "pt"}} | entries).encode()
        text += b" " * (-(_LENGTH_BYTES + len(text)) % _HEADER_ALIGNMENT)
        self._header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        self.nbytes = len(self._header) + offsets[-1]

    def write_header(self, memory: Tensor) -> None:
        memory.numpy().data[: len(self._header)] = self._header

    def view(self, memory: Tensor, key: str, like: Tensor) -> Tensor:
        start, stop = (len(self._header) + offset for offset in self._spans[key])
        return memory[start:stop].view(like.dtype).view(like.shape)


@cache
def _dtype_code(dtype: torch.dtype) -> str:
    ((_, entry),) = safetensors.deserialize(safetensors.torch.save({"": torch.zeros(1, dtype=dtype, device="cpu")}))
    return entry["dtype"]


class StagingBuffer:
    """Host memory for a rank's file. It is reused, since faulting pages in takes longer than filling them.

    On the CPU the optimizer's state, which is most of a save, is not copied by `begin`. It is marked copy-on-write,
    and the writer's thread copies it during the next forward and backward.
    """

    def __init__(self) -> None:
        self._memory: mmap.mmap | None = None
        self._is_new = True
        self._views: dict[str, Tensor] = {}
        self._deferred: dict[str, Tensor] = {}
        self._nbytes = 0
        self._lock = threading.Lock()

    def begin(self, tensors: Mapping[str, Tensor]) -> bool:
        """Collective. False on every rank if some host lacks the room."""
        layout = FileLayout(tensors)
        if not _fits_on_every_host(layout.nbytes):
            self._memory = None
            return False
        self._nbytes = layout.nbytes
        self._is_new = self._memory is None or len(self._memory) < layout.nbytes
        if self._memory is None or self._is_new:
            self._memory = mmap.mmap(-1, layout.nbytes, mmap.MAP_PRIVATE)
        memory = torch.frombuffer(self._memory, dtype=torch.uint8)
        layout.write_header(memory)
        self._deferred = {}
        self._views = {key: layout.view(memory, key, tensor) for key, tensor in tensors.items()}
        for key, tensor in tensors.items():
            # Weights lie in flat buffers, through whose other aliases a write would go unseen.
            clone = _compat.lazy_clone(tensor) if key.startswith("optimizer/") and tensor.is_cpu else None
            if clone is None:
                self._copy(key, tensor)
            else:
                self._deferred[key] = clone
        return True

    def finish(self) -> tuple[dict[str, Tensor], memoryview]:
        """The copies, and the bytes of the file that they lie in."""
        assert self._memory is not None
        self.copy_deferred()
        views, self._views = self._views, {}
        return views, memoryview(self._memory)[: self._nbytes]

    def copy_deferred(self) -> None:
        """On any thread. An update that came first would allocate a second copy of the state."""
        with self._lock:
            for key in list(self._deferred):
                self._copy(key, self._deferred[key])
                del self._deferred[key]

    def release(self) -> None:
        """The kernel may take the pages back until the next copy, if it needs them."""
        if self._memory is not None and hasattr(mmap, "MADV_FREE"):
            with suppress(OSError):
                self._memory.madvise(mmap.MADV_FREE)

    @torch.inference_mode()  # `begin` may have made the views in it, and the mode is a thread's own
    def _copy(self, key: str, tensor: Tensor) -> None:
        # Small pages: a virtual machine gives its free huge pages back to the host, and they return slowly.
        if self._is_new:
            fault_in(self._views[key].data_ptr(), tensor.nbytes)
        self._views[key].copy_(tensor)


def _fits_on_every_host(nbytes: int) -> bool:
    ranks = gather_from_all((socket.gethostname(), nbytes, available_memory()))
    needed: Counter[str] = Counter()
    for host, size, _ in ranks:
        needed[host] += size
    return all(needed[host] <= SHARE_OF_FREE_MEMORY * free for host, _, free in ranks)
