"""Ways to take a training step. Each module here has a `CONTENDERS` table, and `training.py` can time any mix."""

import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module

import torch.distributed as dist

import rankwise as rw
from benchmarks.workloads import ADAMW, share

# What NAME/SUFFIX changes: ours on torch's matmul, or a peer on our backend.
SUFFIXES = {"mkl": {"own_matmul": False}, "rankwise": {"ours": True}}


@dataclass(frozen=True)
class Contender:
    """`prepare(workload)` runs on each rank, inside a default group, and gives `step(global_batch) -> loss | None`."""

    prepare: Callable
    ours: bool = False  # on the rankwise backend; peers get Gloo, or NCCL where each rank has a GPU
    ranks: int | None = None  # where it is not the workload's
    threads: int = 1
    own_matmul: bool = True  # whether ours may use rankwise's
    imports: tuple[str, ...] = ()  # loaded before memory is first measured


def plain_loop(model, optimizer):
    def step(batch):
        loss = model(**share(batch, dist.get_rank(), dist.get_world_size())).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def parallelized(axes, ranks=None, **options):
    """`rw.parallelize` with these axis sizes, of which -1 takes the rest of the ranks."""

    def prepare(workload):
        mesh = rw.init(rw.Layout(**axes))
        settings = {"microbatches": workload.microbatches if "pp" in axes else 1, **options}
        trainer = rw.parallelize(workload.new_model(), mesh, ADAMW, **settings)
        place = trainer.data_rank, trainer.data_size
        return lambda batch: trainer.step(share(batch, *place)).loss

    return Contender(prepare, ours=True, ranks=ranks, imports=("rankwise.train.parallelize",))


def all_contenders():
    modules = (import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return {name: contender for module in modules for name, contender in module.CONTENDERS.items()}


def find_contender(name):
    """Raises KeyError for an unknown name or suffix."""
    base, _, suffix = name.partition("/")
    return replace(all_contenders()[base], **(SUFFIXES[suffix] if suffix else {}))
