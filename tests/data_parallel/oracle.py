"""Runs one training loop twice, under DataParallel and in plain PyTorch on every rank's data, and compares."""

from contextlib import nullcontext
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw

# "gathered" is zero=3 as it runs on GPUs or many hosts, where ranks cannot share one copy of the weights.
STAGES = [0, 1, 2, 3, "gathered"]
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)


def wrap(module, stage, **options):
    options = {"bucket_mb": 0.001, "zero": 3 if stage == "gathered" else stage, **options}
    return rw.DataParallel(module, share_weights=stage != "gathered", **options)


def inputs(rank, *key, width=13):
    return torch.randn(5, width, generator=torch.Generator().manual_seed(hash((rank, *key))))


def layers(count=3, width=13):
    return nn.ModuleList(nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width), nn.Tanh()) for _ in range(count))


class Net(nn.Module):
    """Blocks and a head. `route(net, x)` says how one call runs them."""

    def __init__(self):
        super().__init__()
        self.stem, self.blocks, self.head = nn.Linear(13, 13), layers(), nn.Linear(13, 7)

    def forward(self, x, route=None):
        return (route or Net.straight)(self, self.stem(x))

    def straight(self, x, order=(0, 1, 2)):
        for index in order:
            x = self.blocks[index](x)
        return self.head(x)


def plain_loss(model, rank, step, microbatch):
    return model(inputs(rank, step, microbatch)).square().mean()


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def train(model, stepper, loss, ranks, backwards=(1, 1, 1), clip=None, no_sync=True, after_step=None):
    """`ranks` are those whose data this model sees."""
    norms, is_wrapped = [], isinstance(model, rw.DataParallel)
    for step, count in enumerate(backwards):
        for microbatch in range(count):
            with model.no_sync() if is_wrapped and no_sync and microbatch < count - 1 else nullcontext():
                for rank in ranks:
                    (loss(model, rank, step, microbatch) / len(ranks)).backward()
        if clip:
            norms.append(
                model.clip_grad_norm(clip) if is_wrapped else nn.utils.clip_grad_norm_(model.parameters(), clip)
            )
        stepper.step()
        (after_step or (lambda model, stepper: stepper.zero_grad()))(model, stepper)
    return norms


def assert_matches(build=Net, loss=plain_loss, stages=STAGES, optimizer=SGD, tolerance=1e-5, **loop):
    reference = seeded(build)
    wanted = train(reference, optimizer(list(reference.parameters())), loss, range(dist.get_world_size()), **loop)
    for stage in stages:
        model = wrap(seeded(build, seed=dist.get_rank()), stage)  # only rank 0 starts as the reference does
        norms = train(model, model.optimizer(optimizer), loss, [dist.get_rank()], **loop)
        name = partial("zero={}: {}".format, stage)
        torch.testing.assert_close(norms, wanted, msg=name)
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=tolerance, rtol=0, msg=name)
