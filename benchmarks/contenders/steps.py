"""The contenders of `benchmarks.steps`. All clip the gradient, and in bf16 keep fp32 weights for what they train."""

import os
from functools import partial
from itertools import product

import torch
import torch.distributed as dist

import rankwise as rw
from benchmarks.contenders import Contender
from benchmarks.workloads import ADAMW, share

CLIP = 1.0
_IMPORTS = ("peft", "torch._dynamo", "rankwise.train.parallelize")


def _model(workload, precision):
    model = workload.new_model()
    for parameter in model.parameters():
        if precision == "bf16" and not parameter.requires_grad:
            parameter.data = parameter.bfloat16()
    return model


def own_loop(workload, precision, prepare):
    model = _model(workload, precision)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = ADAMW(trained)
    if dist.get_world_size() > 1:
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    model = prepare(model)

    def step(batch):
        with torch.autocast("cpu", enabled=precision == "bf16"):
            loss = model(**share(batch, dist.get_rank(), dist.get_world_size())).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, CLIP, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def trainer(workload, precision, axis, zero):
    mesh, parts = rw.init(rw.Layout(**{axis: -1})), workload.microbatches if axis == "pp" else 1
    options = dict(zero=zero, clip=CLIP, precision=precision, microbatches=parts)
    made = rw.parallelize(_model(workload, precision), mesh, ADAMW, **options)
    return lambda batch: made.step(share(batch, made.data_rank, made.data_size)).loss


_ONE_PROCESS = {"ranks": 1, "threads": len(os.sched_getaffinity(0))}
_KINDS = {
    "eager": (partial(own_loop, prepare=lambda model: model), _ONE_PROCESS),
    "compiled": (partial(own_loop, prepare=torch.compile), _ONE_PROCESS),
    "ddp-eager": (partial(own_loop, prepare=lambda model: model), {}),
    "ddp-compiled": (partial(own_loop, prepare=torch.compile), {}),
    "rankwise": (partial(trainer, axis="dp", zero=3), {"ours": True}),
    "rankwise-zero1": (partial(trainer, axis="dp", zero=1), {"ours": True}),
    **{f"rankwise-{axis}": (partial(trainer, axis=axis, zero=0), {"ours": True}) for axis in ("tp", "pp")},
    "rankwise-ep": (partial(trainer, axis="ep", zero=3), {"ours": True}),
    "rankwise-threads": (partial(trainer, axis="dp", zero=0), {"ours": True, **_ONE_PROCESS}),
    "rankwise-optimize": (partial(own_loop, prepare=rw.optimize), {"ours": True, **_ONE_PROCESS}),
}
CONTENDERS = {
    f"{name}-{precision}": Contender(partial(prepare, precision=precision), imports=_IMPORTS, **options)
    for (name, (prepare, options)), precision in product(_KINDS.items(), ("bf16", "fp32"))
}
