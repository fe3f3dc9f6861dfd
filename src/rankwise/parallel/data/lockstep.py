"""Keeps ranks' collectives paired at zero=2 and 3, where their order depends on what each rank's model runs."""

from collections.abc import Callable
from enum import Enum

from rankwise.distributed.group import Group
from rankwise.errors import TrainingError


class Op(Enum):
    GATHER = "gathers block {}"
    REDUCE = "reduces bucket {}"
    FORWARD = "starts a forward pass"
    BACKWARD = "starts a backward pass"
    ACCUMULATE = "starts a backward pass under no_sync()"
    REST = "ends a pass"


_WISHES = list(Op)


class Lockstep:
    """Ranks say what they are about to do. Each helps with the gathers that others wish, so paths may differ."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.gather: Callable[[int], None] | None = None  # set where weights are gathered on demand

    def meet(self, wish: Op, index: int = 0) -> list[int]:
        """Wait until every rank has this wish or, for a gather, until it has been started. Return their indices."""
        while True:
            codes = self._group.all_gather_ints(index * len(_WISHES) + _WISHES.index(wish))
            wishes = [(_WISHES[code % len(_WISHES)], code // len(_WISHES)) for (code,) in codes]
            blocks = sorted({block for kind, block in wishes if kind is Op.GATHER})
            if blocks and self.gather:
                for block in blocks:
                    self.gather(block)
            else:  # only at rest may the indices differ
                self._require_same([(kind, 0 if kind is Op.REST else number) for kind, number in wishes])
            if wish is Op.GATHER or not blocks:
                return [number for _, number in wishes]

    def _require_same(self, wishes: list[tuple[Op, int]]) -> None:
        if len(set(wishes)) > 1:
            first_with = dict(zip(reversed(wishes), reversed(self._group.world_ranks), strict=True))
            doings = sorted(f"rank {rank} {wish.value.format(index)}" for (wish, index), rank in first_with.items())
            raise TrainingError(
                f"The ranks are out of step: {', while '.join(doings)}. At zero=2 every rank must run the same number "
                "of backward passes, and at zero=3 of forward passes too. Even out the batches, or use zero=1."
            )
