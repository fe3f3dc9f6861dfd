"""ZeRO-3: parameters are slices between passes, and whole while the model runs.

Ranks that share one mapping of the weights only wait for each other. Others gather a block at a time, one block
ahead. Freeing is dropping a reference, so a tensor that escapes us keeps its memory and stays right.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from rankwise.distributed.group import Group
from rankwise.errors import UnsupportedError
from rankwise.parallel.data.autograd import in_backward
from rankwise.parallel.data.changes import Changes
from rankwise.parallel.data.lockstep import Lockstep, Op
from rankwise.parallel.data.weights import FlatWeights


@dataclass(eq=False)
class Unit:
    """The weights of one block. Unit 0 has those that no single block owns, and is whole all through a pass."""

    index: int
    flats: list[FlatWeights]
    wholes: list[Tensor] = field(default_factory=list)
    works: list[dist.Work | None] = field(default_factory=list)
    is_whole: bool = False
    running: int = 0
    pinned: bool = False


def _storage_id(tensor: Tensor) -> int:
    """Not its address: the zero tangents of forward-mode AD have none."""
    return tensor.untyped_storage()._cdata


class Gatherer:
    def __init__(self, flats: Sequence[FlatWeights], blocks: int, group: Group, lockstep: Lockstep) -> None:
        self._group, self._lockstep = group, lockstep
        self.units = [Unit(index, []) for index in range(blocks + 1)]
        for flat in flats:
            block = flat.bucket.kind.block
            self.units[0 if block is None else block + 1].flats.append(flat)
        self._shared = [(flat, [m.view(flat.whole) for m in flat.members]) for flat in flats if flat.whole is not None]
        if not self._shared:
            lockstep.gather = self._serve
        self._resident: set[Unit] = set()
        self._wanted: Unit | None = None
        self._latest: tuple[Unit, bool] | None = None
        self._places: dict[int, tuple[Unit, int]] = {}
        self._depth = 0
        self._changes = Changes(flats)
        self.is_open = False
        # Set by an owner that cannot say when a step ends. Weights then rest after each forward, and it is told
        # when a backward needs them again.
        self.on_backward: Callable[[], None] | None = None

    @property
    def outlives_forward(self) -> bool:
        """Whether whatever forward saves of the weights is still in place at backward."""
        return bool(self._shared) and self.on_backward is None

    @contextmanager
    def running(self, unit: Unit) -> Iterator[None]:
        self._open()
        self._depth += 1
        unit.running += 1
        try:
            self._use(unit)
            yield
        except BaseException:
            if self._leave(unit):
                self._drop()
                self._changes.end_pass()
            raise
        if self._leave(unit):
            self.close()

    def _leave(self, unit: Unit) -> bool:
        self._depth -= 1
        unit.running -= 1
        return self._depth == 0 and self.on_backward is not None and not in_backward()

    def touch(self, unit: Unit) -> None:
        """Code has fetched one of the unit's parameters, perhaps from outside its block."""
        if unit.running or torch.compiler.is_compiling():
            return
        if in_backward():
            self._open()
            self._use(unit)
        elif self._depth:
            unit.pinned = True
            with torch._C._DisableFuncTorch():
                self._use(unit)

    def locate(self, tensor: Tensor) -> tuple[Unit, int] | None:
        """The unit and buffer that `tensor` is a view of, if it is a gathered weight."""
        place = self._places.get(_storage_id(tensor)) if self._places and torch._C._has_storage(tensor) else None
        return place if place and place[0].wholes[place[1]].dtype == tensor.dtype else None

    def fetch(self, unit: Unit, index: int) -> Tensor:
        self._open()
        self._use(unit)
        return unit.wholes[index]

    def _open(self) -> None:
        if in_backward() and self.on_backward:
            self.on_backward()
        if self.is_open:
            return
        self._changes.begin_pass()
        for flat, _ in self._shared:
            self._changes.record(flat)
        if not in_backward():
            self._lockstep.meet(Op.FORWARD)  # every rank has finished changing its slices
        self.is_open = True
        for flat, views in self._shared:
            flat.point(views)
        self._use(self.units[0])

    def close(self) -> None:
        """Collective. No rank goes on to change its slices while another still needs them."""
        self._drop()
        if self._shared:
            self._lockstep.meet(Op.REST)  # any rank may write to our slices until its own pass ends
            for flat, _ in self._shared:
                self._changes.compare(flat)
        first_changed = min(self._lockstep.meet(Op.REST, self._changes.end_pass()))
        # On one shared copy every rank's change would count, and on a gathered one none.
        if first_changed < len(members := self._changes.members):
            raise UnsupportedError(
                f"The model changes {members[first_changed].slice.name} in place while it runs, which zero=3 cannot "
                "keep. Change it between steps, make it a buffer, or use zero=2."
            )

    def _drop(self) -> None:
        """Make the parameters slices again."""
        if self.is_open:
            for flat, views in self._shared:
                self._changes.compare_addresses(flat, views)
                flat.point(None)
        for unit in list(self._resident):
            self._free(unit)
        self.is_open = False

    def _use(self, unit: Unit) -> None:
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

    def _make_whole(self, unit: Unit) -> None:
        if unit.is_whole:
            return
        self._request(unit)
        self._wait(unit)
        with torch.inference_mode(False):
            for index, (flat, whole) in enumerate(zip(unit.flats, unit.wholes, strict=True)):
                flat.point([member.view(whole) for member in flat.members])
                self._places[_storage_id(whole)] = unit, index
                self._changes.record(flat)
        unit.is_whole = True

    def _following(self, unit: Unit) -> Unit | None:
        """The block likely to run next: its neighbour, unless that is in another pipeline stage."""
        index = unit.index + (-1 if in_backward() else 1)
        if not 0 < index < len(self.units) or not self.units[index].flats:
            return None
        partitions = {each.flats[0].bucket.kind.partition for each in (unit, self.units[index])}
        return self.units[index] if len(partitions) == 1 else None

    def _request(self, unit: Unit) -> None:
        if unit not in self._resident:
            self._wanted = unit
            self._lockstep.meet(Op.GATHER, unit.index)

    def _serve(self, index: int) -> None:
        unit = self.units[index]
        with torch.inference_mode(False):
            wholes = [flat.own.new_empty(flat.bucket.numel) for flat in unit.flats]
            works = [flat.group.all_gather(whole, flat.own) for whole, flat in zip(wholes, unit.flats, strict=True)]
        if unit is self._wanted:
            unit.wholes, unit.works, self._wanted = wholes, works, None
            self._resident.add(unit)
        else:
            for work in works:
                self._group.wait(work)

    def _wait(self, unit: Unit) -> None:
        while unit.works:
            self._group.wait(unit.works.pop())

    def _free(self, unit: Unit) -> None:
        self._wait(unit)
        for flat, whole in zip(unit.flats, unit.wholes, strict=True):
            self._changes.compare(flat)
            flat.point(None)
            self._places.pop(_storage_id(whole), None)
        unit.wholes, unit.is_whole, unit.pinned = [], False, False
        self._resident.discard(unit)
