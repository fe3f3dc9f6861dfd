import math
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import rankwise as rw
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.1)


def make(model, layout, optimizer=SGD, **settings):
    return rw.parallelize(
        model, rw.init(rw.Layout(**layout | {"dp": layout.get("dp", 1)}), device="cpu"), optimizer, **settings
    )


def own(trainer, batch):
    return share(batch, trainer.mesh.rank("dp"), trainer.mesh.size("dp"))


def three_rows():
    (batch,) = batches(1, size=3)
    batch["labels"] = batch["input_ids"].masked_fill(torch.arange(9) >= torch.tensor([[8], [2], [0]]), -100)
    return batch


def train_three_rows():
    trainer = make(tiny_model(), dict(dp=3), microbatches=2)
    return trainer.step(own(trainer, three_rows())), trainer.full_state_dict()


def test_the_loss_is_the_global_token_mean(ranks):
    (result, weights), *_ = ranks.run(3, train_three_rows)
    reference = tiny_model()
    assert [(result.loss, result.grad_norm)] == [pytest.approx(train_in_one_process(reference, [three_rows()], SGD)[0])]
    assert result.tokens == 7 + 1 + 0
    assert_same_weights(weights, reference.state_dict())


def step_on_other_rows(layout):
    trainer = make(tiny_model(), layout, schedule="1f1b")
    before, batch = trainer.full_state_dict(), own(trainer, batches()[0])
    if dist.get_rank() == 3:
        batch = {key: rows.flip(0) for key, rows in batch.items()}
    with pytest.raises(rw.InputError, match=r"rank 2 and rank 3 .* different batches"):
        trainer.step(batch)
    assert_same_weights(trainer.full_state_dict(), before, tolerance=0)


@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_peers_with_different_batches_are_named(ranks, axis):
    ranks.run(4, step_on_other_rows, {axis: 2, "dp": 2})


def evaluate(layout, zero):
    trainer = make(tiny_model("gpt2", resid_pdrop=0.5), layout, zero=zero, microbatches=2)
    loss = trainer.evaluate(own(trainer, batches()[0])).loss
    assert trainer.model.training
    return loss


def test_evaluation_has_no_dropout(ranks):
    wanted = tiny_model("gpt2")(**batches()[0]).loss.item()
    assert ranks.run(4, evaluate, dict(dp=2, pp=2), 3) == pytest.approx([wanted] * 4)


def poison_one_shard():
    trainer = make(tiny_model(), dict(dp=2, pp=2), torch.optim.AdamW, zero=1, microbatches=2)
    batch = own(trainer, batches()[0])
    trainer.step(batch)

    def state():
        return trainer.full_state_dict(), [
            {k: v.clone() for k, v in s.items()} for s in trainer.optimizer.state.values()
        ]

    before = state()
    if dist.get_rank() == 3:
        trainer.pipeline.blocks[0].input_layernorm.weight.register_hook(lambda grad: grad + torch.inf)
    with pytest.warns(RuntimeWarning, match="Step 2 was skipped"):
        assert trainer.step(batch).skipped
    with pytest.raises(rw.TrainingError, match="in a row"), warnings.catch_warnings(action="ignore"):
        for _ in range(20):
            trainer.step(batch)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)


def test_all_ranks_skip_a_non_finite_step_and_stop_when_it_repeats(ranks):
    ranks.run(4, poison_one_shard)


def nudge(layout, zero, name, victim, path):
    torch.manual_seed(dist.get_rank())
    model = tiny_model("gpt2", seed=dist.get_rank(), resid_pdrop=0.1, attn_pdrop=0.1, embd_pdrop=0.1)
    trainer = make(model, layout, zero=zero, audit_every=1, schedule="1f1b")
    for batch in batches(3):
        torch.rand(dist.get_rank())
        trainer.step(own(trainer, batch))
    if dist.get_rank() == victim:
        model.get_parameter(name).detach().view(-1).view(torch.int32)[5] += 1
    with pytest.raises(rw.TrainingError) as caught:
        trainer.save(path)
    return str(caught.value)


@pytest.mark.parametrize(
    ("world", "layout", "zero", "name", "victim", "finding"),
    [
        (2, dict(tp=2), 0, "transformer.ln_f.weight", 1, "rank 0 and rank 1 disagree"),
        (3, dict(tp=3), 0, "transformer.wpe.weight", 2, "rank 2 drifted"),
        (3, dict(dp=3), 1, "transformer.h.1.mlp.c_fc.weight", 1, "rank 1 drifted"),
        (4, dict(dp=2, pp=2), 0, "transformer.wte.weight", 2, "rank 2 drifted"),
    ],
)
def test_one_ulp_of_drift_is_named_at_save(ranks, tmp_path, world, layout, zero, name, victim, finding):
    # On Gloo every rank has its own copy to nudge.
    for message in ranks.run(world, nudge, layout, zero, name, victim, tmp_path, backend="gloo"):
        assert name in message and finding in message
    assert not list(tmp_path.iterdir())


