"""Runs any collective through torch.distributed, and checks it against plain arithmetic on every rank's inputs."""

import os
from dataclasses import dataclass
from functools import reduce
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import rankwise as rw

REDUCTIONS = ("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_list")
COPIES = ("broadcast", "all_gather", "all_gather_list", "gather", "scatter", "all_to_all", "all_to_all_list")
COLLECTIVES = REDUCTIONS + COPIES
TRANSPORTS = ("shared memory", "gloo")

# Before torch 2.13 these had only their old names.
all_gather_flat = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_flat = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)

_COMBINE = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def group_on(transport, **options):
    with mock.patch.dict(os.environ, RANKWISE_SHARED_MEMORY="0" if transport == "gloo" else "1"):
        group = dist.new_group(backend="rankwise", **options)
    assert rw.transport(group) == transport
    return group


def values(seed, shape, dtype):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(shape, generator=generator) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        wide = torch.complex64 if dtype.is_complex else torch.float32
        return torch.randn(shape, generator=generator, dtype=wide).to(dtype)
    return torch.randint(-(2**60), 2**60, shape, generator=generator).to(dtype)


def combined(op, terms):
    """In rank order, in at least fp32, and rounded once."""
    dtype = terms[0].dtype
    if dtype.is_complex:
        return torch.view_as_complex(combined(op, [torch.view_as_real(term) for term in terms]))
    if dtype in (torch.float16, torch.bfloat16):
        return combined(op, [term.float() for term in terms]).to(dtype)
    if op == "AVG" and not dtype.is_floating_point:
        return combined("SUM", [term.long() for term in terms]).div(len(terms), rounding_mode="trunc").to(dtype)
    with np.errstate(all="ignore"):
        total = torch.from_numpy(np.asarray(reduce(_COMBINE[op], [term.numpy() for term in terms])))
    return total / len(terms) if op == "AVG" else total


def bits(tensor):
    return torch.empty(tensor.numel(), dtype=tensor.dtype).copy_(tensor.detach().flatten()).view(torch.uint8)


@dataclass(frozen=True)
class Case:
    collective: str
    shape: tuple = (5,)  # of the part that goes from one rank to another
    dtype: torch.dtype = torch.float32
    op: str = "SUM"
    root: int = 0
    seed: int = 0

    def start(self, group=None, place=torch.clone, async_op=False):
        """Make the call on tensors that `place` lays out. Returns a function that waits, and checks the results."""
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        split = self.collective.startswith(("reduce_scatter", "scatter", "all_to_all"))
        everyone = values(self.seed, (size, size, *self.shape) if split else (size, *self.shape), self.dtype)
        terms = list(everyone[:, rank] if split else everyone)
        own, op = everyone[rank], getattr(dist.ReduceOp, self.op)
        root = dist.get_global_rank(group, self.root) if group else self.root
        options = {"group": group, "async_op": async_op}

        def junk(like):
            return place(values(self.seed + 1, like.shape, self.dtype))

        def flat(parts):
            return torch.stack(list(parts))

        match self.collective:
            case "all_reduce":
                got, wanted = [place(own)], [combined(self.op, terms)]
                work = dist.all_reduce(got[0], op, **options)
            case "reduce":
                got, wanted = [place(own)], [combined(self.op, terms) if rank == self.root else own]
                work = dist.reduce(got[0], root, op, **options)
            case "broadcast":
                got, wanted = [place(own)], [terms[self.root]]
                work = dist.broadcast(got[0], root, **options)
            case "reduce_scatter":
                got, wanted = [junk(terms[0]), place(own)], [combined(self.op, terms), own]
                work = reduce_scatter_flat(*got, op, **options)
            case "reduce_scatter_list":
                got, wanted = [junk(terms[0]), *map(place, own)], [combined(self.op, terms), *own]
                work = dist.reduce_scatter(got[0], got[1:], op, **options)
            case "all_gather" | "all_to_all":
                got, wanted = [junk(flat(terms)), place(own)], [flat(terms), own]
                work = (dist.all_to_all_single if split else all_gather_flat)(*got, **options)
            case "all_gather_list":
                got, wanted = [place(own), *map(junk, terms)], [own, *terms]
                work = dist.all_gather(got[1:], got[0], **options)
            case "gather":
                wanted = [own, *terms] if rank == self.root else [own]
                got = [place(own), *map(junk, wanted[1:])]
                work = dist.gather(got[0], got[1:], root, **options)
            case "scatter":
                wanted = [terms[self.root], *own] if rank == self.root else [terms[self.root]]
                got = [junk(terms[0]), *map(place, wanted[1:])]
                work = dist.scatter(got[0], got[1:], root, **options)
            case "all_to_all_list":
                got, wanted = [*map(junk, terms), *map(place, own)], [*terms, *own]
                work = dist.all_to_all(got[:size], got[size:], **options)

        def check():
            if async_op:
                work.wait()
            for index, (tensor, expected) in enumerate(zip(got, wanted, strict=True)):
                assert torch.equal(bits(tensor), bits(expected)), f"{self}: tensor {index} on rank {rank} of {size}"

        return check

    def check(self, *args, **kwargs):
        self.start(*args, **kwargs)()


class Arena:
    """Places tensors one after another in `rw.empty` memory."""

    def __init__(self, nbytes, group=None):
        self.memory, self.used = rw.empty(nbytes, dtype=torch.uint8, group=group), 0

    def __call__(self, tensor):
        if self.used + tensor.nbytes > self.memory.nbytes:
            self.used = 0
        start, self.used = self.used, self.used + -(-tensor.nbytes // 16) * 16
        return self.memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
