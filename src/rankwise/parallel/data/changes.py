"""Notices a model that changes its own weights while it runs, which zero=3 cannot keep."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rankwise.ops.fingerprint import checksums
from rankwise.parallel.data.weights import FlatWeights, ParamInfo


class Changes:
    """Version counters show most changes for free. Only checksums show one that was made through `.data`.

    Gathered weights are checksummed after the gather and before they are freed. Of one shared copy each rank checks
    only its own slice, before and after the pass, since any rank's write lands there.
    """

    def __init__(self, flats: Sequence[FlatWeights]) -> None:
        self.members = [member for flat in flats for member in flat.members]
        self._flats = flats
        self._own_slices = {
            flat: [flat.own[member.in_own] for member in flat.members] for flat in flats if flat.whole is not None
        }
        self._versions: list[int] = []
        self._before: dict[FlatWeights, Tensor] = {}
        self._differences: dict[FlatWeights, Tensor] = {}
        self._changed: set[ParamInfo] = set()

    def begin_pass(self) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._versions = [member.parameter._version for member in self.members]

    def record(self, flat: FlatWeights) -> None:
        self._before[flat] = self._checksums(flat)

    def compare(self, flat: FlatWeights) -> None:
        """The result stays on the device until the pass ends."""
        if (before := self._before.pop(flat, None)) is not None:
            after = self._checksums(flat)
            with _disable_current_modes():
                self._differences[flat] = (before != after) | self._differences.get(flat, False)

    def _checksums(self, flat: FlatWeights) -> Tensor:
        with _disable_current_modes():  # a pipeline that watches the model's operators would take this for a use
            return checksums(self._own_slices.get(flat) or [member.parameter for member in flat.members])

    def compare_addresses(self, flat: FlatWeights, views: Sequence[Tensor]) -> None:
        """`weight.data = other` leaves the shared copy as it was."""
        for member, view in zip(flat.members, views, strict=True):
            if member.parameter.data_ptr() != view.data_ptr() and not member.parameter.equal(view):
                self._changed.add(member)

    def end_pass(self) -> int:
        """The place among `members` of the first that has changed, or their number if none has."""
        versions, changed = self._versions, self._changed
        self._versions, self._changed, self._before = [], set(), {}
        changed.update(member for flat in self._flats for member in flat.take_backward_edits())
        while self._differences:
            flat, differs = self._differences.popitem()
            changed.update(member for member, flag in zip(flat.members, differs.tolist(), strict=True) if flag)
        with torch._C.DisableTorchFunctionSubclass():
            changed.update(m for m, old in zip(self.members, versions, strict=False) if m.parameter._version != old)
        return min(map(self.members.index, changed), default=len(self.members))
