"""transformers models on our attention equal their own, and keep their own wherever ours would differ."""

import copy
import json

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

import rankwise as rw
from benchmarks.tiny_configs import tiny_model as tiny_architecture
from rankwise.hf import attention as registration
from rankwise.hf.attention_masks import LazyMask
from tests.models import VOCABULARY, tiny_model

IDS = torch.randint(3, VOCABULARY, (2, 40), generator=torch.Generator().manual_seed(0))
INDEX = torch.arange(40)
INPUTS = {
    "plain": {},
    "padded": {"attention_mask": (torch.tensor([[40], [37]]) > INDEX) & (INDEX != 5)},
    "packed": {"position_ids": torch.stack([INDEX % 17, INDEX % 31])},
}


@pytest.fixture
def calls(monkeypatch):
    """The options of each call of our operator."""
    made, operator = [], registration.attention
    monkeypatch.setattr(registration, "attention", lambda *a, **k: made.append(k) or operator(*a, **k))
    monkeypatch.setattr(registration, "_MIN_MULTIPLICATIONS", 0)
    return made


def eager(family="llama", **settings):
    return tiny_model(family, layers=2, attn_implementation="eager", **settings)


def assert_equals_its_own(model, **inputs):
    outputs = []
    for each in (model, rw.optimize(copy.deepcopy(model))):
        each.zero_grad()
        output = each(IDS, labels=IDS, use_cache=False, **inputs)
        output.loss.backward()
        outputs.append((output.logits, output.attentions, [weight.grad for weight in each.parameters()]))
    torch.testing.assert_close(*outputs, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(
    "build",
    [
        lambda: tiny_model("gpt2", layers=2),
        lambda: eager("gemma2", sliding_window=7, attn_logit_softcapping=0.5),
        lambda: tiny_architecture("gpt_oss", sliding_window=7),
        lambda: tiny_architecture("llama4_text", attention_chunk_size=7),
    ],
    ids=["sdpa", "window and cap", "sinks", "chunks"],
)
def test_a_model_equals_its_own_attention_with_no_dense_mask(build, calls, monkeypatch):
    built, dense = [], LazyMask.dense
    monkeypatch.setattr(LazyMask, "dense", lambda mask: built.append(mask.shape[2]) or dense(mask))
    model = build()
    for inputs in INPUTS.values():
        assert_equals_its_own(model, **inputs)
    assert len(calls) == len(INPUTS) * model.config.num_hidden_layers and 40 not in built


@pytest.mark.parametrize(
    "inputs",
    [
        {"output_attentions": True},
        {"attention_mask": torch.randn(2, 1, 40, 40, generator=torch.Generator().manual_seed(0))},
        {"attention_mask": (INDEX > 3).expand(2, -1)},
    ],
    ids=["weights", "bias", "queries that see nothing"],
)
def test_what_we_do_not_compute_falls_back(inputs, calls):
    assert_equals_its_own(eager(), **inputs)
    assert not calls


def test_code_that_branches_on_the_name_sees_its_own():
    assert_equals_its_own(tiny_architecture("deepseek_v32"))


def test_another_attention_function_is_kept(calls, monkeypatch):
    stock = modeling_llama.eager_attention_forward
    monkeypatch.setattr(
        modeling_llama, "eager_attention_forward", lambda layer, query, *a, **k: stock(layer, query.tanh(), *a, **k)
    )
    assert_equals_its_own(eager())
    assert not calls


def test_a_mask_that_is_edited_in_place_is_obeyed(calls):
    def hide_a_key(_module, _args, kwargs):
        kwargs["attention_mask"][..., 3] = -1e30

    model = eager()
    model.model.layers[0].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_equals_its_own(model, **INPUTS["padded"])
    assert not calls


def test_a_hook_on_eager_attention_still_gets_the_weights():
    model, seen = rw.optimize(eager()), []
    model.model.layers[0].self_attn.register_forward_hook(lambda _module, _args, out: seen.append(out[1].shape))
    model(IDS)
    assert seen == [(2, 4, 40, 40)]


def test_recomputation_and_autocast(calls):
    model = tiny_model(layers=2)
    model.gradient_checkpointing_enable()
    assert_equals_its_own(model, **INPUTS["packed"])
    assert len(calls) == 4
    with torch.autocast("cpu", torch.bfloat16):
        losses = [each(IDS, labels=IDS).loss for each in (model, rw.optimize(copy.deepcopy(model)))]
    torch.testing.assert_close(*losses, atol=0.02, rtol=0)


def test_generation_with_a_cache(calls):
    model, options = tiny_model(layers=2).eval(), {"max_new_tokens": 3, "attention_mask": (INDEX > 2).expand(2, -1)}
    wanted = model.generate(IDS, **options)
    assert torch.equal(rw.optimize(model).generate(IDS, **options), wanted) and len(calls) == 2


def test_the_config_keeps_its_own_implementation(calls, tmp_path):
    model = tiny_model(layers=1)
    sibling = transformers.LlamaForCausalLM(rw.optimize(rw.optimize(model)).config)
    with pytest.raises(IndexError):
        model(IDS + VOCABULARY)
    sibling(IDS)
    assert not calls and model.config._attn_implementation == "sdpa"
    model.save_pretrained(tmp_path)
    assert "rankwise" not in json.dumps(json.loads((tmp_path / "config.json").read_text()))
