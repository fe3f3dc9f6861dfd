"""Weight storage: flat buffers, this rank's slice of each, and an fp32 master of that slice."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rankwise.backend.memory import deduplicate, empty_pages, offload
from rankwise.distributed.group import Group
from rankwise.parallel.data.buckets import Bucket
from rankwise.parallel.data.edits import EditGuard, refuse_conversion

_MIN_DEDUPLICATED_BYTES = 1 << 20


class Slice(NamedTuple):
    """Elements `start` to `stop` of this rank's flattened `Shard` of a parameter. The optimizer updates `tensor`."""

    name: str
    start: int
    stop: int
    tensor: Tensor


@dataclass(eq=False)
class ParamInfo:
    """Where a parameter lies in its bucket's whole buffer, and in this rank's part of it."""

    parameter: nn.Parameter
    shape: torch.Size
    in_whole: slice
    in_slice: slice
    slice: Slice

    def view(self, whole: Tensor) -> Tensor:
        return whole[self.in_whole].view(self.shape)

    def slice_view(self, sliced: Tensor) -> Tensor:
        return sliced[self.in_slice].view(self.slice.tensor.shape)


class FlatWeights:
    """One bucket's weights: `whole` if this rank keeps that, its slice, and the slice's `master`, in fp32 or wider."""

    def __init__(
        self, bucket: Bucket, parameters: dict[str, nn.Parameter], group: Group, zero: int, whole: Tensor | None
    ) -> None:
        self.bucket, self.whole, self.group, self._zero = bucket, whole, group, zero
        kind, numel = bucket.kind, bucket.numel // (group.size if zero else 1)
        first = group.rank * numel if zero else 0
        self.slice_range = slice(first, first + numel)
        is_cpu = group.device.type == "cpu"
        self._is_shared = is_cpu and is_deduplicated(bucket, group.size, zero)
        if self._is_shared:
            self.whole = whole = empty_pages(bucket.numel, kind.dtype)
        self.sliced = (
            torch.empty(numel, dtype=kind.dtype, device=group.device) if whole is None else whole[self.slice_range]
        )
        self.master = self.sliced
        self._is_offloaded = is_cpu and kind.has_master and _is_large_and_frozen(bucket)
        if self._is_offloaded:
            self.master = empty_pages(numel, kind.master_dtype)
        elif kind.has_master:
            self.master = torch.empty_like(self.sliced, dtype=kind.master_dtype)
        self.infos = [
            self._locate(name, parameters[name], *bounds)
            for name, bounds in zip(bucket.parameters, bucket.bounds, strict=True)
        ]
        self._broadcast_values()
        self._stored = [self._stored_view(info) for info in self.infos]
        for info, stored in zip(self.infos, self._stored, strict=True):
            _move(info.parameter, stored)
        self._guards = [
            EditGuard(info.parameter, info.slice.name, (info.shape, info.slice.start, info.slice.stop))
            for info in (self.infos if zero == 3 else ())
        ]
        self._guard(True)

    def deduplicate(self) -> None:
        """Collective: keep one copy of frozen weights on each host. Call it again after they have been written.

        Their master is read only to be saved, so it goes to a temporary file.
        """
        if self._is_shared and self.whole is not None:
            deduplicate(self.whole, self.group.process_group)
        if self._is_offloaded and self._is_shared and not self._zero:
            deduplicate(self.master, self.group.process_group, offloads=True)
        elif self._is_offloaded:
            offload(self.master)

    def _locate(self, name: str, parameter: nn.Parameter, start: int, stop: int) -> ParamInfo:
        first, last = self.slice_range.start, self.slice_range.stop
        held_start, held_stop = (min(max(bound, start), stop) - start for bound in (first, last))
        in_slice = slice(*(min(max(bound, first), last) - first for bound in (start, stop)))
        tensor = parameter
        if self._zero or self.master is not self.sliced:
            held = self.master[in_slice]
            tensor = nn.Parameter(held if self._zero else held.view(parameter.shape), parameter.requires_grad)
        return ParamInfo(
            parameter, parameter.shape, slice(start, stop), in_slice, Slice(name, held_start, held_stop, tensor)
        )

    @torch.no_grad()
    def _broadcast_values(self) -> None:
        """Start from the group's first rank's values. Those of meta parameters are left for the caller to fill."""
        real = [info for info in self.infos if not info.parameter.is_meta]
        if not real:
            return
        values = self.master.new_zeros(self.bucket.numel)
        for info in real:
            info.view(values).copy_(info.parameter)
        self.group.broadcast(values)
        self.master.copy_(values[self.slice_range])
        if self.whole is not None and self._zero < 3:
            self.whole.copy_(values)
        else:
            self.sliced.copy_(self.master)
        self.deduplicate()

    def _stored_view(self, info: ParamInfo) -> Tensor:
        """The parameter's `.data` between passes."""
        if self.whole is not None and self._zero < 3:
            return _with_own_storage(info.view(self.whole))
        # Only the slice, so that an edit on every rank applies once. It keeps `ndim`, which selects optimizer groups.
        held = self.sliced[info.in_slice]
        return held.view(len(held), *[1] * (len(info.shape) - 1))

    def set_data(self, views: Sequence[Tensor] | None) -> None:
        """Set the parameters' `.data` to `views`, or with None to what they hold between passes."""
        self._guard(False)
        for info, view in zip(self.infos, views or self._stored, strict=True):
            info.parameter.data = view
        if views is None:
            self._guard(True)

    def _guard(self, is_on: bool) -> None:
        for guard in self._guards:
            guard.switch(is_on)

    def take_backward_edits(self) -> list[ParamInfo]:
        """The parameters whose slices a gradient hook has written to since the last call."""
        return [info for info, guard in zip(self.infos, self._guards, strict=True) if guard.take_backward_edit()]

    def moved(self) -> list[tuple[nn.Parameter, Tensor]]:
        """The parameters whose `.data` a user has replaced, with their bucket views. At zero=3 `EditGuard` copies."""
        found = []
        for info, stored in () if self._guards else zip(self.infos, self._stored, strict=True):
            data = info.parameter.data
            if (data.shape, data.dtype, data.device) != (stored.shape, stored.dtype, stored.device):
                refuse_conversion(info.slice.name, data)
            if data.data_ptr() != stored.data_ptr() or not data.is_contiguous():
                found.append((info.parameter, stored))
        return found

    def round_master(self) -> None:
        if self.master is not self.sliced:
            self.sliced.copy_(self.master)

    def absorb_edits(self) -> None:
        """Copy what a user wrote to 16-bit parameters into the master, or the next update would overwrite it."""
        if self.master is self.sliced:
            return
        rounded = self.master.to(self.sliced.dtype)
        # On the CPU it is quicker to see first that nothing has changed. A GPU would make the host wait for that.
        if not (rounded.is_cpu and torch.equal(rounded.view(torch.int64), self.sliced.view(torch.int64))):
            torch.where(rounded == self.sliced, self.master, self.sliced, out=self.master)


