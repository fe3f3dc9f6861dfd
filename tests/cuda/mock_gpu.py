"""A stand-in for `backend.cuda.device.Device`. Its streams are threads that run operations on CPU tensors late.

So a missing wait gives wrong values here, as it would on a GPU.
"""

import random
import threading
import time
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch.futures import Future
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from rankwise.backend.process_group import ProcessGroupRankwise
from rankwise.backend.shm.files import SharedFile
from tests.cuda.mock_nccl import MockNccl


class Event:
    def __init__(self, counters=None):
        self.counters = np.zeros(2, np.int64) if counters is None else counters  # records queued, and records reached

    def query(self):
        return self.counters[1] >= self.counters[0]


class Stream:
    def __init__(self, gpu):
        self._gpu, self._queue, self._error = gpu, SimpleQueue(), None
        self._pauses = random.Random(dist.get_rank() * 100 + len(gpu.streams))
        self._queued = self._run = 0
        self.thread = threading.Thread(target=self._serve, daemon=True)
        self.thread.start()

    def enqueue(self, operation):
        self._queued += 1
        self._queue.put(operation)

    def record_event(self, event=None):
        event = event or Event()
        event.counters[0] = number = event.counters[0] + 1
        self.enqueue(lambda: event.counters.put(1, number))
        return event

    def wait_event(self, event):
        number = event.counters[0]  # as in CUDA, the latest record at the time of this call
        self.enqueue(lambda: self._gpu.stall_until(lambda: event.counters[1] >= number))

    def query(self):
        if self._error:
            raise self._error
        return self._run == self._queued

    def synchronize(self):
        reached = threading.Event()
        self.enqueue(reached.set)
        reached.wait()
        self.query()

    def _serve(self):
        while operation := self._queue.get():
            if self._pauses.random() < 0.05:
                time.sleep(self._pauses.random() * 0.002)
            try:
                with torch.inference_mode():
                    operation()
            except Exception as error:
                self._error = error
            del operation
            self._run += 1


class _Late(TorchDispatchMode):
    """Hands each operation that touches data to the current stream."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, gpu = kwargs or {}, self._gpu
        with self:
            if (decomposed := func.decompose(*args, **kwargs)) is not NotImplemented:
                return decomposed
        if func.is_view or "empty" in func.__name__:
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            gpu.current_stream().enqueue(lambda: gpu.execute(func, args, kwargs))
            return kwargs.get("out", args[0])
        result = func(*args, **kwargs)  # from whatever the inputs hold for now
        gpu.current_stream().enqueue(lambda: result.copy_(gpu.execute(func, args, kwargs)))
        return result


class LateNccl(MockNccl):
    """On a stream of its own. It hangs until aborted if ranks differ or one dies."""

    def __init__(self, gpu, group):
        super().__init__(group)
        self._gpu, self._stream = gpu, gpu.new_stream()

    def queue(self, job):
        self._stream.wait_event(self._gpu.current_stream().record_event())
        self._stream.enqueue(job)
        finished = self._stream.record_event()
        return SimpleNamespace(
            wait=lambda: self._gpu.current_stream().wait_event(finished), is_completed=finished.query
        )

    def stall(self):
        self._gpu.stall_until(lambda: self.aborted)


class MockGpu:
    place, has_nccl = torch.device("cpu"), True

    def __init__(self, identity):
        self.identity, self.streams, self.nccl_groups = identity, [], 0
        self._local, self._files, self._closed = threading.local(), [], False
        self._default = self.new_stream()

    def new_stream(self):
        self.streams.append(stream := Stream(self))
        return stream

    def current_stream(self):
        return getattr(self._local, "stream", None) or self._default

    @contextmanager
    def on(self, stream):
        outer, self._local.stream = getattr(self._local, "stream", None), stream
        try:
            with nullcontext() if outer else _Late(self):
                yield
        finally:
            self._local.stream = outer

    def is_capturing(self):
        return False

    def future(self, tensors):
        future = Future()
        self.current_stream().enqueue(lambda: future.set_result(tensors))
        return future

    def new_shared_buffer(self, nbytes, readers):
        self._files.append(file := SharedFile.create())
        return _map(file, nbytes), [[dist.get_rank(), file.handle, nbytes]] * readers

    def open_buffer(self, handle):
        return _open(handle)

    def new_shared_event(self):
        counters, (handle,) = MockGpu.new_shared_buffer(self, 16, 1)
        return _event_in(counters), handle

    def open_event(self, handle):
        return _event_in(_open(handle))

    def new_nccl(self, store, rank, ranks, seconds):
        self.nccl_groups += 1
        with _disable_current_modes():
            self.nccl = LateNccl(self, ProcessGroupRankwise(store, rank, ranks, timedelta(seconds=seconds)))
        return self.nccl

    def execute(self, func, args, kwargs):
        return func(*args, **kwargs)

    def stall_until(self, condition):
        while not condition() and not self._closed:
            time.sleep(0.0002)

    def close(self):
        self._closed = True
        for stream in self.streams:
            stream.enqueue(None)
            stream.thread.join()
        for file in self._files:
            file.close()


class _PromptStream(Stream):
    def enqueue(self, operation):
        if operation:
            operation()
        else:
            super().enqueue(operation)


class PromptGpu(MockGpu):
    """Runs each operation at once, so that a model's own code can compute beside it."""

    def new_stream(self):
        self.streams.append(stream := _PromptStream(self))
        return stream

    def on(self, stream):
        return _disable_current_modes()


def _map(file, nbytes):
    with _disable_current_modes():
        return torch.empty(0, dtype=torch.uint8).set_(file.map(nbytes, range(0)))


def _open(handle):
    with SharedFile.open(handle[1]) as file:
        return _map(file, handle[2])


def _event_in(buffer):
    with _disable_current_modes():
        return Event(buffer.numpy().view(np.int64))
