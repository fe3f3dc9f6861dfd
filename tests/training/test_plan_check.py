"""The first step refuses a tp plan that does not fit the model's code, and changes nothing for one that does."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad

import rankwise as rw
from tests.models import assert_same_weights, batches, tiny_model, train_in_one_process
from tests.training.test_trainer import SGD, make, own

BETWEEN = {
    "elementwise": lambda split, whole: F.gelu(split),
    "softmax": lambda split, whole: split.softmax(-1) * 16,
    "norm": lambda split, whole: F.rms_norm(split, split.shape[-1:]),
    "whole activation": lambda split, whole: split * whole,
}


class Block(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between, self.gate = BETWEEN[between], nn.Linear(8, 1)
        self.mlp = nn.ModuleDict(dict(up=nn.Linear(8, 15), down=nn.Linear(15, 8)))

    def forward(self, x):
        gate = self.gate(x)
        return x + self.mlp.down(self.between(self.mlp.up(x), gate))


class Mlp(Block):
    def __init__(self, between):
        super().__init__(between)
        self.up, self.down = self.mlp.pop("up"), self.mlp.pop("down")

    def forward(self, x):
        gate = self.gate(x)
        return x + self.down(self.between(self.up(x), gate))


def network(between, block=Mlp):
    torch.manual_seed(0)
    return nn.Sequential(block("elementwise"), block(between))


def regression(between, layout, block=Mlp, **settings):
    prefix = "*" if block is Mlp else "*.mlp"
    styles = {f"{prefix}.up": "colwise", f"{prefix}.down": "rowwise"}
    plan = rw.Plan(blocks="", tp=styles, loss=lambda output, batch: F.mse_loss(output, batch["labels"]))
    return make(network(between, block), layout, plan=plan, **settings)


def regression_batch():
    x, labels = torch.randn(2, 8, 8, generator=torch.Generator().manual_seed(0))
    return {"x": x, "labels": labels}


def refuse_and_accept(layout, block, settings):
    batch = regression_batch()
    for between in ("softmax", "norm", "whole activation"):
        trainer = regression(between, layout, block, **settings)
        before = trainer.full_state_dict()
        for _ in range(2):
            with pytest.raises(rw.UnsupportedError, match="plan does not fit"):
                trainer.step(own(trainer, batch))
        assert_same_weights(trainer.full_state_dict(), before, tolerance=0)
    trainer = regression("elementwise", layout, block, **settings)
    trainer.step(own(trainer, batch))
    return trainer.full_state_dict()


@pytest.mark.parametrize(
    ("world", "layout", "block", "settings"),
    [
        (2, dict(tp=2), Block, {}),
        (2, dict(tp=2), Mlp, dict(precision="bf16")),
        (4, dict(tp=2, dp=2), Mlp, dict(zero=3, recompute=True)),
        (4, dict(tp=2, pp=2), Mlp, dict(microbatches=2)),
    ],
)
def test_a_plan_that_mixes_activations_is_refused_on_every_rank(ranks, world, layout, block, settings):
    reference, batch = network("elementwise", block), regression_batch()
    F.mse_loss(reference(batch["x"]), batch["labels"]).backward()
    SGD(reference.parameters()).step()
    weights = ranks.run(world, refuse_and_accept, layout, block, settings)[0]
    assert_same_weights(weights, reference.state_dict(), 2e-3 if "precision" in settings else 1e-5)


def hooked(between):
    model = tiny_model("qwen3", layers=1)
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, split: BETWEEN[between](split, None))
    return model


def train_hooked():
    with pytest.raises(rw.UnsupportedError, match=r"output of model\.layers\.0\.mlp"):
        make(hooked("softmax"), dict(tp=3)).step(batches()[0])
    trainer = make(hooked("elementwise"), dict(tp=3))
    trainer.step(batches()[0])
    return trainer.full_state_dict()


def test_a_hook_inside_a_transformers_models_split_layers_is_checked(ranks):
    reference = hooked("elementwise")
    train_in_one_process(reference, batches(1), SGD)
    assert_same_weights(ranks.run(3, train_hooked)[0], reference.state_dict())


def sample(model):
    return model.eval().generate(torch.ones(1, 2, dtype=torch.long), do_sample=True, max_new_tokens=6).tolist()


def call_directly():
    model = make(tiny_model(layers=1), dict(tp=2)).model
    with pytest.raises(rw.InputError, match="different inputs"):
        model(torch.full((1, 3), dist.get_rank()))
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(rw.UnsupportedError, match="Forward-mode"):
        model.model.layers[0].mlp(forward_ad.make_dual(torch.ones(1, 32), torch.ones(1, 32)))
    torch.manual_seed(dist.get_rank())
    return sample(model)


def test_ranks_with_other_seeds_sample_what_the_first_would_alone(ranks):
    reference = tiny_model(layers=1)
    torch.manual_seed(0)
    wanted = sample(reference)
    assert ranks.run(2, call_directly) == [wanted, wanted]
