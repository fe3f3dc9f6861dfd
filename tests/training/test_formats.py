"""Every released checkpoint format keeps opening. Each folder in formats/ was written once by `write`, at 2 ranks."""

from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.optim.lr_scheduler import StepLR

import rankwise as rw
from rankwise.checkpoint.folder import FORMAT_VERSION
from tests.models import assert_same_weights

FORMATS = Path(__file__).with_name("formats")
BATCH = {"input": torch.linspace(-1, 2, 12).view(4, 3), "labels": torch.linspace(1, 0, 12).view(4, 3)}


def make(version, base):
    """Version 2 is of an adapter, whose frozen base is written to the file `base`."""
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    model[2].weight = model[0].weight
    for parameter in model.parameters():
        parameter.detach().view(-1).copy_(torch.arange(parameter.numel()).sin())
    if version == 2:
        base = f"{base}-{torch.distributed.get_rank()}"
        save_file({key: tensor.round(decimals=2) for key, tensor in model.state_dict().items()}, base)
        torch.manual_seed(0)
        model = peft.get_peft_model(model.to("meta"), peft.LoraConfig(r=2, target_modules=["0"]))
    plan = rw.Plan(loss=lambda output, batch: nn.functional.mse_loss(output, batch["labels"]))
    optimizer, decay = partial(torch.optim.AdamW, lr=0.1), partial(StepLR, step_size=3)
    mesh, weights = rw.init(rw.Layout(dp=-1), device="cpu"), base if version == 2 else None
    return rw.parallelize(model, mesh, optimizer, zero=1, plan=plan, scheduler=decay, weights=weights)


def train_to(trainer, steps):
    while trainer.steps < steps:
        trainer.step(BATCH)
    return trainer.full_state_dict()


def write():
    trainer = make(FORMAT_VERSION, "/tmp/base")
    train_to(trainer, 2)
    trainer.save(FORMATS / f"version-{FORMAT_VERSION}", extra={"rows": 8})


def resume(version, base):
    trainer = make(version, base)
    assert trainer.load(FORMATS / f"version-{version}") == {"rows": 8} and trainer.steps == 2
    return train_to(trainer, 5), train_to(make(version, base), 5)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_old_checkpoint_continues_like_an_unbroken_run(ranks, tmp_path, version, world):
    assert_same_weights(*ranks.run(world, resume, version, tmp_path / "base")[0])
