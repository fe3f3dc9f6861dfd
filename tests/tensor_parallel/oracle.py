"""Compare a split model's loss and gradients with the same model's, whole."""

import copy
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

import rankwise as rw
from rankwise.distributed.group import Group
from rankwise.hf.blocks import find_blocks
from rankwise.hf.models import HF_LAYERS
from rankwise.hf.tensor_plan import plan_for
from rankwise.parallel.tensor import split_model
from tests.models import assert_same_weights, batches, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.1)


def shifted(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def plain_loss(output, targets):
    logits = output if isinstance(output, torch.Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def split_here(model, plan=None):
    group = dist.group.WORLD if dist.is_initialized() else None
    return split_model(
        model, plan or plan_for(model, find_blocks(model), group.size() if group else 1), Group(group), HF_LAYERS
    )


def perturb(model):
    """Zero biases and unit norms would hide a bias that is added twice."""
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=0.03)
    return model


def assert_same_gradients(model, split, whole, tolerance=1e-5):
    for (name, parameter), original in zip(model.named_parameters(), whole.parameters(), strict=True):
        wanted = None if original.grad is None else split.shards[name].take(original.grad)
        torch.testing.assert_close(
            parameter.grad, wanted, atol=tolerance, rtol=tolerance, msg=lambda text, name=name: f"{name}: {text}"
        )


def token_loss(split, run_model, targets, scale=1.0):
    with split.token_loss.deferring_head():
        output = run_model()
    return split.token_loss.of(output, targets, scale)


def assert_matches_whole(model, plan=None):
    """Split `model` over the default group, if there is one, and return the split."""
    whole = copy.deepcopy(perturb(model))
    batch = batches(1, size=4)[0]
    ids, targets = batch["input_ids"], shifted(batch["labels"])
    wanted = plain_loss(whole(ids), targets)
    (wanted / 16).backward()
    split = split_here(model, plan)
    loss = token_loss(split, lambda: model(ids), targets)
    (loss / 16).backward()
    torch.testing.assert_close(loss, wanted)
    assert_same_gradients(model, split, whole)
    return split


def assert_trains_as_one_process(model, **settings):
    """Through `parallelize`, with every rank on the tp axis and clipping active. Returns the share of weights held."""
    whole, steps = copy.deepcopy(perturb(model)), batches(2, size=4)
    wanted = train_in_one_process(whole, steps, SGD, clip=0.01)
    trainer = rw.parallelize(model, rw.init(rw.Layout(tp=-1)), SGD, clip=0.01, audit_every=1, **settings)
    results = [trainer.step(batch) for batch in steps]
    torch.testing.assert_close([(result.loss, result.grad_norm) for result in results], wanted, rtol=1e-5, atol=0)
    if weights := trainer.full_state_dict():
        assert_same_weights(weights, whole.state_dict(), tolerance=1e-7)
    return sum(map(torch.numel, model.parameters())) / sum(map(torch.numel, whole.parameters()))


def replicas_after_training(build):
    """The weights that every rank holds whole, after 20 steps between which each rank draws its own random numbers."""
    model = build()
    shapes = {name: weight.shape for name, weight in model.named_parameters() if weight.requires_grad}
    trainer = rw.parallelize(model, rw.init(rw.Layout(tp=-1)), SGD)
    replicas = {name: weight for name, weight in model.named_parameters() if weight.shape == shapes.get(name)}
    before = {name: weight.detach().clone() for name, weight in replicas.items()}
    for batch in batches(20, size=2):
        torch.manual_seed(dist.get_rank())
        trainer.step(batch)
    assert sum(not weight.equal(before[name]) for name, weight in replicas.items()) > 5
    return {name: weight.detach().clone() for name, weight in replicas.items()}
