"""Gradient storage: each bucket's flat buffer, this rank's slice of the reduced sum, and ZeRO-2's staging buffers."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.distributed.group import Group
from rankwise.parallel.data.buckets import Bucket
from rankwise.parallel.data.weights import FlatWeights, ParamInfo


@dataclass(eq=False)
class Gradient:
    """The state of one parameter's gradient. Nothing is zeroed between steps: flags say what holds a value."""

    info: ParamInfo
    flat: "FlatGradients" = field(repr=False)
    sliced: Tensor  # its part of `flat.sliced`, shaped for the optimizer
    used: bool = False  # it has had a gradient since it was last cleared
    written: bool = False  # its part of `flat.whole` holds a value
    is_reduced: bool = False  # `sliced` holds the result of a reduction
    early: Tensor | None = None  # what arrived before its bucket had a staging buffer
    late: Tensor | None = None  # what arrived after it was marked complete
    exposed_grad: Tensor | None = None  # what we last left in `parameter.grad`

    @property
    def is_deferred(self) -> bool:
        return bool(getattr(self.info.parameter, "pending_gradients", 0))

    def destination(self) -> tuple[Tensor, bool]:
        """Where to write, and whether that is uninitialised."""
        fresh, self.written, self.used = not self.written, True, True
        return self.info.view(self.flat.open()), fresh

    def new_buffer(self) -> Tensor:
        return self.sliced.new_zeros(self.info.shape)

    def replace(self, value: Tensor) -> None:
        write(self.sliced, True, value.detach())
        self.used, self.is_reduced, self.written = True, True, self.written or self.flat.keeps_whole

    def clear(self) -> None:
        parameter, tensor = self.info.parameter, self.info.slice.tensor
        self.used = self.written = self.is_reduced = False
        parameter.grad = tensor.grad = self.exposed_grad = self.early = self.late = None
        if self.flat.bucket.kind.has_master:
            parameter.main_grad = None  # type: ignore[attr-defined]

    def zero(self) -> None:
        self.early = self.late = None
        self.written &= self.flat.keeps_whole
        if self.flat.whole is not None and self.written:
            self.info.view(self.flat.whole).zero_()
        else:
            self.sliced.zero_()


def write(buffer: Tensor, fresh: bool, gradient: Tensor) -> None:
    if fresh and not gradient.is_sparse:
        buffer.copy_(gradient)
    else:
        (buffer.zero_() if fresh else buffer).add_(gradient)


class FlatGradients:
    """One bucket's gradients. At zero 0 and 1 `sliced` is part of `whole`; above, `whole` is a staging buffer."""

    def __init__(self, weights: FlatWeights, whole: Tensor | None, average: bool) -> None:
        self.bucket, self.whole, self._range = weights.bucket, whole, weights.slice_range
        self._group, self._average = weights.group, average
        self.keeps_whole = whole is not None
        self.sliced = weights.master.new_empty(len(weights.master)) if whole is None else whole[self._range]
        self.gradients = [Gradient(info, self, info.slice_view(self.sliced)) for info in weights.infos]
        self.unreduced = False  # `whole` holds local gradients that have not been reduced
        self._work: dist.Work | None = None
        self._adds = False

    def open(self) -> Tensor:
        assert self.whole is not None
        if not self.unreduced and self.keeps_whole and any(gradient.is_reduced for gradient in self.gradients):
            self._undo_reduction(self.whole)
        self.unreduced = True
        return self.whole

    def _undo_reduction(self, whole: Tensor) -> None:
        """Turn the last result into local gradients whose reduction gives it again, so that more can be added."""
        for gradient in self.gradients:
            gradient.is_reduced = False
        is_sliced = len(self.sliced) < len(whole)
        if is_sliced:
            whole[: self._range.start].zero_()
            whole[self._range.stop :].zero_()
        if is_sliced and self._average:
            self.sliced.mul_(self._group.size)
        elif not (is_sliced or self._average) and self._group.rank:
            whole.zero_()

    def start_reduction(self, communicate: bool = True) -> None:
        whole = self.open()
        for gradient in self.gradients:
            if gradient.early is not None:
                write(*gradient.destination(), gradient.early)
            elif not gradient.written:
                gradient.info.view(whole).zero_()
        self._adds = not self.keeps_whole and any(gradient.is_reduced for gradient in self.gradients)
        for gradient in self.gradients:
            if self._adds and not gradient.is_reduced:
                gradient.sliced.zero_()
            gradient.early, gradient.written, gradient.is_reduced = None, self.keeps_whole, True
        self.unreduced = False
        if len(whole) and communicate:
            self._work = self._group.reduce_bucket(
                whole[self._range] if self._adds else self.sliced, whole, self._average
            )

    def finish_reduction(self) -> None:
        if self._work is not None:
            self._group.wait(self._work)
            self._work = None
        if self._adds and self.whole is not None:
            self.sliced.add_(self.whole[self._range])
        self._adds = False

    def join_reduction(self) -> None:
        """Collective: match the peers' reduction of this bucket with zeros, and discard the result."""
        if len(whole := self.sliced.new_zeros(self.bucket.numel)):
            self._group.wait(self._group.reduce_bucket(whole[self._range], whole, self._average))

    def reduce_late(self, gradient: Gradient) -> None:
        """Collective: add what came too late for the bucket's reduction."""
        late = (gradient.new_buffer() if gradient.late is None else gradient.late).view(-1)
        self._group.wait(self._group.reduce_bucket(late, late, self._average))
        _, start, stop, _ = gradient.info.slice
        gradient.sliced.view(-1).add_(late[start:stop])
        gradient.late = None


_STAGING_BUFFERS = 3  # one fills, one is being reduced, and a tied embedding holds one all through backward


def staging_sizes(buckets: Sequence[Bucket]) -> list[int]:
    return sorted(bucket.nbytes for bucket in buckets)[-_STAGING_BUFFERS:]


class StagingBuffers:
    """At zero=2 and 3 a bucket holds one of these few buffers only while it fills and is reduced."""

    def __init__(self, buckets: Sequence[Bucket], group: Group) -> None:
        sizes = staging_sizes(buckets)
        self._free = list(group.empty(sum(sizes), torch.uint8).split(sizes)) if sizes else []
        self._in_use: dict[int, Tensor] = {}

    def acquire(self, bucket: Bucket) -> Tensor | None:
        """The smallest free buffer that is large enough, if there is one."""
        for index, buffer in enumerate(self._free):
            if len(buffer) >= bucket.nbytes:
                self._in_use[id(bucket)] = self._free.pop(index)
                return buffer[: bucket.nbytes].view(bucket.kind.master_dtype)
        return None

    def release(self, bucket: Bucket) -> None:
        if (buffer := self._in_use.pop(id(bucket), None)) is not None:
            self._free = sorted([*self._free, buffer], key=len)
