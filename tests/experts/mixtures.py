"""Tiny mixtures of experts, between them with every layout of stacked weights."""

import torch
import transformers

from tests.models import VOCABULARY

_FAMILIES = {
    "qwen2_moe": lambda experts: dict(
        num_experts=experts, moe_intermediate_size=16, shared_expert_intermediate_size=24
    ),
    "mixtral": lambda experts: dict(num_local_experts=experts),
    "gpt_oss": lambda experts: dict(num_local_experts=experts, sliding_window=4),
}


def mixture(family="qwen2_moe", experts=5, layers=2, seed=0, **overrides):
    sizes = dict(hidden_size=32, intermediate_size=16, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    sizes |= dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=None, initializer_range=0.1)
    sizes |= dict(num_hidden_layers=layers, num_experts_per_tok=2, **_FAMILIES[family](experts))
    torch.manual_seed(seed)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | overrides)
    )
    for name, parameter in model.named_parameters():
        if name.endswith("proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model
