"""A group whose tensors take one of the CUDA paths, on a real GPU or the mock. A test's body is the same on both."""

import os
import threading
from contextlib import ExitStack, closing, contextmanager
from functools import wraps
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from rankwise.backend import routes
from rankwise.backend.calls import Kind, Place, as_list, make_call
from rankwise.backend.cuda import ipc, p2p, route
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.device import Device
from tests.backend import oracle
from tests.cuda.mock_gpu import MockGpu

IPC, NCCL, COPY_ENGINE, HOST = PATHS = ("CUDA IPC", "NCCL", "NCCL + CUDA IPC", "host memory")
SMALL_SLOT = 4096  # so that small tensors take several steps


def on_paths(*paths):
    """Gives a test `kind` and `path`, on the mock and on real GPUs."""
    cases = [("mock", path) for path in paths] + [pytest.param("gpu", path, marks=pytest.mark.gpu) for path in paths]
    return pytest.mark.parametrize(("kind", "path"), cases)


def needs_real_streams(kind="gpu"):
    if kind == "gpu" and "SIMULATED_GPUS" in os.environ:
        pytest.skip("the simulated device runs every kernel at once")


def world_for(kind, path):
    """Real NCCL adds in an order of its own, which matters from 3 ranks up."""
    if kind == "mock" or NCCL not in path:
        return 3
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return 2


def open_rig(kind, path, **options):
    return (mock_rig if kind == "mock" else real_rig)(path, **options)


class RealRig:
    def __init__(self, group):
        self.group = group

    def place(self, tensor):
        return tensor.cuda()

    def read(self, tensor):
        return tensor.cpu()

    @contextmanager
    def busy(self):
        """Meanwhile the current stream has unfinished work."""
        torch.cuda._sleep(2_000_000_000)
        yield


class MockRig:
    def __init__(self, group, gpu):
        self.group, self.gpu = group, gpu

    def place(self, tensor):
        placed = torch.zeros_like(tensor)
        self.gpu.current_stream().enqueue(lambda: placed.copy_(tensor))
        return placed

    def read(self, tensor):
        self.gpu.current_stream().synchronize()
        return tensor

    @contextmanager
    def busy(self):
        over = threading.Event()
        self.gpu.current_stream().enqueue(over.wait)
        try:
            yield
        finally:
            over.set()


@contextmanager
def _settings(path, device_class):
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, RANKWISE_COPY_ENGINE=str(int(path == COPY_ENGINE))))
        if path == HOST and dist.get_rank() == 1:
            stack.enter_context(mock.patch.object(device_class, "new_shared_buffer", side_effect=OSError("no handle")))
        yield stack


@contextmanager
def real_rig(path):
    torch.cuda.set_device(dist.get_rank() if NCCL in path else 0)
    with _settings(path, Device):
        group = dist.new_group(backend="rankwise")
        yield RealRig(group)
        dist.destroy_process_group(group)


@contextmanager
def mock_rig(path, gpu=None, new_group=dist.new_group):
    gpu = gpu or MockGpu(str(dist.get_rank()) if NCCL in path else "shared")
    with closing(gpu), _settings(path, MockGpu) as stack:
        group = new_group()
        rig, bits = MockRig(group, gpu), oracle.bits
        for owner, name, value in [
            (routes, "Device", lambda _place: gpu),
            (route, "SLOT_BYTES", SMALL_SLOT),
            (p2p, "SLOT_BYTES", SMALL_SLOT),
            (ipc, "SELF_TEST_ROUNDS", 3),
            (Bootstrap, "_gather_array", _at_once(Bootstrap._gather_array)),
            (oracle, "bits", lambda tensor: bits(rig.read(tensor))),
        ]:
            stack.enter_context(mock.patch.object(owner, name, value))
        pass_off_as_cuda(group, lambda tensor: True)
        yield rig
        dist.destroy_process_group(group)


def _at_once(function):
    """For the host's own work, which no stream delays."""

    @wraps(function)
    def run(*args, **kwargs):
        with _disable_current_modes():
            return function(*args, **kwargs)

    return run


def pass_off_as_cuda(group, is_on_gpu):
    """Send the CPU tensors that `is_on_gpu` picks the way of CUDA tensors."""
    chooser = group.routes
    start, send, recv = chooser.start, chooser.send, chooser.recv

    def start_either(call, output, input, *rest):
        if call.kind != Kind.BARRIER and is_on_gpu([*as_list(output), *as_list(input)][0]):
            call = make_call(call.kind, call.dtype, call.op, call.root, Place.CUDA, call.following)
        return start(call, output, input, *rest)

    def send_either(tensor, peer, tag):
        return (chooser.cuda(tensor).send if is_on_gpu(tensor) else send)(tensor, peer, tag)

    def recv_either(tensor, peer, tag):
        return (chooser.cuda(tensor).recv if is_on_gpu(tensor) else recv)(tensor, peer, tag)

    group._fast_path = lambda *_: False
    group._try_send = group._try_recv = lambda *_: None
    chooser.start, chooser.send, chooser.recv = start_either, send_either, recv_either
    for name in ("collective", "send", "recv"):
        setattr(chooser.cpu_transport, name, _at_once(getattr(chooser.cpu_transport, name)))
