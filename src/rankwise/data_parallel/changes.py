"""Notices a model that changes its own weights while it runs, which zero=3 cannot keep."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from rankwise.data_parallel.weights import FlatWeights, Member

_INTEGERS = {1: torch.int8, 2: torch.int16}
# Comparing values reads all weights twice, so it is done in the first few forward passes and then now and again.
_FIRST_PASSES = 2
_THEN_EVERY = 100


def as_words(values: Tensor) -> Tensor:
    """The same memory as a row of integers."""
    return values.detach().reshape(-1).view(_INTEGERS.get(values.element_size(), torch.int32))


def _checksum(member: Member) -> int:
    """A wrapping sum of the weight's bits, which runs at the speed of memory."""
    with _disable_current_modes():  # a pipeline that watches the model's operators would take this for a use
        words = as_words(member.parameter)
        return int(words.sum(dtype=words.dtype))


class Changes:
    """Version counters show most changes for free. Only the values show one that was made through `.data`."""

    def __init__(self, flats: Sequence[FlatWeights]) -> None:
        self.members = [member for flat in flats for member in flat.members]
        self._forwards: Counter[bool] = Counter()  # those that train, and those that do not
        self._compares_values = False
        self._versions: list[int] = []
        self._checksums: dict[Member, int] = {}
        self._changed: set[Member] = set()

    def begin_pass(self, is_forward: bool) -> None:
        self._versions = [member.parameter._version for member in self.members]
        self._changed.clear()
        before = self._forwards[torch.is_grad_enabled()]
        self._compares_values = is_forward and (before < _FIRST_PASSES or before % _THEN_EVERY == 0)
        self._forwards[torch.is_grad_enabled()] += is_forward

    def after_gathering(self, flat: FlatWeights) -> None:
        if self._compares_values:
            self._checksums.update({member: _checksum(member) for member in flat.members})

    def before_freeing(self, flat: FlatWeights) -> None:
        for member in flat.members if self._checksums else ():
            if member in self._checksums and self._checksums.pop(member) != _checksum(member):
                self._changed.add(member)

    def end_pass(self) -> int:
        """The place among `members` of the first that has changed, or their number if none has."""
        versions, self._versions = self._versions, []
        for place, (member, version) in enumerate(zip(self.members, versions, strict=False)):
            if member.parameter._version != version or member in self._changed:
                return place
        return len(self.members)
