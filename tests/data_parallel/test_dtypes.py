"""Under bf16, a transformers model computes in the dtypes that `from_pretrained` gives it."""

import torch
import transformers

import rankwise as rw
from tests.data_parallel.oracle import SGD, seeded, wrap


def ernie():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 8, "vocab_size": 32}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 2}
    config = transformers.Ernie4_5_MoeConfig(**sizes, **heads, moe_num_experts=4, moe_k=2)
    model = transformers.Ernie4_5_MoeForCausalLM(config)
    torch.nn.init.normal_(model.model.layers[1].mlp.gate.weight)
    return model


def dtypes(model):
    return {name: parameter.dtype for name, parameter in model.named_parameters()}


def routers_stay_in_fp32(folder):
    plain = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    assert set(dtypes(plain).values()) == {torch.bfloat16, torch.float32}
    ids = torch.arange(12).view(2, 6)
    for stage in (0, 3):
        model = wrap(seeded(ernie), stage, compute_dtype=torch.bfloat16)
        assert dtypes(model.module) == dtypes(plain)
        assert model(ids).logits.equal(plain(ids).logits)
    trainer = rw.parallelize(seeded(ernie), rw.init(rw.Layout(dp=2)), SGD, zero=1, precision="bf16")
    assert dtypes(trainer.model) == dtypes(plain)
    assert not trainer.step({"input_ids": ids, "labels": ids}).skipped


def test_routers_stay_in_fp32(ranks, tmp_path):
    seeded(ernie).save_pretrained(tmp_path)
    ranks.run(2, routers_stay_in_fp32, tmp_path)
