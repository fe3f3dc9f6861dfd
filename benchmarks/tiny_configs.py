"""A tiny model of any causal-LM architecture in transformers, made by shrinking its default config."""

import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ARCHITECTURES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
VOCABULARY = 131
MAX_PARAMETERS = 20_000_000

_NAMES_BY_SIZE = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    128: "max_position_embeddings n_positions max_seq_len max_target_positions",
    96: "intermediate_size ffn_dim n_inner d_ff dff d_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size "
    "intermediate_size_mlp dense_intermediate_size dim_ff feed_forward_size",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size attention_hidden_size hidden_size_global",
    48: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size share_expert_dim",
    32: "q_lora_rank kv_lora_rank o_lora_rank",
    16: "head_dim d_head dim_head v_head_dim kv_channels global_head_dim swa_head_dim linear_key_head_dim "
    "linear_value_head_dim index_head_dim hidden_size_per_layer_input linear_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim state_size mamba_d_state ssm_state_size mamba_chunk_size "
    "chunk_size laurel_rank",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_attention_heads n_head n_heads "
    "num_heads attention_heads decoder_attention_heads encoder_attention_heads num_local_experts num_experts "
    "n_routed_experts moe_num_experts linear_num_value_heads index_n_heads swa_num_attention_heads linear_num_heads",
    2: "num_key_value_heads num_kv_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k moe_top_k "
    "num_experts_per_token layer_group_size attn_layer_period depth swa_num_key_value_heads top_k_experts",
    1: "n_group topk_group first_k_dense_replace n_groups num_expert_group attn_layer_offset",
    0: "num_kv_shared_layers num_nextn_predict_layers",
}
_SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
_NEEDED_WHERE_NONE = ("num_key_value_heads", "head_dim", "num_experts_per_tok", "n_routed_experts", "vocab_size")
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "patch_in_forward": False},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "clip_qkv": 8.0, "kv_n_heads": 2}},
    "dots3_note_text": {"layer_types": ["indexed_attention"] * 4, "head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "kimi_linear": _HYBRID,
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "longcat_flash": {"head_dim": 8},
    "mamba2": {"num_heads": 8},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 4, "local_attn_chunk_length": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def _tiny_settings(config_class, default):
    settings = {}
    for field in dataclasses.fields(config_class):
        name, value = field.name, field.default
        if name in config_class.sub_configs:
            if (inner := getattr(default, name, None)) is not None:
                settings[name] = tiny_config(type(inner))
        elif name in _SIZES and (type(value) is int or (value is None and name in _NEEDED_WHERE_NONE)):
            settings[name] = _SIZES[name]
        elif isinstance(value, float) and any(word in name for word in ("dropout", "drop", "jitter")):
            settings[name] = 0.0
        elif name.endswith(("_token_id", "_token_index")) and value is not None:
            settings[name] = 1 if name.startswith(("pad", "bos", "eos", "decoder")) else VOCABULARY - 1
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:  # latent attention has no groups, and derives its own head width
        settings |= {"num_key_value_heads": settings.get("num_attention_heads")}
        settings.pop("head_dim", None)
    return settings


def tiny_config(config_class, **changes):
    overrides = _OVERRIDES.get(config_class.model_type, {}) | changes
    default = config_class() if config_class.sub_configs else None
    return config_class(**_tiny_settings(config_class, default) | overrides)


def tiny_model(architecture, **changes):
    """Seeded, in fp32, without dropout, and with no weight left at zero or one, where it could hide a fault."""
    config = tiny_config(transformers.CONFIG_MAPPING[architecture], **changes)
    with torch.device("meta"):
        count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"the shrunken config still has {count} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point():
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
        # Gemma 4 leaves the scaling of scores to its norms. Near 1, they saturate the softmax, and then merely
        # rounding the weights to bf16 moves the gradient by a fifth.
        for layer in model.modules():
            weight = getattr(getattr(layer, "k_norm", None), "weight", None)
            if weight is not None and getattr(layer, "scaling", None) == 1:
                weight.mul_(weight.shape[-1] ** -0.5)
    return model.train()
