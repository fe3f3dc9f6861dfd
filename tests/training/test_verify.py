"""`verify` passes what equals plain PyTorch on the whole batch, and fails on a planted fault of each kind."""

from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import rankwise as rw
from rankwise.train.verify.tolerances import mismatches
from tests.models import assert_same_weights, batches, tiny_model
from tests.training.test_trainer import make, own


def fails(trainer, batch, match, **arguments):
    with pytest.raises(rw.TrainingError, match=match):
        trainer.verify(batch, **arguments)


def changed_model():
    """Each change is a closure over the model's own modules or parameters, which a copy would lose."""
    model = tiny_model("gpt2", layers=2, resid_pdrop=0.3, attn_pdrop=0.3)
    norm = model.transformer.h[0].ln_1
    normalise, gain = norm.forward, norm.weight
    norm.forward = lambda hidden: normalise(hidden) * gain
    model.transformer.h[0].register_forward_hook(lambda block, _, hidden: hidden * (2 if block.training else 1))
    return model


def verify_changed_models():
    for layout, settings in [(dict(tp=2), {}), (dict(pp=2), dict(microbatches=2)), (dict(dp=2), dict(zero=3))]:
        trainer = make(changed_model(), layout, recompute=True, **settings)
        batch = own(trainer, batches()[0])
        trainer.model.transformer.h[1].mlp.register_forward_hook(lambda _, __, hidden: hidden * 3)
        before = trainer.full_state_dict()
        assert trainer.verify(batch) < 1e-4
        assert_same_weights(trainer.full_state_dict(), before, tolerance=0)
        assert all(module.training for module in trainer.model.modules())
        trainer.step(batch)
    fails(trainer, batch, "does not match", reference=partial(tiny_model, "gpt2", layers=2))

    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], lora_dropout=0.2, init_lora_weights=False)
    assert make(peft.get_peft_model(tiny_model(layers=1), lora), dict(tp=2)).verify(batches()[0]) < 1e-4


def test_the_reference_keeps_the_users_changes(ranks):
    ranks.run(2, verify_changed_models)


def verify_dropped_term():
    """The planted fault: a step that loses what the user added to the loss."""
    model = tiny_model(layers=1)
    stock = model.loss_function

    def loss_function(logits, **rest):
        is_plain = "forward" not in vars(model.model.layers[0].mlp.up_proj)
        return stock(logits, **rest) + is_plain * logits.square().mean()

    model.loss_function = loss_function
    fails(make(model, {}), batches()[0], "does not match")


def test_a_step_that_drops_a_term_of_the_loss_fails(ranks):
    ranks.run(1, verify_dropped_term)


def verify_uneven_shares():
    rank = dist.get_rank()
    (batch,) = batches(1, size=2 + rank, length=5 + 4 * rank, seed=rank)
    assert make(tiny_model(layers=1), dict(dp=2), microbatches=2).verify(batch) < 1e-4

    def loss(output, batch):
        return (output.sum((1, 2)) * torch.tensor(batch["weights"])).square().mean()

    torch.manual_seed(0)
    trainer = make(nn.Linear(3, 2), dict(dp=2), plan=rw.Plan(loss=loss))
    for length in (4, 4 + rank):
        assert trainer.verify({"x": torch.randn(2 + rank, length, 3), "weights": [1.0, 2.0, 5.0][: 2 + rank]}) < 1e-4


def test_shares_of_other_lengths_and_lists_are_joined(ranks):
    ranks.run(2, verify_uneven_shares)


def verify_scaled_gradients():
    assert 1e-3 < make(tiny_model(layers=1).bfloat16(), dict(tp=2)).verify(batches()[0]) < 0.1
    for scaled, named in [("", "the whole model"), ("0.mlp.up_proj", "up_proj"), ("model.norm", "model.norm")]:
        model = tiny_model(layers=2)
        trainer = make(model, dict(dp=2), precision="bf16")
        batch = own(trainer, batches()[0])
        assert trainer.verify(batch) < 0.1
        for name, parameter in model.named_parameters():
            if scaled in name:
                parameter.register_hook(lambda grad: grad * 1.05)
        fails(trainer, batch, rf"{named}\S* is 1\.0[456]\d times")


def test_in_bf16_a_gradient_that_is_5_percent_too_large_fails(ranks):
    ranks.run(2, verify_scaled_gradients)


def test_in_bf16_outlier_channels_raise_no_alarm_and_hide_no_fault():
    """As in a pretrained model: 4% of noise everywhere, and one channel that holds most of a norm, off by half."""
    torch.manual_seed(0)
    wanted = {str(index): torch.randn(512) for index in range(20)}
    wanted["0"][7] = 200
    got = {name: gradient + 0.04 * torch.randn(512) for name, gradient in wanted.items()}
    got["0"][7] = 100
    assert not mismatches(got, wanted, is_half=True)
    assert "whole model" in mismatches({name: 1.05 * each for name, each in got.items()}, wanted, is_half=True)[0]
    got["3"][:170] = 0
    assert "of 3 is wrong" in mismatches(got, wanted, is_half=True)[0]


