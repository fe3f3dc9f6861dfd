"""A contender's ranks, which take one step whenever they are told to and sleep in between."""

import multiprocessing
import os
import time
from importlib import import_module

import psutil
import torch
import torch.distributed as dist

from benchmarks.contenders import find_contender
from rankwise.distributed.launch import DEFAULT_TIMEOUT, resources, world


def _serve(name, workload, rank, size, store, tune_malloc, connection):
    contender = find_contender(name)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
    torch.set_num_threads(contender.threads)
    torch.backends.mkldnn.enabled = contender.own_matmul
    if tune_malloc:
        resources.keep_freed_memory()
    for module in contender.imports:
        import_module(module)
    has_own_gpu = workload.device == "cuda" and torch.cuda.device_count() >= size
    backend = "rankwise" if contender.ours else "nccl" if has_own_gpu else "gloo"
    settings = world.GroupSettings.checked(backend, workload.device, DEFAULT_TIMEOUT)
    world.join_locally(dist.FileStore(store, size), rank, size, settings)
    connection.send(None)
    connection.recv()
    step = contender.prepare(workload)
    connection.send(None)
    for batch in workload.batches():
        connection.recv()
        loss = step(batch)
        if workload.device == "cuda":
            torch.cuda.synchronize()
        connection.send(loss)


class Team:
    def __init__(self, name, workload, folder, tune_malloc):
        context = multiprocessing.get_context("fork" if workload.device == "cpu" else "spawn")
        size = find_contender(name).ranks or workload.ranks
        store = os.path.join(folder, name.replace("/", "-"))
        self.name, self.loss, self._connections, self._processes = name, None, [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = name, workload, rank, size, store, tune_malloc, theirs
            self._processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self._processes[-1].start()
            self._connections.append(ours)
            theirs.close()
        self._answers()

    def advance(self, while_waiting=None):
        """Build the model the first time, and after that take a step. Returns the seconds until all ranks ended."""
        began = time.perf_counter()
        for connection in self._connections:
            connection.send(None)
        while while_waiting and not all(connection.poll(0.005) for connection in self._connections):
            while_waiting()
        losses = [loss for loss in self._answers() if loss is not None]
        self.loss = sum(losses) / len(losses) if losses else None
        return time.perf_counter() - began

    def _answers(self):
        try:
            return [connection.recv() for connection in self._connections]
        except EOFError:
            raise SystemExit(f"{self.name} failed; its error is above.") from None

    def pss(self):
        """Bytes over the ranks and this process, which shares its imports with them."""
        return sum(psutil.Process(each.pid).memory_full_info().pss for each in (*self._processes, psutil.Process()))

    def close(self):
        for process in self._processes:
            process.kill()
            process.join()
