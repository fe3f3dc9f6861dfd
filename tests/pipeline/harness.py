"""Runs a Pipeline, alone or through `parallelize`, beside the whole model in one process."""

import copy
from functools import partial

import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from rankwise.distributed.group import Group
from rankwise.hf.blocks import collected_outputs, find_blocks, find_places
from rankwise.hf.models import HF_LAYERS
from rankwise.ops.layers import convert
from rankwise.parallel.pipeline import Pipeline
from rankwise.plan import Plan
from tests.models import assert_same_weights

WIDTH = 6
SGD = partial(torch.optim.SGD, lr=0.1)


def stack(depth=8, width=WIDTH):
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth)))


def rows(count, size=2, width=WIDTH):
    generator = torch.Generator().manual_seed(count)
    return [{"x": torch.randn(size, width, generator=generator)} for _ in range(count)]


def squared(model, microbatch):
    return model(microbatch["x"]).square().mean()


def own_loss(model, microbatch):
    return model(**microbatch, use_cache=False).loss


def language_plan(model):
    blocks = find_blocks(model)
    return Plan(blocks=blocks, pp=find_places(model, blocks), collected=collected_outputs)


def cut(model, plan=None, schedule="zb-v", microbatches=2, **options):
    convert(model, HF_LAYERS)
    return Pipeline(model, plan or Plan(), Group.world(options.pop("device", "cpu")), schedule, microbatches, **options)


def assert_matches(model, steps, loss=squared, plan=None, schedule="zb-v"):
    """Losses, gradients and buffers after each of `steps`, which are lists of microbatches."""
    whole = copy.deepcopy(model)
    pipeline = cut(model, plan, schedule, max(map(len, steps)))
    for microbatches in steps:
        model.zero_grad()
        whole.zero_grad()
        got = pipeline.run(microbatches, lambda microbatch: loss(model, microbatch))
        dist.all_reduce(got)
        wanted = sum(loss(whole, microbatch) for microbatch in microbatches)
        wanted.backward()
        torch.testing.assert_close(got, wanted.detach())
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        for name in pipeline.ties:
            part = gradients.get(name)
            total = torch.zeros_like(whole.get_parameter(name)) if part is None else part
            dist.all_reduce(total)
            if name in gradients:
                gradients[name] = total
        torch.testing.assert_close(gradients, {name: whole.get_parameter(name).grad for name in gradients})
        for name, wanted_buffer in whole.named_buffers(remove_duplicate=False):
            if pipeline.modules.get(name.rpartition(".")[0]):
                torch.testing.assert_close(model.get_buffer(name), wanted_buffer)
    return pipeline


def assert_trains_alike(model, steps, loss=own_loss, **options):
    """Losses and weights through `parallelize`, with bit-equal ties."""
    whole = copy.deepcopy(model)
    trainer = rw.parallelize(model, rw.init(rw.Layout(pp=dist.get_world_size())), optimizer=SGD, **options)
    losses = [trainer.step(batch).loss for batch in steps]
    trainer.audit()
    weights = trainer.full_state_dict()
    if dist.get_rank() == 0:
        optimizer = SGD(whole.parameters())
        for got, batch in zip(losses, steps, strict=True):
            wanted = loss(whole, batch)
            wanted.backward()
            optimizer.step()
            optimizer.zero_grad()
            assert abs(got - wanted.item()) < 1e-5
        assert_same_weights(weights, whole.state_dict())
    return trainer
