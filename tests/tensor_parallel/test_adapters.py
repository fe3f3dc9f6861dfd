"""PEFT's adapters, as a user would train them."""

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from benchmarks import tiny_configs
from tests.models import batches, tiny_model
from tests.tensor_parallel.oracle import SGD, assert_trains_as_one_process, replicas_after_training

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EXPERTS = dict(target_modules=["q_proj"], target_parameters=["experts.gate_up_proj", "experts.down_proj"])


def _train_lora(family, options):
    model = tiny_model(family, layers=1, tied=False) if family in ("llama", "gpt2") else tiny_configs.tiny_model(family)
    return assert_trains_as_one_process(peft.get_peft_model(model, peft.LoraConfig(r=2, **options)))


@pytest.mark.parametrize(
    ("world", "family", "options", "most_held"),
    [
        (1, "llama", dict(target_modules=["q_proj", "lm_head"]), 1),
        (3, "llama", dict(target_modules=["q_proj", "v_proj", "o_proj", "lm_head"]), 0.45),
        (2, "llama", dict(modules_to_save=["lm_head", "down_proj"]), 0.85),
        (3, "gpt2", dict(target_modules="all-linear", fan_in_fan_out=True, bias="all"), 0.85),
        (2, "qwen3_moe", EXPERTS, 0.6),
        (2, "gpt_oss", EXPERTS, 0.6),
    ],
)
def test_lora_is_split_with_its_layers(ranks, world, family, options, most_held):
    assert max(ranks.run(world, _train_lora, family, options)) <= most_held


def _train_hooked_expert_lora():
    model = peft.get_peft_model(tiny_configs.tiny_model("qwen3_moe"), peft.LoraConfig(r=2, **EXPERTS))
    model.get_submodule("base_model.model.model.layers.0.self_attn.k_proj").register_forward_hook(lambda *_: None)
    assert_trains_as_one_process(model)


def test_lora_on_experts_passes_the_plan_check_that_a_hook_brings_on(ranks):
    ranks.run(2, _train_hooked_expert_lora)


def _lora_with_dropout():
    config = peft.LoraConfig(r=2, lora_dropout=0.3, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(tiny_model("qwen3", layers=1, num_key_value_heads=1, attention_dropout=0.2), config)


def test_replicated_factors_never_drift(ranks):
    torch.testing.assert_close(*ranks.run(2, replicas_after_training, _lora_with_dropout), rtol=0, atol=0)


def _masks():
    model, masks = _lora_with_dropout(), {}
    for name in ("gate_proj", "up_proj", "down_proj"):
        dropout = model.get_submodule(f"base_model.model.model.layers.0.mlp.{name}.lora_dropout.default")
        dropout.register_forward_hook(lambda _, __, output, name=name: masks.update({name: (output == 0).tolist()}))
    torch.manual_seed(dist.get_rank())
    rw.parallelize(model, rw.init(rw.Layout(tp=2)), SGD).step(batches(1)[0])
    return masks


def test_dropout_of_a_replicated_input_is_equal_and_of_a_split_one_is_not(ranks):
    first, second = ranks.run(2, _masks)
    assert first["gate_proj"] == second["gate_proj"] != first["up_proj"] == second["up_proj"]
    assert first["down_proj"] != second["down_proj"]


def _refuse_other_adapters():
    mesh, task = rw.init(rw.Layout(tp=2)), dict(task_type="CAUSAL_LM")
    for config, message in [
        (peft.LoraConfig(use_dora=True), "q_proj.*DoRA"),
        (peft.IA3Config(**task), "k_proj.*ia3.*not plain LoRA"),
        (peft.AdaLoraConfig(total_step=9), "q_proj.*adalora.*not plain LoRA"),
        (peft.PrefixTuningConfig(num_virtual_tokens=2, **task), "prefix tuning"),
    ]:
        with pytest.raises(rw.UnsupportedError, match=message):
            rw.parallelize(peft.get_peft_model(tiny_model(layers=1), config), mesh, SGD)


def test_other_adapters_are_refused_by_name(ranks):
    ranks.run(2, _refuse_other_adapters)
