"""Keeps ranks' collectives paired at zero=2 and 3, where their order depends on what each rank's model runs."""

from collections.abc import Callable
from enum import Enum

from torch import Tensor

from rankwise.distributed.group import Group
from rankwise.errors import TrainingError


class NextOp(Enum):
    GATHER = "gathers block {}"
    REDUCE = "reduces bucket {}"
    FORWARD = "starts a forward pass"
    BACKWARD = "starts a backward pass"
    ACCUMULATE = "starts a backward pass under no_sync()"
    RESHARD = "ends a pass"


_OPS = list(NextOp)


class Lockstep:
    """Ranks compare their next operation. Each joins the gathers that others ask for, so their paths may differ."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self.gather: Callable[[int], None] | None = None  # set where weights are gathered on demand
        self.join_reduction: Callable[[int], None] | None = None  # for a bucket whose result will be discarded
        self.paths_differed = False

    def sum_flags(self, flags: list[bool]) -> list[int]:
        """On how many ranks each of `flags` is set."""
        return self._group.all_reduce_ints(flags)

    def confirm_pass(self, has_problem: Callable[[], Tensor]) -> bool:
        """Whether all ranks are known, with no `sync`, to have ended a pass in which none `has_problem`."""
        return False

    def sync(self, op: NextOp, index: int = 0) -> list[int]:
        """Wait until every rank is at `op` or, for a gather, until it has started. Return each rank's index.

        An empty result means that the peers will not join `op`, and that this pass's results will be discarded.
        """
        while True:
            own = index * len(_OPS) + _OPS.index(op)
            # Usually all are at the same operation, which two sums show at any number of ranks: no variance.
            total, squares = self._group.all_reduce_ints([own, own**2])
            if self._group.size * squares == total**2:
                if op is NextOp.GATHER and self.gather:
                    self.gather(index)
                return [index] * self._group.size
            self.paths_differed = True
            codes = self._group.all_gather_ints(own)
            ops = [(_OPS[code % len(_OPS)], code // len(_OPS)) for (code,) in codes]
            blocks = sorted({block for kind, block in ops if kind is NextOp.GATHER})
            if blocks and self.gather:
                for block in blocks:
                    self.gather(block)
            else:  # the index of RESHARD is a result, which may differ
                self._require_same([(kind, 0 if kind is NextOp.RESHARD else number) for kind, number in ops])
            if op is NextOp.GATHER or not blocks:
                return [number for _, number in ops]

    def _require_same(self, ops: list[tuple[NextOp, int]]) -> None:
        if len(set(ops)) > 1:
            first_with = dict(zip(reversed(ops), reversed(self._group.world_ranks), strict=True))
            states = sorted(f"rank {rank} {op.value.format(index)}" for (op, index), rank in first_with.items())
            raise TrainingError(
                f"The ranks are out of step: {', while '.join(states)}. At zero=2 every rank must run the same number "
                "of backward passes, and at zero=3 of forward passes too. Even out the batches, or use zero=1."
            )
