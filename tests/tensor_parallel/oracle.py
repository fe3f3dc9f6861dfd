"""Compare a split model's loss and gradients with the same model's, whole."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F

from rankwise.tensor_parallel import split_model
from rankwise.training.hf.blocks import find_blocks
from rankwise.training.hf.tensor_plan import plan_for
from tests.models import batches


def shifted(labels):
    return F.pad(labels[:, 1:], (0, 1), value=-100)


def plain_loss(output, targets):
    logits = output if isinstance(output, torch.Tensor) else output.logits
    return F.cross_entropy(logits.flatten(0, -2).float(), targets.flatten(), reduction="sum")


def split_here(model, plan=None):
    group = dist.group.WORLD if dist.is_initialized() else None
    return split_model(model, plan or plan_for(model, find_blocks(model), group.size() if group else 1), group)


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


def assert_matches_whole(model, plan=None):
    """Split `model` over the default group, if there is one, and return the split."""
    whole = copy.deepcopy(perturb(model))
    batch = batches(1, size=4)[0]
    ids, targets = batch["input_ids"], shifted(batch["labels"])
    wanted = plain_loss(whole(ids), targets)
    (wanted / 16).backward()
    split = split_here(model, plan)
    loss = split.token_loss(lambda: model(ids), targets)
    (loss / 16).backward()
    torch.testing.assert_close(loss, wanted)
    assert_same_gradients(model, split, whole)
    return split
