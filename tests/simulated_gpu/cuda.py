"""The Python half of the simulated device: `torch.cuda`, NCCL and CUDA IPC, over `device.cpp`.

It shows tensors on the wrong device, host syncs, autograd's device threads and the order of NCCL's calls. It cannot
show stream races, real kernels, real IPC or any speed.
"""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from rankwise.backend.shm.files import SharedFile
from tests.cuda.mock_nccl import MockNccl

MEMORY_BYTES = 8 << 30


def install(shim, count):
    ctypes.c_int.in_dll(shim, "device_count").value = count
    _replace_torch_cuda(shim, count)
    dist.is_nccl_available, dist.ProcessGroupNCCL = (lambda: True), Nccl
    _replace_ipc()
    histc = torch.histc  # CUDA's takes integers, as transformers' experts give it, and the CPU's does not
    torch.histc = lambda values, *args, **kwargs: histc(values.double(), *args, **kwargs).to(values.dtype)


def _index(device=None):
    index = device if isinstance(device, int) else torch.device(device or "cuda").index
    return torch.accelerator.current_device_index() if index is None else index


def _nothing(*_args, **_kwargs):
    pass


class Stream:
    def __new__(cls, device="cuda", priority=0):
        return torch.Stream(torch.device("cuda", _index(device)))


class Event:
    def __new__(cls, enable_timing=False, **_options):
        return torch.Event("cuda", enable_timing=enable_timing)


def _replace_torch_cuda(shim, count):
    generators = [torch.Generator() for _ in range(count)]

    def set_sync_debug_mode(mode):
        ctypes.c_bool.in_dll(shim, "warn_at_sync").value = mode == "warn"

    def properties(device=None):
        memory = dict(total_memory=MEMORY_BYTES, memory_clock_rate=2_000_000, memory_bus_width=4096)
        return SimpleNamespace(uuid=_index(device), name="simulated", major=9, minor=0, **memory)

    vars(torch.cuda).update(
        dict.fromkeys(("_lazy_init", "init", "_sleep", "synchronize", "seed_all", "empty_cache"), _nothing),
        is_available=lambda: True,
        is_initialized=lambda: True,
        is_bf16_supported=lambda *_args, **_kwargs: True,
        is_current_stream_capturing=lambda: False,
        set_sync_debug_mode=set_sync_debug_mode,
        device_count=lambda: count,
        current_device=_index,
        set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
        device=lambda device: torch.accelerator.device_index(_index(device)),
        get_device_properties=properties,
        mem_get_info=lambda device=None: (MEMORY_BYTES, MEMORY_BYTES),
        max_memory_allocated=lambda device=None: 0,
        Stream=Stream,
        Event=Event,
        stream=lambda stream: stream,
        current_stream=lambda device=None: torch.accelerator.current_stream(_index(device)),
        default_generators=generators,
        manual_seed=lambda seed: generators[_index()].manual_seed(seed),
        manual_seed_all=lambda seed: [generator.manual_seed(seed) for generator in generators],
        get_rng_state=lambda device=None: generators[_index(device)].get_state(),
        set_rng_state=lambda state, device=None: generators[_index(device)].set_state(state),
        nccl=SimpleNamespace(version=lambda: (0,)),
    )


def _tensor_at(address, nbytes, dtype, device):
    storage = torch._C._construct_storage_from_data_pointer(address, device, nbytes)
    return torch.empty(0, dtype=dtype, device=device).set_(storage)


class Nccl(MockNccl):
    """Kernels run at once here, so where a real stream would wait for NCCL, the host does."""

    Options = SimpleNamespace

    def __init__(self, store, rank, _size, options):
        from rankwise.backend.process_group import ProcessGroupRankwise

        super().__init__(ProcessGroupRankwise(store, rank, options.global_ranks_in_group, options._timeout))
        self._stream = ThreadPoolExecutor(1)

    def queue(self, job):
        future = self._stream.submit(job)
        return SimpleNamespace(wait=future.result, is_completed=future.done)

    def on_host(self, tensor):
        assert tensor.is_cuda and tensor.is_contiguous()
        return _tensor_at(tensor.data_ptr(), tensor.nbytes, tensor.dtype, torch.device("cpu"))


def _replace_ipc():
    from rankwise.backend.cuda.device import Device  # only now, since it binds names from torch.cuda

    mappings = []  # a tensor made from an address does not own it

    def mapped(device, file, nbytes):
        mappings.append(mapping := file.map(nbytes, range(0)))
        return _tensor_at(mapping.data_ptr(), nbytes, torch.uint8, device.place)

    def new_shared_buffer(device, nbytes, readers):
        mappings.append(file := SharedFile.create())
        return mapped(device, file, nbytes), [[file.handle, nbytes]] * readers

    def open_buffer(device, handle):
        with SharedFile.open(handle[0]) as file:
            return mapped(device, file, handle[1])

    Device.new_shared_buffer, Device.open_buffer = new_shared_buffer, open_buffer
    Device.new_shared_event = lambda _device: (Event(), None)
    Device.open_event = lambda _device, _handle: Event()