def is_deduplicated(bucket: Bucket, replicas: int, zero: int) -> bool:
    """Whether a host's CPU ranks share the bucket's pages. At zero=3 they share all weights in another way."""
    return replicas > 1 and zero < 3 and _is_large_and_frozen(bucket)


def _is_large_and_frozen(bucket: Bucket) -> bool:
    return not bucket.kind.trainable and bucket.nbytes >= _MIN_DEDUPLICATED_BYTES


def _with_own_storage(view: Tensor) -> Tensor:
    """The same memory under a storage of its own, since torch.save writes a view's whole storage."""
    if not view.numel():
        return torch.empty_like(view)
    start = int(view.storage_offset()) * view.itemsize
    return view.new_empty(0).set_(view.untyped_storage()[start : start + view.nbytes]).view(view.shape)


def _move(parameter: nn.Parameter, data: Tensor) -> None:
    parameter.grad = None
    if parameter.is_meta:
        real = nn.Parameter(data, parameter.requires_grad)
        vars(real).update(vars(parameter))
        torch.utils.swap_tensors(parameter, real)
    else:
        parameter.data = data


def allocate_buffers(
    buckets: Sequence[Bucket],
    groups: Sequence[Group],
    dtype_of: Callable[[Bucket], torch.dtype],
    allocate: Callable[[Group, int, torch.dtype], Tensor | None] = Group.empty,
) -> list[Tensor | None]:
    """A flat buffer for each bucket, cut from one allocation a group and dtype, as each may cost a file descriptor.

    If any allocation fails on any rank of `groups[0]`, which contains the other groups, every buffer is None.
    """
    buffers: list[Tensor | None] = [None] * len(buckets)
    keys = [(groups[bucket.kind.group], dtype_of(bucket)) for bucket in buckets]
    for group, dtype in dict.fromkeys(keys):
        numels = {index: buckets[index].numel for index, key in enumerate(keys) if key == (group, dtype)}
        if (arena := allocate(group, sum(numels.values()), dtype)) is not None:
            for index, buffer in zip(numels, arena.split(list(numels.values())), strict=True):
                buffers[index] = buffer.data  # with a version counter of its own
    (failures,) = groups[0].all_reduce_ints([sum(buffer is None for buffer in buffers)])
    return [None] * len(buckets) if failures else buffers


def flatten_weights(
    buckets: Sequence[Bucket], parameters: dict[str, nn.Parameter], groups: Sequence[Group], zero: int, share: bool
) -> list[FlatWeights]:
    """Move `parameters` into their buckets. Collective."""
    is_cpu = groups[0].device.type == "cpu"
    rest = [each for each in buckets if not (is_cpu and is_deduplicated(each, groups[each.kind.group].size, zero))]
    buffers: Sequence[Tensor | None] = [None] * len(rest)
    if zero == 0:
        buffers = [torch.empty(bucket.numel, dtype=bucket.kind.dtype, device=groups[0].device) for bucket in rest]
    elif zero < 3 or share:
        allocate = Group.empty if zero < 3 else Group.empty_shared
        buffers = allocate_buffers(rest, groups, lambda bucket: bucket.kind.dtype, allocate)
    wholes = dict(zip(rest, buffers, strict=True))
    return [FlatWeights(bucket, parameters, groups[bucket.kind.group], zero, wholes.get(bucket)) for bucket in buckets]
