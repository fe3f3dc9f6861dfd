"""A stand-in for `ProcessGroupNCCL`, over a group of CPU tensors. It keeps the habits of NCCL that can do harm.

Its calls run one after another. It reports no mismatch or death, its MIN and MAX drop a NaN, and it refuses what would
make another communicator.
"""

from collections import Counter
from functools import partial

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from rankwise.backend.errors import CollectiveError


class MockNccl:
    def __init__(self, group):
        self.launches, self.aborted = Counter(), False
        self._group, self._batch = group, None

    def queue(self, job):
        """Run it after the current stream's work and this communicator's, and return a work for it."""
        raise NotImplementedError

    def stall(self):
        """What becomes of a call that cannot finish."""

    def on_host(self, tensor):
        return tensor

    def __getattr__(self, name):
        assert hasattr(dist.ProcessGroupGloo, name), f"torch's backends have no {name}"

        def launch(*args):
            self.launches[name] += 1
            return self.queue(partial(self._run, [(name, args)]))

        return launch

    def _start_coalescing(self):
        self._batch = []

    def send(self, *args):
        self._add("send", args)

    def recv(self, *args):
        self._add("recv", args)

    def _end_coalescing(self):
        batch, self._batch = self._batch, None
        self.launches["batch"] += 1
        return self.queue(partial(self._run, batch))

    def abort(self):
        self.aborted = True
        self._group.abort()
        self._group.shutdown()

    def shutdown(self):
        self._group.shutdown()

    def _add(self, name, args):
        assert self._batch is not None, "outside a batch, torch makes a communicator for the pair"
        self._batch.append((name, args))

    def _run(self, calls):
        try:
            works = []
            for name, args in calls:
                args = tree_map_only(torch.Tensor, self.on_host, args)
                if name == "reduce" and args[-1].rootRank != self._group.rank():  # only read
                    args = [args[0][0].clone()], args[-1]
                works.append(getattr(self._group, name)(*_without_nans(args)))
            for work in works:
                work.wait()
        except CollectiveError:
            self.stall()


def _without_nans(args):
    op = getattr(args[-1], "reduceOp", None)
    if op is None or not (op == dist.ReduceOp.MIN or op == dist.ReduceOp.MAX):
        return args
    *before, source, options = args
    (tensor,) = tree_leaves(source)
    if not tensor.is_floating_point():
        return args
    tensor = tensor.clone() if before else tensor
    tensor.masked_fill_(tensor.isnan(), torch.inf if op == dist.ReduceOp.MIN else -torch.inf)
    return [*before, tensor if before else [tensor], options]
