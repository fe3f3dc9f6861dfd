"""`Group`: the ranks that communicate, as every parallelism sees them."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise._compat import all_gather_single, reduce_scatter_single
from rankwise.backend import memory
from rankwise.backend.rendezvous import Rendezvous
from rankwise.clock import RunningClock

T = TypeVar("T")

_MAX_PENDING_WAITS = 1024


class Group:
    """A process group, or with None this rank alone. Making one does not communicate.

    Attributes:
        rank, size: this rank's position in the group, and how many ranks it has.
        world_ranks: the members' world ranks, by which errors name them.
        device: where this rank computes.
        p2p_device: where a tensor must be for `send`, since Gloo sends only from the CPU.
        before_call: runs before each collective and pipeline message, to order another group's calls among them.
    """

    def __init__(self, process_group: dist.ProcessGroup | None = None, device: torch.device | str = "cpu") -> None:
        self.process_group, self.device = process_group, torch.device(device)
        self._waits = _WaitTimer(self.device)
        self.rank, self.size = 0, 1
        self.world_ranks: tuple[int, ...] = (dist.get_rank() if dist.is_initialized() else 0,)
        self.before_call: Callable[[], None] | None = None
        self._backends = ""
        self._host: Any = process_group
        self._store: Any = None
        if process_group is not None:
            self.rank, self.size = dist.get_rank(process_group), dist.get_world_size(process_group)
            self.world_ranks = tuple(dist.get_process_group_ranks(process_group))
            self._backends = dist.get_backend_config(process_group)
        self._has_peers = self.size > 1  # false in a dry run, whatever its size
        is_gloo = self._has_peers and f"{self.device.type}:gloo" in self._backends
        self.p2p_device = torch.device("cpu") if is_gloo else self.device

    @classmethod
    def world(cls, device: torch.device | str = "cpu") -> Self:
        return cls(dist.group.WORLD, device)

    @classmethod
    def dry_run(cls, rank: int, size: int) -> Self:
        """One rank of a group that is not running. Its blocking collectives give only the right shapes."""
        group = cls()
        group.rank, group.size = rank, size
        return group

    @property
    def wait_seconds(self) -> float:
        """How long this rank's CPU, or its GPU's stream, has waited for the others so far."""
        return self._waits.seconds()

    def announce(self) -> None:
        """This rank is about to communicate."""
        if self.before_call:
            self.before_call()

    # Blocking collectives, which count as waiting.

    def all_reduce(self, tensor: Tensor, op: Any = dist.ReduceOp.SUM) -> Tensor:
        """In place."""
        if self._has_peers:
            self.announce()
            began = self._waits.now()  # not `waiting()`: decoding calls this twice a layer for each token
            dist.all_reduce(tensor, op, self.process_group)
            self._waits.add_since(began)
        return tensor

    def on_any_rank(self, holds: bool) -> bool:
        """On a GPU, the host waits for it."""
        return bool(self.all_reduce(torch.full((1,), int(holds), device=self.device)))

    def all_gather_stacked(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, along a new first dimension."""
        if not self._has_peers:
            return tensor.expand(self.size, *tensor.shape)
        stacked = tensor.new_empty((self.size, *tensor.shape))
        self.announce()
        with self.waiting():
            dist.all_gather(list(stacked), tensor.contiguous(), self.process_group)
        return stacked

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send each rank, in order, its number of `rows`. Returns the rows that they sent, in rank order."""
        out = rows.new_empty((sum(received), *rows.shape[1:]))
        self.announce()
        with self.waiting():
            dist.all_to_all_single(out, rows.contiguous(), received, sent, self.process_group)
        return out

    def broadcast(self, tensor: Tensor) -> None:
        """Overwrite a tensor of any dtype, device and strides with the first rank's."""
        if self._has_peers and tensor.numel():
            dense = tensor.to(self.device).contiguous()
            self.announce()
            with self.waiting():
                dist.broadcast(dense.view(-1).view(torch.uint8), group=self.process_group, group_src=0)
            if dense is not tensor:
                tensor.copy_(dense)

    def broadcast_coalesced(self, tensors: Sequence[Tensor]) -> None:
        """`broadcast` for tensors of one dtype, in one call."""
        self.broadcast(flat := torch.cat([tensor.reshape(-1).to(self.device) for tensor in tensors]))
        if self.rank:
            for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(part.view(tensor.shape))

    def all_gather_object(self, value: T) -> list[T]:
        values = [value] * self.size
        if self._has_peers:
            self.announce()
            dist.all_gather_object(values, value, self.process_group)
        return values

    def broadcast_object(self, value: T) -> T:
        """The first rank's `value`."""
        box = [value]
        if self._has_peers:
            with self.waiting():
                dist.broadcast_object_list(box, group=self.process_group, group_src=0)
        return box[0]

    def barrier(self) -> None:
        if self._has_peers:
            dist.barrier(self.process_group)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        began = self._waits.now()
        yield
        self._waits.add_since(began)

    # Asynchronous calls. Each returns its work, for `wait`.

    def all_gather(self, whole: Tensor, part: Tensor) -> dist.Work | None:
        if self.size == 1:
            whole.copy_(part)
            return None
        self.announce()
        return all_gather_single(whole.view(torch.uint8), part.view(torch.uint8), self.process_group, async_op=True)

    def reduce_bucket(self, part: Tensor, whole: Tensor, average: bool) -> dist.Work | None:
        """Reduce-scatter `whole` into `part`, this rank's share of it; or all-reduce, if `part` is all of it."""
        if self.size == 1:
            if part.data_ptr() != whole.data_ptr():
                part.copy_(whole)
            return None
        self.announce()
        op = dist.ReduceOp.SUM
        if average and "gloo" in self._backends:  # Gloo has no AVG
            whole.div_(self.size)
        elif average:
            op = dist.ReduceOp.AVG
        if part.numel() == whole.numel():
            return dist.all_reduce(whole, op, group=self.process_group, async_op=True)
        return reduce_scatter_single(part, whole, op, group=self.process_group, async_op=True)

    def send(self, tensor: Tensor, peer: int) -> Any:
        """`peer` is a rank of this group. CPU tensors take the side channel."""
        return self._transfer(dist.isend, tensor, peer)

    def recv(self, tensor: Tensor, peer: int) -> Any:
        return self._transfer(dist.irecv, tensor, peer)

    def _transfer(self, start: Any, tensor: Tensor, peer: int) -> Any:
        if tensor.is_cpu:
            return start(tensor, group=self._host, **{"group_dst" if start is dist.isend else "group_src": peer})
        # In a batch, NCCL uses the group's communicator, and makes none for the pair.
        return dist.batch_isend_irecv([dist.P2POp(start, tensor, group=self.process_group, group_peer=peer)])[0]

    def wait(self, work: dist.Work | None) -> None:
        if work is not None:
            with self.waiting():
                work.wait()

    # Allocation, which is collective.

    def empty(self, numel: int, dtype: torch.dtype) -> Tensor:
        """Memory that the other ranks of this host can read in place."""
        if self.size == 1 or numel == 0:
            return torch.empty(numel, dtype=dtype, device=self.device)
        return memory.empty((numel,), dtype=dtype, group=self.process_group, device=self.device)

    def empty_shared(self, numel: int, dtype: torch.dtype) -> Tensor | None:
        """The same memory on every rank, if they all compute on one host's CPU."""
        if self.device.type != "cpu":
            return None
        if self.size == 1:
            return torch.zeros(numel, dtype=dtype, device=self.device)
        return memory.empty_shared((numel,), dtype=dtype, group=self.process_group)

    # The side channel runs host to host, since reading a result back from NCCL would stall the host on its GPU.

    def open_side_channel(self) -> None:
        """Collective. Call it before the methods below, and before sending a CPU tensor."""
        if self.process_group is None or self.size == 1 or self._store is not None:
            return
        store = dist.PrefixStore("side", self.process_group.get_group_store())
        self._store = Rendezvous(store, self.rank, self.world_ranks, dist.default_pg_timeout).store
        if "cpu" not in self._backends:
            store = dist.PrefixStore("host", self._store)
            self._host = dist.ProcessGroupGloo(store, self.rank, self.size, dist.default_pg_timeout)

    def open_device_messages(self) -> None:
        """Collective. Call it before sending a tensor on a GPU: only all ranks together can make a communicator."""
        if self.p2p_device.type != "cpu":
            self.all_reduce(torch.zeros(1, device=self.device))

    def all_reduce_ints(self, numbers: Sequence[int]) -> list[int]:
        """Each of `numbers` summed over the ranks."""
        if self.size == 1 or not numbers:
            return list(numbers)
        with torch.inference_mode(False), self.waiting():
            totals = torch.tensor(numbers, dtype=torch.int64, device="cpu")
            dist.all_reduce(totals, group=self._host)
        return totals.tolist()

    def all_gather_ints(self, *numbers: int) -> list[list[int]]:
        """Every rank's `numbers`, in one collective."""
        count = len(numbers)
        table = self.all_reduce_ints([*[0] * count * self.rank, *numbers, *[0] * count * (self.size - self.rank - 1)])
        return [table[rank * count : (rank + 1) * count] for rank in range(self.size)]

    def try_barrier(self, seconds: float) -> bool:
        """Whether every rank calls this within `seconds`. Unlike a barrier, giving up leaves the group usable."""
        while not self._add_arrivals(before := self._arrivals(), 1):
            pass
        clock = RunningClock()
        while (now := self._arrivals())[0] // self.size == before[0] // self.size:
            if clock.now() > seconds and self._add_arrivals(now, -1):
                return False
            time.sleep(0.002)
        return True

    def _arrivals(self) -> tuple[int, int]:
        """How many arrivals there have been, and the rank that last changed that number."""
        count, rank = self._store.compare_set("arrivals", "", "0 0").split()
        return int(count), int(rank)

    def _add_arrivals(self, seen: tuple[int, int], change: int) -> bool:
        """Compare-and-swap: False if another rank changed the count after it was `seen`."""
        mine = f"{seen[0] + change} {self.rank}"
        return bool(self._store.compare_set("arrivals", f"{seen[0]} {seen[1]}", mine) == mine.encode())


class _WaitTimer:
    """On the CPU, by the host's clock. On a GPU it is the stream that waits, so by events on it, read when over."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._seconds = device, 0.0
        self._pending: deque[tuple[Any, Any]] = deque()
        self.now: Any = time.perf_counter if device.type == "cpu" else self._record

    def add_since(self, start: Any) -> None:
        """`start` is from `now`."""
        if isinstance(start, float):
            self._seconds += time.perf_counter() - start
            return
        self._pending.append((start, self._record()))
        if len(self._pending) > _MAX_PENDING_WAITS:
            self.seconds()

    def seconds(self) -> float:
        """So far. Never waits for the GPU."""
        while self._pending and all(event.query() for event in self._pending[0]):
            start, end = self._pending.popleft()
            self._seconds += max(start.elapsed_time(end), 0) / 1000
        return self._seconds

    def _record(self) -> torch.Event:
        event = torch.Event(self._device, enable_timing=True)
        event.record()
        return event
