"""Adapters and new heads on meta models, merged exports, saves that refer to their base, and the user's metrics."""

import json
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM

import rankwise as rw
from rankwise.errors import CheckpointError
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.5)


def on_meta(base, auto_class=AutoModelForCausalLM, **config):
    with torch.device("meta"):
        return auto_class.from_config(transformers.AutoConfig.from_pretrained(base, **config))


def with_lora(model, **config):
    with warnings.catch_warnings(action="ignore"):
        return peft.get_peft_model(model, peft.LoraConfig(r=4, **{"target_modules": "all-linear"} | config))


def train_meta_adapter(folder, layout, config, settings):
    model = with_lora(on_meta(folder / "base"), **config)
    trainer = rw.parallelize(
        model, rw.init(rw.Layout(**layout), device="cpu"), SGD, weights=folder / "base", **settings
    )
    trainer.export(folder / "first")
    for batch in batches(2):
        trainer.step(share(batch, trainer.data_rank, trainer.data_size))
    trainer.export(folder / "adapter")
    trainer.export(folder / "merged", merge=True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("layout", "config", "settings"),
    [
        (dict(tp=2, pp=2), {}, dict(microbatches=2)),
        (dict(cp=2, dp=2), {}, dict(zero=1)),
        (dict(dp=4), dict(use_dora=True, modules_to_save=["lm_head"]), dict(zero=3)),
        (dict(dp=4), dict(target_modules=["q_proj", "lm_head"]), dict(zero=1, precision="bf16")),
    ],
)
def test_an_adapter_on_a_meta_model_trains_and_merges_as_in_peft(ranks, tmp_path, layout, config, settings):
    tiny_model().save_pretrained(tmp_path / "base")
    ranks.run(4, train_meta_adapter, tmp_path, layout, config, settings)

    def opened(name):
        base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
        return peft.PeftModel.from_pretrained(base, tmp_path / name, is_trainable=True)

    ids, wanted, got = batches(1)[0]["input_ids"], opened("first"), opened("adapter")
    torch.testing.assert_close(wanted(ids).logits, tiny_model()(ids).logits)
    assert not torch.allclose(got(ids).logits, wanted(ids).logits, atol=1e-2)
    if "precision" not in settings:
        train_in_one_process(wanted, batches(2), SGD)
        assert_same_weights(got.state_dict(), wanted.state_dict())
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(ids).logits, got(ids).logits, atol=2e-5, rtol=0)


def new_head(base):
    model = on_meta(base, transformers.AutoModelForSequenceClassification, num_labels=3, pad_token_id=0)
    torch.manual_seed(torch.distributed.get_rank())
    with pytest.warns(UserWarning, match="score.weight"):
        trainer = rw.parallelize(model, rw.init(rw.Layout(dp=2), device="cpu"), SGD, weights=base)
    trainer.audit()
    return trainer.full_state_dict()


def test_a_new_head_on_a_meta_model_is_initialised(ranks, tmp_path):
    tiny_model().save_pretrained(tmp_path)
    state = ranks.run(2, new_head, tmp_path)[0]
    assert 0.05 < state.pop("score.weight").std() < 0.2
    assert_same_weights(state, {f"model.{key}": it for key, it in tiny_model().model.state_dict().items()}, 0)


def save_and_load(folder):
    def make(base, layout, **settings):
        model = with_lora(AutoModelForCausalLM.from_pretrained(folder / base))
        return rw.parallelize(model, rw.init(layout, device="cpu"), torch.optim.AdamW, **settings)

    first = make("base", rw.Layout(tp=2))
    first.step(batches(1)[0])
    first.save(folder / "saves")
    with torch.no_grad():
        first.model.base_model.model.model.norm.weight.mul_(2)
    first.save(folder / "saves")
    second = make("moved", rw.Layout(dp=2), zero=3)
    second.load(folder / "saves")
    with pytest.raises(CheckpointError, match=r"other now has another .*layers\.1\.mlp\.up_proj"):
        make("other", rw.Layout(pp=2)).load(folder / "saves")
    return first.full_state_dict(), second.full_state_dict()


def test_a_save_refers_to_the_frozen_weights_that_the_base_still_holds(ranks, tmp_path):
    base = tiny_model()
    base.save_pretrained(tmp_path / "base")
    base.save_pretrained(tmp_path / "moved", max_shard_size="50kB")
    base.model.layers[1].mlp.up_proj.weight.detach()[-1, -1] += 1e-6
    base.save_pretrained(tmp_path / "other")
    assert_same_weights(*ranks.run(2, save_and_load, tmp_path)[0], 0)
    for number, edited in ((1, []), (2, ["model/base_model.model.model.norm.weight"])):
        stored = json.loads((tmp_path / f"saves/save-00000{number}/manifest.json").read_text())["tensors"]
        assert [name for name in stored if name.endswith("weight") and "lora_" not in name] == edited


def top_tokens(output, batch):
    best = output.logits.argmax(-1)
    return {"rows": len(best), "sum": output.logits.sum(), "histogram": best.flatten().bincount(minlength=61)}


def evaluate_with_metrics(layout, settings):
    trainer = rw.parallelize(tiny_model(), rw.init(rw.Layout(**layout), device="cpu"), SGD, **settings)
    return trainer.evaluate(share(batches(1, size=6)[0], trainer.data_rank, trainer.data_size), top_tokens)


@pytest.mark.parametrize(("layout", "zero"), [(dict(tp=2, pp=2), 0), (dict(dp=4), 3), (dict(cp=2, dp=2), 0)])
def test_evaluate_sums_the_users_metrics_over_the_global_batch(ranks, layout, zero):
    batch = batches(1, size=6)[0]
    output = tiny_model()(**batch)
    wanted = top_tokens(output, batch)
    for result in ranks.run(4, evaluate_with_metrics, layout, dict(microbatches=2, zero=zero)):
        assert result.loss == pytest.approx(output.loss.item()) and result.metrics["rows"] == 6
        assert result.metrics["sum"] == pytest.approx(wanted["sum"].item(), abs=1e-3)
        assert result.metrics["histogram"].tolist() == wanted["histogram"].tolist()
