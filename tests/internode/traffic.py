"""How many bytes a collective puts on the cable between two hosts. For a rank."""

from pathlib import Path

import torch.distributed as dist

from tests.backend.oracle import all_gather_flat, reduce_scatter_flat
from tests.internode.namespaces import INTERFACE


def calls_on(whole):
    part = whole.new_ones(len(whole) // dist.get_world_size())
    return {
        "all_reduce": lambda group: dist.all_reduce(whole, group=group),
        "reduce": lambda group: dist.reduce(whole, 0, group=group),
        "reduce_scatter": lambda group: reduce_scatter_flat(part, whole, group=group),
        "all_gather": lambda group: all_gather_flat(whole, part, group),
        "broadcast": lambda group: dist.broadcast(whole, 0, group),
    }


def bytes_for(call, group):
    """In both directions together."""
    before = _bytes_so_far()
    dist.barrier()
    call(group)
    dist.barrier()
    return _bytes_so_far() - before


def _bytes_so_far():
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if f"{INTERFACE}:" in line)
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])
