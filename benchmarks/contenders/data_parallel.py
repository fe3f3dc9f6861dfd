"""One process, the stock data-parallel wrappers, and ours.

The peers are at their fastest settings on a CPU. The exception is `fsdp2`, which saves memory by resharding after
forward: `fsdp2-kept` is its fastest. These gain nothing there: DDP's bucket size; FSDP2's explicit prefetch and larger
groups of blocks; DeepSpeed's smaller buckets at stage 3, and its CPU Adam in place of torch's fused one.
"""

import os
from functools import partial

import torch
import torch.distributed as dist

import rankwise as rw
from benchmarks.contenders import Contender, parallelized, plain_loop
from benchmarks.workloads import ADAMW, share
from rankwise.diagnostics.communicators import make_communicator
from rankwise.hf.blocks import find_all_blocks


def one_process(workload):
    model = workload.new_model()
    return plain_loop(model, ADAMW(model.parameters()))


def ddp(workload):
    model = torch.nn.parallel.DistributedDataParallel(
        workload.new_model(), gradient_as_bucket_view=True, broadcast_buffers=False
    )
    return plain_loop(model, ADAMW(model.parameters()))


def fsdp2(workload, dtype=None, **options):
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    model, mesh = workload.new_model(), dist.init_device_mesh(workload.device, (workload.ranks,))
    for module in (*find_all_blocks(model), model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32), **options)
    return plain_loop(model, ADAMW(model.parameters()))


def deepspeed_engine(workload, **zero):
    import deepspeed

    make_communicator("deepspeed", dist.group.WORLD, torch.device(workload.device))  # or teams would share its files
    model = workload.new_model()
    config = {
        "train_batch_size": workload.batch,
        "gradient_clipping": 0,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=ADAMW(model.parameters()), config=config)

    def step(batch):
        loss = engine(**share(batch, dist.get_rank(), workload.ranks)).loss
        engine.backward(loss)
        engine.step()
        return loss.item()

    return step


def data_parallel(workload, **options):
    model = rw.DataParallel(workload.new_model(), **options)
    return plain_loop(model, model.optimizer(ADAMW))


def stock_fsdp2(**options):
    return Contender(partial(fsdp2, **options), imports=("torch.distributed.fsdp",))


def stock_deepspeed(**zero):
    return Contender(partial(deepspeed_engine, **zero), imports=("deepspeed",))


def ours(ranks=None, **options):
    return Contender(partial(data_parallel, **options), ours=True, ranks=ranks)


CONTENDERS = {
    "one": Contender(one_process, ranks=1),
    "one-threaded": Contender(one_process, ranks=1, threads=os.cpu_count()),
    "ddp": Contender(ddp),
    "fsdp2": stock_fsdp2(),
    "fsdp2-kept": stock_fsdp2(reshard_after_forward=False),
    "fsdp2-bf16": stock_fsdp2(dtype=torch.bfloat16),
    "deepspeed0": stock_deepspeed(stage=0),
    "deepspeed1": stock_deepspeed(stage=1, compute_grad_norm=False, reduce_bucket_size=5_000_000),
    "deepspeed2": stock_deepspeed(stage=2, compute_grad_norm=False, reduce_bucket_size=5_000_000, overlap_comm=True),
    "deepspeed3": stock_deepspeed(stage=3, stage3_param_persistence_threshold=10**12),  # every weight stays gathered
    "wrapped-one": ours(ranks=1),
    **{f"zero{zero}": ours(zero=zero) for zero in range(4)},
    "zero3-gathered": ours(zero=3, share_weights=False),
    "zero3-bf16": ours(zero=3, compute_dtype=torch.bfloat16),
    "trainer-one": parallelized({"dp": 1}, ranks=1),
    **{f"trainer{zero}": parallelized({"dp": -1}, zero=zero) for zero in range(4)},
    "trainer3-bf16": parallelized({"dp": -1}, zero=3, precision="bf16"),
}
