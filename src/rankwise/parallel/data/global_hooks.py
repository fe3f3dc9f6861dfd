"""Process-wide torch hooks, for objects that users build on a wrapped model without telling us."""

import gc
from functools import cache

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwise.errors import UnsupportedError
from rankwise.parallel.data.autograd import reducer_of

DDP_REFUSAL = (
    "DistributedDataParallel cannot be combined with rankwise.DataParallel or rankwise.parallelize, which reduce the "
    "gradients themselves. Use one of them: leave out DistributedDataParallel, and do not pass the model to "
    'accelerator.prepare(). For stock DDP on this backend, only call init_process_group("rankwise").'
)


@cache
def install() -> None:
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_pre_hook(_before_step)


def _refuse_ddp(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """DDP would overwrite each gradient with the zeros that it saw during backward."""
    if isinstance(parent, DistributedDataParallel) and child is not None and any(map(reducer_of, child.parameters())):
        gc.collect()  # a wrapper that was dropped holds on to the parameters until it is collected
        if any(map(reducer_of, child.parameters())):
            raise UnsupportedError(DDP_REFUSAL)


@torch._disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    for reducer in dict.fromkeys(reducer_of(tensor) for group in optimizer.param_groups for tensor in group["params"]):
        if reducer is not None and reducer.on_step:
            reducer.on_step(optimizer)