def verify_flipped_relus():
    sizes = dict(vocab_size=61, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
    for seed in (6, 23, 85, 106, 120, 126, 197):  # at which bf16 rounds the input of some ReLU across 0
        torch.manual_seed(seed)
        model = transformers.T5ForConditionalGeneration(transformers.T5Config(dropout_rate=0, **sizes))
        ids = batches(1, size=2 << seed % 3, seed=seed)[0]["input_ids"]
        trainer, batch = make(model, {}, precision="bf16"), {"input_ids": ids, "labels": ids[:, :6].contiguous()}
        trainer.verify(batch)
    model.encoder.final_layer_norm.weight.register_hook(lambda grad: grad * 1.5)
    fails(trainer, batch, "does not match")


def test_in_bf16_a_relu_that_rounding_flips_raises_no_alarm(ranks):
    ranks.run(1, verify_flipped_relus)


def preference_loss(output, batch):
    chosen, rejected = output.logits.log_softmax(-1).gather(-1, batch["input_ids"][..., None]).mean((1, 2)).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def verify_paired_rows():
    batch, plan = {"input_ids": batches(size=8)[0]["input_ids"]}, rw.Plan(loss=preference_loss)
    assert make(tiny_model(layers=1), {}, plan=plan).verify(batch) < 1e-4
    for precision in ("fp32", "bf16"):
        fails(make(tiny_model(layers=1), {}, plan=plan, microbatches=2, precision=precision), batch, "pairs rows")


def test_a_loss_that_pairs_rows_fails_in_microbatches(ranks):
    ranks.run(1, verify_paired_rows)


def verify_batch_norm():
    def trainer(**settings):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 4))
        return make(model, {}, plan=rw.Plan(loss=lambda output, batch: F.mse_loss(output, batch["x"])), **settings)

    batch, whole = {"x": torch.randn(8, 4)}, trainer()
    assert whole.verify(batch) < 1e-3
    assert whole.model[1].num_batches_tracked == 0 and not whole.model[1].running_mean.any()
    fails(trainer(microbatches=2), batch, "1 is a batch norm")


def test_batch_norm_is_named_where_the_batch_is_cut(ranks):
    ranks.run(1, verify_batch_norm)


class OwnBalancing(transformers.MixtralForCausalLM):
    """A balancing loss that no step can know of, and so takes over each microbatch."""

    def forward(self, **batch):
        output = super().forward(**batch)
        scores = torch.cat(self.model(batch["input_ids"], output_router_logits=True).router_logits).softmax(-1)
        output["aux_loss"] = (scores * F.one_hot(scores.argmax(-1), 4).float().mean(0)).sum(-1).mean()
        output["loss"] = output.loss + self.router_aux_loss_coef * output.aux_loss
        return output


def verify_balancing():
    def trainer(kind, coefficient, **settings):
        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=8, num_attention_heads=2, num_key_value_heads=2)
        config = transformers.MixtralConfig(vocab_size=61, num_hidden_layers=1, num_local_experts=4, **sizes)
        config.router_aux_loss_coef, config.output_router_logits = coefficient, kind is not OwnBalancing
        plan = rw.Plan(loss=lambda output, batch: output.loss) if kind is OwnBalancing else None
        return make(kind(config), {}, plan=plan, **settings)

    ids = batches()[0]["input_ids"]
    batch = {"input_ids": ids, "labels": ids}
    for precision in ("fp32", "bf16"):
        trainer(transformers.MixtralForCausalLM, 1e-3, microbatches=3, precision=precision).verify(batch)
    assert trainer(OwnBalancing, 1e-6).verify(batch) < 1e-4
    assert trainer(OwnBalancing, 0.0, microbatches=3).verify(batch) < 1e-4
    for precision in ("fp32", "bf16"):
        cut = trainer(OwnBalancing, 1e-6, microbatches=3, precision=precision)
        fails(cut, batch, "balancing loss")
        assert cut.model.router_aux_loss_coef == 1e-6


def test_a_balancing_loss_over_microbatches_fails_however_small(ranks):
    ranks.run(1, verify_balancing)


def verify_what_cannot_be_compared():
    trainer, batch = make(tiny_model(layers=1), dict(tp=2)), batches()[0]
    with pytest.raises(rw.InputError, match="nothing to compare"):
        trainer.verify(batch | {"labels": torch.full_like(batch["labels"], -100)})
    fails(trainer, batch, "ZeroDivisionError", reference=lambda: 1 / 0)
    layer = trainer.model.model.layers[0].mlp.down_proj
    layer.forward = partial(lambda split, hidden: split(hidden), layer.forward)
    with pytest.raises(rw.InputError, match=r"down_proj .* replaced after parallelize"):
        trainer.verify(batch)


def test_what_cannot_be_compared_is_refused_on_every_rank(ranks):
    ranks.run(2, verify_what_cannot_be_compared)