def verify(precision, broken):
    model = tiny_model("gpt2", resid_pdrop=0.3)
    if broken:
        model.transformer.h[1].ln_2.bias.register_hook(lambda grad: grad * 1.01)
    trainer = make(model, dict(tp=2, dp=2), zero=2, microbatches=2, precision=precision)
    before = trainer.full_state_dict()
    try:
        return trainer.verify(own(trainer, batches()[0]))
    except rw.TrainingError as error:
        return str(error)
    finally:
        assert_same_weights(trainer.full_state_dict(), before, tolerance=0)


def test_verify_passes_a_right_layout_and_names_a_wrong_gradient(ranks):
    assert 0 < ranks.run(4, verify, "fp32", False)[3] < 1e-4
    assert 1e-4 < ranks.run(4, verify, "bf16", False)[3] < 0.1
    assert all("transformer.h.1.ln_2.bias" in message for message in ranks.run(4, verify, "fp32", True))


def verify_experts():
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=61, **sizes))
    return make(model, {}).verify(batches()[0])


def test_verify_takes_a_model_whose_auxiliary_loss_is_off(ranks):
    assert ranks.run(1, verify_experts)[0] < 1e-4


def edit_between_steps(zero):
    model = tiny_model(layers=1)
    trainer = make(model, dict(dp=2), partial(torch.optim.SGD, lr=0.0), zero=zero, precision="bf16")
    model.model.norm.weight.data.mul_(2)
    trainer.step(own(trainer, batches()[0]))
    model.model.norm.weight.data.mul_(3)
    return trainer.full_state_dict()


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_edits_between_steps_reach_the_masters_once(ranks, zero):
    wanted = tiny_model(layers=1).state_dict() | {"model.norm.weight": torch.full((32,), 6.0)}
    assert_same_weights(ranks.run(2, edit_between_steps, zero)[0], wanted, tolerance=0)


class OwnNames(nn.Embedding):
    def forward(self, tokens, attention_mask=None):
        return super().forward(tokens) * attention_mask[..., None]


def masked_out_loss():
    batch = batches()[0]
    return make(OwnNames(61, 61), {}).step(batch | {"attention_mask": torch.zeros_like(batch["labels"])}).loss


def test_a_model_may_have_its_own_name_for_input_ids(ranks):
    assert ranks.run(1, masked_out_loss) == [pytest.approx(math.log(61))]


def regressor():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.Linear(8, 2))


def regression_batch():
    generator = torch.Generator().manual_seed(0)
    return {"features": torch.randn(7, 5, generator=generator), "labels": torch.randn(7, 2, generator=generator)}


def regress():
    plan = rw.Plan(loss=lambda output, batch: nn.functional.mse_loss(output, batch["labels"]))
    trainer = make(regressor(), dict(dp=2, pp=2), plan=plan, zero=1, microbatches=3)
    assert trainer.verify(own(trainer, regression_batch()), regressor) < 1e-4
    trainer.step(own(trainer, regression_batch()))
    return trainer.full_state_dict()


def test_any_module_trains_with_its_own_loss(ranks):
    reference, batch = regressor(), regression_batch()
    nn.functional.mse_loss(reference(batch["features"]), batch["labels"]).backward()
    SGD(reference.parameters()).step()
    assert_same_weights(ranks.run(4, regress)[0], reference.state_dict())


def refusals():
    def refused(match, model=tiny_model, layout=None, **settings):
        with pytest.raises(rw.InputError, match=match):
            make(model(), layout or dict(dp=2), **settings)

    refused("zero=4", zero=4)
    refused("microbatches=0", microbatches=dist.get_rank())
    refused("zero is 0 on rank 0 and 1 on rank 1", zero=dist.get_rank())
    refused("model.layers.1", model=partial(tiny_model, layers=1 + dist.get_rank()))
    refused("dp and pp alone", layout=dict(data=2))
    refused("meta device", model=lambda: tiny_model().to("meta"))
    refused("LBFGS.*zero=0", layout=dict(tp=2), optimizer=torch.optim.LBFGS)
    refused("function of the parameters", optimizer=SGD(regressor().parameters()))
    refused("needs one", scheduler=torch.optim.lr_scheduler.ReduceLROnPlateau)
    refused("which layers", model=regressor, layout=dict(tp=2))
    with pytest.raises(rw.InputError, match="returned no loss"):
        make(tiny_model().model, dict(dp=2)).step(batches()[0])
    with pytest.raises(rw.InputError, match="labels"):
        make(tiny_model(), dict(dp=2)).step({"input_ids": torch.ones(2, 4, dtype=torch.long)})


def test_what_cannot_be_done_is_refused_on_every_rank(ranks):
    ranks.run(2, refusals)
