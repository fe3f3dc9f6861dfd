"""All that this package asks of CUDA and NCCL. ROCm builds of torch answer to the same names.

Tests put a stand-in here, whose streams run operations on CPU tensors late.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.cuda import Event, Stream
from torch.futures import Future

from rankwise import _compat
from rankwise._compat import disable_dispatch_modes
from rankwise.errors import UnsupportedError

_HIGH_PRIORITY = -1
_NCCL_ALLOWANCE = timedelta(minutes=1)  # NCCL's timeout ends the process, so ours must name the culprit first


class Device:
    def __init__(self, place: torch.device) -> None:
        if place.type != "cuda":
            raise UnsupportedError(f"rankwise carries CPU and CUDA tensors, and this one is on {place}.")
        self.place = place
        self.identity = str(torch.cuda.get_device_properties(place).uuid)  # an index depends on CUDA_VISIBLE_DEVICES
        self.has_nccl = dist.is_nccl_available()

    def new_stream(self) -> Stream:
        return Stream(self.place, _HIGH_PRIORITY)

    def current_stream(self) -> Stream:
        return torch.cuda.current_stream(self.place)

    @contextmanager
    def on(self, stream: Stream) -> Iterator[None]:
        """Queue operations on the stream, unseen by the caller's dispatch modes, as a C++ backend's would be."""
        # Without the device, leaving the stream on a new thread would make a context on GPU 0.
        with torch.cuda.device(self.place), torch.cuda.stream(stream), disable_dispatch_modes():
            yield

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def future(self, tensors: list[Tensor]) -> Future:
        """A finished future, whose users' streams wait for the current one."""
        future: Future = Future(devices=[self.place])
        future.set_result(tensors)
        return future

    def new_shared_buffer(self, nbytes: int, readers: int) -> tuple[Tensor, list[Any]]:
        """The buffer, and a handle for each reader: torch counts one release for each export."""
        buffer = torch.empty(nbytes, dtype=torch.uint8, device=self.place)
        exports = [_compat.share_cuda_storage(buffer.untyped_storage())[1:] for _ in range(readers)]
        return buffer, [[field.hex() if isinstance(field, bytes) else field for field in each] for each in exports]

    def open_buffer(self, handle: Any) -> Tensor:
        """Map a peer's buffer into this GPU's context. A copy from it is then a plain cudaMemcpyAsync."""
        fields = [bytes.fromhex(field) if isinstance(field, str) else field for field in handle]
        storage = _compat.open_cuda_storage(self.place.index, *fields)
        return torch.empty(0, dtype=torch.uint8, device=self.place).set_(storage)

    def new_shared_event(self) -> tuple[Event, Any]:
        event = Event(interprocess=True)
        event.record(self.current_stream())
        return event, event.ipc_handle().hex()

    def open_event(self, handle: Any) -> Event:
        return Event.from_ipc_handle(self.place, bytes.fromhex(handle))

    def new_nccl(self, store: dist.Store, rank: int, ranks: list[int], seconds: float) -> Any:
        options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
        _compat.set_options_timeout(options, timedelta(seconds=seconds) + _NCCL_ALLOWANCE)
        options.global_ranks_in_group = ranks
        return dist.ProcessGroupNCCL(store, rank, len(ranks), options)
