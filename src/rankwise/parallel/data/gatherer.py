"""ZeRO-3: parameters are slices between passes, and whole while the model runs.

Ranks that share one mapping of the weights only wait for each other. Others gather a block at a time, one block
ahead. Freeing only drops our reference, so a view that user code still holds stays valid.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise import _compat
from rankwise._compat import disable_dispatch_modes
from rankwise.distributed.group import Group
from rankwise.errors import UnsupportedError
from rankwise.ops.fingerprint import checksums
from rankwise.parallel.data.autograd import in_backward
from rankwise.parallel.data.lockstep import Lockstep, NextOp
from rankwise.parallel.data.weights import FlatWeights, ParamInfo


@dataclass(eq=False)
class GatherUnit:
    """The weights of one block. Unit 0 has those that no single block owns, and is whole all through a pass."""

    index: int
    flats: list[FlatWeights]
    wholes: list[Tensor] = field(default_factory=list)
    works: list[dist.Work | None] = field(default_factory=list)
    is_whole: bool = False
    running: int = 0  # how many calls of its block are in progress
    pinned: bool = False  # it was read from outside its block, so it stays whole for the pass


def _storage_id(tensor: Tensor) -> int:
    """Not `data_ptr`, which the zero tangents of forward-mode AD lack."""
    return _compat.impl_address(tensor.untyped_storage())


def _random_weights(flat: FlatWeights) -> Tensor:
    """For a pass that will be discarded. Tp peers get the same, and unlike zeros they spread a router's load."""
    whole = flat.sliced.new_zeros(flat.bucket.numel)
    with disable_dispatch_modes():
        values = (0.02 * torch.randn(8191, generator=torch.Generator().manual_seed(0), device="cpu")).to(whole)
        for view in (info.view(whole) for info in flat.infos):
            view.copy_(values.repeat(view.numel() // len(values) + 1)[: view.numel()].view(view.shape))
    return whole


class Gatherer:
    """A pass opens with the first use of a weight and ends with `close`, which also refuses writes made during it."""

    def __init__(self, flats: Sequence[FlatWeights], blocks: int, group: Group, lockstep: Lockstep) -> None:
        self._group, self._lockstep = group, lockstep
        self.units = [GatherUnit(index, []) for index in range(blocks + 1)]
        for flat in flats:
            block = flat.bucket.kind.block
            self.units[0 if block is None else block + 1].flats.append(flat)
        self._shared = [
            (flat, [info.view(flat.whole) for info in flat.infos]) for flat in flats if flat.whole is not None
        ]
        if not self._shared:
            lockstep.gather = self._all_gather
        self._resident: set[GatherUnit] = set()
        self._wanted: GatherUnit | None = None
        self._latest: tuple[GatherUnit, bool] | None = None
        self._locations: dict[int, tuple[GatherUnit, int]] = {}
        self._depth = 0
        self._writes = WriteDetector(flats)
        self.is_open = False
        # Set by `DataParallel`, which cannot know whether a backward will follow. Weights are then resharded after
        # each forward, and this is called when a backward needs them again.
        self.on_backward: Callable[[], None] | None = None

    @property
    def outlives_forward(self) -> bool:
        """Whether whatever forward saves of the weights is still in place at backward."""
        return bool(self._shared) and self.on_backward is None

    @contextmanager
    def running(self, unit: GatherUnit) -> Iterator[None]:
        self._open()
        self._depth += 1
        unit.running += 1
        try:
            self._use(unit)
            yield
        except BaseException:
            if self._leave(unit):
                self.abandon()
            raise
        if self._leave(unit):
            self.close()

    def _leave(self, unit: GatherUnit) -> bool:
        self._depth -= 1
        unit.running -= 1
        return self._depth == 0 and self.on_backward is not None and not in_backward()

    def touch(self, unit: GatherUnit) -> None:
        """Code has fetched one of the unit's parameters, perhaps from outside its block."""
        if unit.running or torch.compiler.is_compiling():
            return
        if in_backward():
            self._open()
            self._use(unit)
        elif self._depth:
            unit.pinned = True
            with _compat.disable_functorch():
                self._use(unit)

    def locate(self, tensor: Tensor) -> tuple[GatherUnit, int] | None:
        """The unit and buffer that `tensor` is a view of, if it is a gathered weight."""
        location = self._locations.get(_storage_id(tensor)) if self._locations and _compat.has_storage(tensor) else None
        return location if location and location[0].wholes[location[1]].dtype == tensor.dtype else None

    def fetch(self, unit: GatherUnit, index: int) -> Tensor:
        self._open()
        self._use(unit)
        return unit.wholes[index]

    def _open(self) -> None:
        if in_backward() and self.on_backward:
            self.on_backward()
        if self.is_open:
            return
        self._writes.begin_pass()
        for flat, _ in self._shared:
            self._writes.record(flat)
        if not in_backward():
            self._lockstep.sync(NextOp.FORWARD)  # every rank has finished changing its slices
        self.is_open = True
        for flat, views in self._shared:
            flat.set_data(views)
        self._use(self.units[0])

    def close(self) -> None:
        """Collective. No rank goes on to change its slices while another still needs them."""
        self._reshard()
        if self._shared:
            self._lockstep.sync(NextOp.RESHARD)  # any rank may write to our slices until its own pass ends
            for flat, _ in self._shared:
                self._writes.compare(flat)
        elif self._lockstep.confirm_pass(partial(self._writes.any_change, self._group.device)):
            self._writes.reset()
            return
        first_changed = min(self._lockstep.sync(NextOp.RESHARD, self._writes.end_pass()))
        # A write to the shared copy would apply once for each rank, and one to a gathered copy would be lost.
        if first_changed < len(infos := self._writes.infos):
            raise UnsupportedError(
                f"The model changes {infos[first_changed].slice.name} in place while it runs, which zero=3 cannot "
                "keep. Change it between steps, make it a buffer, or use zero=2."
            )

    def abandon(self) -> None:
        """End a pass that raised, on this rank alone."""
        self._reshard()
        self._writes.end_pass()
        self._wanted = None

    def _reshard(self) -> None:
        """Make the parameters slices again."""
        if self.is_open:
            for flat, views in self._shared:
                self._writes.compare_addresses(flat, views)
                flat.set_data(None)
        for unit in list(self._resident):
            self._free(unit)
        self.is_open = False

    def _use(self, unit: GatherUnit) -> None:
        if self._shared or not unit.flats or (unit.is_whole and self._latest == (unit, in_backward())):
            return
        if unit.index:
            self._latest, following = (unit, in_backward()), self._following(unit)
            for other in self._resident - {unit, following, self.units[0]}:
                if not (other.running or other.pinned):
                    self._free(other)
        self._make_whole(unit)
        if unit.index and following:
            self._request(following)

    def _make_whole(self, unit: GatherUnit) -> None:
        if unit.is_whole:
            return
        self._request(unit)
        self._wait(unit)
        with torch.inference_mode(False):
            for index, (flat, whole) in enumerate(zip(unit.flats, unit.wholes, strict=True)):
                flat.set_data([info.view(whole) for info in flat.infos])
                self._locations[_storage_id(whole)] = unit, index
                self._writes.record(flat)
        unit.is_whole = True

    def _following(self, unit: GatherUnit) -> GatherUnit | None:
        """The block likely to run next: its neighbour, unless that is in another pipeline stage."""
        index = unit.index + (-1 if in_backward() else 1)
        if not 0 < index < len(self.units) or not self.units[index].flats:
            return None
        scopes = {each.flats[0].bucket.kind.scope for each in (unit, self.units[index])}
        return self.units[index] if len(scopes) == 1 else None

    def _request(self, unit: GatherUnit) -> None:
        if unit not in self._resident:
            self._wanted = unit
            if not self._lockstep.sync(NextOp.GATHER, unit.index):
                unit.wholes, self._wanted = list(map(_random_weights, unit.flats)), None
                self._resident.add(unit)

    def _all_gather(self, index: int) -> None:
        """Join a gather that some rank asked for, and keep the result only if this rank did."""
        unit = self.units[index]
        with torch.inference_mode(False):
            wholes = [flat.sliced.new_empty(flat.bucket.numel) for flat in unit.flats]
            works = [flat.group.all_gather(whole, flat.sliced) for whole, flat in zip(wholes, unit.flats, strict=True)]
        if unit is self._wanted:
            unit.wholes, unit.works, self._wanted = wholes, works, None
            self._resident.add(unit)
        else:
            for work in works:
                self._group.wait(work)

    def _wait(self, unit: GatherUnit) -> None:
        while unit.works:
            self._group.wait(unit.works.pop())

    def _free(self, unit: GatherUnit) -> None:
        self._wait(unit)
        for flat, whole in zip(unit.flats, unit.wholes, strict=True):
            self._writes.compare(flat)
            flat.set_data(None)
            self._locations.pop(_storage_id(whole), None)
        unit.wholes, unit.is_whole, unit.pinned = [], False, False
        self._resident.discard(unit)


class WriteDetector:
    """Detects writes to weights during a pass: by version counters, and by checksums for writes through `.data`.

    Gathered weights are checksummed after the gather and before they are freed. Of one shared copy each rank checks
    only its own slice, before and after the pass, since any rank's write lands there.
    """

    def __init__(self, flats: Sequence[FlatWeights]) -> None:
        self.infos = [info for flat in flats for info in flat.infos]
        self._flats = flats
        self._slices = {
            flat: [flat.sliced[info.in_slice] for info in flat.infos] for flat in flats if flat.whole is not None
        }
        self._versions: list[int] = []
        self._before: dict[FlatWeights, Tensor] = {}
        self._differences: dict[FlatWeights, Tensor] = {}
        self._changed: set[ParamInfo] = set()

    def begin_pass(self) -> None:
        with _compat.disable_torch_function():
            self._versions = [_compat.version(info.parameter) for info in self.infos]

    def record(self, flat: FlatWeights) -> None:
        self._before[flat] = self._checksums(flat)

    def compare(self, flat: FlatWeights) -> None:
        """The result stays on the device until the pass ends."""
        if (before := self._before.pop(flat, None)) is not None:
            after = self._checksums(flat)
            with disable_dispatch_modes():
                self._differences[flat] = (before != after) | self._differences.get(flat, False)

    def _checksums(self, flat: FlatWeights) -> Tensor:
        with disable_dispatch_modes():  # a pipeline that watches the model's operators would take this for a use
            return checksums(self._slices.get(flat) or [info.parameter for info in flat.infos])

    def compare_addresses(self, flat: FlatWeights, views: Sequence[Tensor]) -> None:
        """`weight.data = other` leaves the shared copy as it was."""
        for info, view in zip(flat.infos, views, strict=True):
            if info.parameter.data_ptr() != view.data_ptr() and not info.parameter.equal(view):
                self._changed.add(info)

    def any_change(self, device: torch.device) -> Tensor:
        """Whether `end_pass` would find one. It does not wait for a GPU."""
        self._compare_versions()
        with disable_dispatch_modes():
            return torch.cat([torch.full((1,), bool(self._changed), device=device), *self._differences.values()]).any()

    def end_pass(self) -> int:
        """The index among `infos` of the first that has changed, or their number if none has."""
        self._compare_versions()
        changed, differences = self._changed, self._differences
        self.reset()
        if differences:
            infos = [info for flat in differences for info in flat.infos]
            with disable_dispatch_modes():
                flags = torch.cat(list(differences.values())).tolist()  # one wait for a GPU
            changed.update(info for info, flag in zip(infos, flags, strict=True) if flag)
        return min(map(self.infos.index, changed), default=len(self.infos))

    def reset(self) -> None:
        self._versions, self._changed, self._before, self._differences = [], set(), {}, {}

    def _compare_versions(self) -> None:
        self._changed.update(info for flat in self._flats for info in flat.take_backward_edits())
        with _compat.disable_torch_function():
            versions = zip(self.infos, self._versions, strict=False)
            self._changed.update(info for info, old in versions if _compat.version(info.parameter) != old)
