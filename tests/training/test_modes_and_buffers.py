"""Dropout modes, and buffers that training changes."""

import math

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rankwise as rw
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process
from tests.training.test_trainer import SGD, make, own


def with_dropout():
    return tiny_model("gpt2", layers=2, resid_pdrop=0.5)


def one_block_in_evaluation_mode():
    model = with_dropout()
    model.transformer.h[0].eval()
    return model


def adapted():
    lora = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(with_dropout().eval(), lora)


def first_losses():
    losses = []
    for model in (with_dropout().eval(), adapted(), one_block_in_evaluation_mode()):
        trainer = make(model, {})
        torch.manual_seed(1)
        losses.append(trainer.step(batches()[0]).loss)
    return losses


def test_a_model_in_evaluation_mode_trains_with_dropout_but_a_submodule_does_not(ranks):
    wanted = []
    for model in (with_dropout(), adapted().train(), one_block_in_evaluation_mode()):
        torch.manual_seed(1)
        wanted.append(train_in_one_process(model, batches(1), SGD)[0][0])
    assert ranks.run(1, first_losses)[0] == pytest.approx(wanted)


class Centre(nn.Module):
    """Training reads its buffer, which it also replaces by one whose size depends on the data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1, 8))

    def forward(self, x):
        if self.training:
            self.seen = torch.cat([self.seen, x.detach()[x[:, 0] > 0]])
        return x - self.seen.mean(0)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), Centre(), nn.Linear(8, 4))


def rows(step):
    return {"x": torch.randn(16, 4, generator=torch.Generator().manual_seed(step))}


def loss_of(output, batch):
    return F.mse_loss(output, batch["x"])


def train_and_resume(path):
    unbroken, resumed = (make(network(), dict(dp=2), plan=rw.Plan(loss=loss_of)) for _ in range(2))
    for step in range(2):
        unbroken.step(own(unbroken, rows(step)))
    unbroken.save(path)
    resumed.load(path)
    for trainer in (unbroken, resumed):
        trainer.step(own(trainer, rows(2)))
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict(), tolerance=0)
    return unbroken.model.state_dict(), unbroken.evaluate(own(unbroken, rows(9))).loss


def test_buffers_follow_the_first_rank_as_under_ddp(ranks, tmp_path):
    model = network()
    for step in range(3):
        start = {name: buffer.clone() for name, buffer in model.named_buffers()}
        for rank in (1, 0):
            for name, buffer in start.items():
                path, _, key = name.rpartition(".")
                setattr(model.get_submodule(path), key, buffer.clone())
            batch = share(rows(step), rank, 2)
            (loss_of(model(batch["x"]), batch) / 2).backward()
        SGD(model.parameters()).step()
        model.zero_grad()
    for state, loss in ranks.run(2, train_and_resume, tmp_path):
        assert_same_weights(state, model.state_dict())
        assert loss == pytest.approx(loss_of(model.eval()(rows(9)["x"]), rows(9)).item())


def skip_a_step():
    for layout, settings in [(dict(dp=2), {}), (dict(dp=2), dict(zero=3)), (dict(pp=2), dict(microbatches=2))]:
        plan = rw.Plan(blocks="", loss=loss_of)
        trainer = make(network(), layout, plan=plan, **settings)
        trainer.step(own(trainer, rows(0)))
        before, poisoned = trainer.full_state_dict(), rows(1)
        poisoned["x"][0, 0] = torch.nan
        with pytest.warns(match="skipped"):
            assert trainer.step(own(trainer, poisoned)).skipped
        assert_same_weights(trainer.full_state_dict(), before, tolerance=0)
        assert not trainer.step(own(trainer, rows(2))).skipped
        assert math.isfinite(trainer.evaluate(own(trainer, rows(3))).loss)


def test_a_skipped_step_rolls_back_buffers(ranks):
    ranks.run(2, skip_a_step)
