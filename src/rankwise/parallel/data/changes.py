"""Notices a model that changes its own weights while it runs, which zero=3 cannot keep."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rankwise.parallel.data.autograd import in_backward
from rankwise.parallel.data.weights import FlatWeights, ParamInfo

_INTEGERS = {1: torch.int8, 2: torch.int16}


def as_words(values: Tensor) -> Tensor:
    """The same memory as a row of integers."""
    return values.detach().reshape(-1).view(_INTEGERS.get(values.element_size(), torch.int32))


def _checksums(rows: Sequence[Tensor]) -> Tensor:
    """A wrapping sum of each row of words, which runs at the speed of memory."""
    return torch.stack([words.sum(dtype=words.dtype) for words in rows])


class Changes:
    """Version counters show most changes for free. Only checksums show one that was made through `.data`.

    Gathered weights are summed after the gather and before they are freed. Of one shared copy each rank sums only its
    own slice, before and after the pass, since any rank's write lands there.
    """

    def __init__(self, flats: Sequence[FlatWeights]) -> None:
        self.members = [member for flat in flats for member in flat.members]
        self._own_words = {
            flat: [as_words(flat.own[member.in_own]) for member in flat.members]
            for flat in flats
            if flat.whole is not None
        }
        self._versions: list[int] = []
        self._has_hooks = False
        self._before: dict[FlatWeights, Tensor] = {}
        self._differences: dict[FlatWeights, Tensor] = {}
        self._changed: set[ParamInfo] = set()

    def begin_pass(self) -> None:
        with torch._C.DisableTorchFunctionSubclass():
            self._versions = [member.parameter._version for member in self.members]
            self._has_hooks = any(member.parameter._backward_hooks for member in self.members)

    def record(self, flat: FlatWeights) -> None:
        if self._has_hooks or not in_backward():  # without gradient hooks, backward only repeats forward's code
            self._before[flat] = self._sum(flat)

    def compare(self, flat: FlatWeights) -> None:
        """The result stays on the device until the pass ends."""
        if (before := self._before.pop(flat, None)) is not None:
            after = self._sum(flat)
            with _disable_current_modes():
                self._differences[flat] = (before != after) | self._differences.get(flat, False)

    def _sum(self, flat: FlatWeights) -> Tensor:
        with _disable_current_modes():  # a pipeline that watches the model's operators would take this for a use
            return _checksums(self._own_words.get(flat) or [as_words(member.parameter) for member in flat.members])

    def compare_addresses(self, flat: FlatWeights, views: Sequence[Tensor]) -> None:
        """`weight.data = other` leaves the shared copy as it was."""
        for member, view in zip(flat.members, views, strict=True):
            if member.parameter.data_ptr() != view.data_ptr() and not member.parameter.equal(view):
                self._changed.add(member)

    def end_pass(self) -> int:
        """The place among `members` of the first that has changed, or their number if none has."""
        versions, changed = self._versions, self._changed
        self._versions, self._changed, self._before = [], set(), {}
        while self._differences:
            flat, differs = self._differences.popitem()
            changed.update(member for member, flag in zip(flat.members, differs.tolist(), strict=True) if flag)
        with torch._C.DisableTorchFunctionSubclass():
            for place, (member, version) in enumerate(zip(self.members, versions, strict=False)):
                if member.parameter._version != version or member in changed:
                    return place
        return len(self.members)
