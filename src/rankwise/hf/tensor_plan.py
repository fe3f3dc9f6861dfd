"""A `Plan` for a transformers model, from its `tp_plan` or, for well-known families without one, its layers' names.

transformers' plans say which layers to split, but not between which heads, and some overlook what lies between the
split layers. A module that we cannot account for in full is split in the way that is right for any module: each layer
gathers its output or scatters its input.
"""

import math
from collections import defaultdict
from dataclasses import replace
from typing import Any, Literal

from torch import nn

from rankwise import _compat
from rankwise.hf.experts import has_experts_interface
from rankwise.hf.models import HF_LAYERS
from rankwise.module_names import join, matches
from rankwise.ops import patch
from rankwise.parallel.tensor.partition import SplitError
from rankwise.parallel.tensor.resolve import GRAD_ALLREDUCE
from rankwise.plan import Heads, Plan, Split

Entries = dict[str, str | Split]

# Families for whose blocks transformers has no plan. Add one only once benchmarks/architectures.py matches it.
_FAMILIES_WITH_USUAL_NAMES = frozenset(
    """bart bigbird_pegasus biogpt bitnet blenderbot blenderbot-small bloom diffllama ergo falcon falcon_h1 gpt2 gpt-sw3
    gpt_bigcode gpt_neo gpt_oss granitemoehybrid hunyuan_v1_dense inkling_text inkling2_text inkling2_loop_text jamba
    marian mbart mllama_text_model moshi mpt mvp opt pegasus persimmon plbart recurrent_gemma stablelm whisper
    xglm""".split()  # noqa: SIM905
)
_USUAL_STYLES = {
    **dict.fromkeys(("q_proj", "k_proj", "v_proj", "c_attn", "query_key_value", "Wqkv"), "colwise"),
    **dict.fromkeys(("gate_proj", "up_proj", "c_fc", "fc1", "dense_h_to_4h"), "colwise"),
    **dict.fromkeys(("o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "dense_4h_to_h"), "rowwise"),
    "input_linear": "packed_colwise",
    "output_linear": "rowwise",
}
_SYNONYMS = {
    "unit_colwise": "colwise",
    "unit_rowwise": "rowwise",
    "colwise_rep": "colwise_gather_output",
    "rowwise_rep": "rowwise_split_input",
}
# The vocabulary is planned without their help, and the rest are right when left whole.
_IGNORED_STYLES = ("embedding_rowwise", "embedding_colwise", "replicate", "local_params")
_STANDALONE = {
    "colwise": "colwise_gather_output",
    "packed_colwise": "colwise_gather_output",
    "colwise_gather_output": "colwise_gather_output",
    "rowwise": "rowwise_split_input",
    "rowwise_split_input": "rowwise_split_input",
}
_KNOWN_STYLES = (*_STANDALONE, GRAD_ALLREDUCE, "mla_kv_a_proj")
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_HEAD_WIDTHS = ("v_head_dim", "head_dim", "head_size")
_SHRINKING: dict[str, Literal["q", "kv", "group"]] = {
    **dict.fromkeys((*_HEAD_COUNTS, "embed_dim", "hidden_size", "split_size"), "q"),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "kv_heads", "kv_dim"), "kv"),
    "num_key_value_groups": "group",
}
# These see all heads at once: through ALiBi slopes made outside the module, a fused layout of their own, or pairs.
_INDIVISIBLE_ATTENTION = ("BloomAttention", "MptAttention", "CodeGenAttention", "DiffLlamaAttention")
# These find the end of their queries from the config, so transformers' plan gathers all of the heads.
_FUSED_BY_CONFIG = ("Phi3Attention", "Phi4MultimodalAttention")


def plan_for(model: nn.Module, blocks: str | None, tp_size: int) -> Plan:
    """Never refuses at `tp_size` 1. The transformers model may be inside a wrapper, such as PEFT's."""
    names = {module: name for name, module in model.named_modules()}
    core: Any = next((module for module in names if hasattr(type(module), "tp_plan")), None)
    if core is None:
        return Plan(blocks=blocks)
    head = names.get(core.get_output_embeddings())
    tp: Entries = {}
    heads: dict[str, Heads] = {}
    if tp_size > 1:
        for module, (entries, counts) in _plan_modules(_styles_by_module(core, tp_size), names, blocks).items():
            tp |= _under(names[module], entries)
            heads |= {names[module]: counts} if counts else {}
        for module, name in names.items():
            if _is_stacked_experts(module) and not name.endswith(".base_layer"):
                tp |= _under(name, _plan_experts(module, tp_size))
            elif type(module).__name__ == "PrefixEncoder":
                raise _refusal(tp_size, name, "prefix tuning makes keys and values for all of the heads")
        tp |= _plan_vocabulary(model, core)
    return Plan(blocks=blocks, tp=tp, heads=heads, head=head)


def _plan_modules(
    styles: dict[nn.Module, dict[str, str]], names: dict[nn.Module, str], blocks: str | None
) -> dict[nn.Module, tuple[Entries, Heads | None]]:
    plans = {
        module: _plan_module(module, own, is_block=names[module].rpartition(".")[0] == blocks)
        for module, own in styles.items()
    }
    # Layers that pass keys and values to one another must all hold the same heads.
    sharing = [module for module in styles if hasattr(module, "is_kv_shared_layer")]
    if any(module.is_kv_shared_layer for module in sharing) and not all(plans[module][1] for module in sharing):
        plans |= {module: (_plan_standalone(module, styles[module]), None) for module in sharing}
    return plans


def _refusal(tp_size: int, name: str, reason: str) -> SplitError:
    return SplitError(
        f"tp={tp_size} cannot split {name}: {reason}.",
        f"Use pp={tp_size}, or dp={tp_size} with zero=3, instead, or pass a Plan.",
        f"Use --pp {tp_size} or --dp {tp_size} --zero 3 instead, or pass a Plan.",
    )


def _under(parent: str, entries: Entries) -> Entries:
    return {join(parent, child): entry for child, entry in entries.items()}


def _styles_by_module(core: Any, tp_size: int) -> dict[nn.Module, dict[str, str]]:
    """transformers' style for each child of each attention or MLP module."""
    by_module: dict[nn.Module, dict[str, str]] = defaultdict(dict)
    for pattern, given in (_plan_from_names(core) | (core.tp_plan or {})).items():
        style = _SYNONYMS.get(given, given)
        for name in matches(core, pattern):
            parent, _, child = name.rpartition(".")
            module = core.get_submodule(parent)
            if style in _IGNORED_STYLES or _is_stacked_experts(module) or _is_stacked_experts(getattr(module, child)):
                continue
            if style not in _KNOWN_STYLES:
                raise _refusal(tp_size, name, f"its tp_plan style, {style!r}, is not supported")
            if getattr(module, child) is not core.get_output_embeddings():
                by_module[module][child] = style
    if not by_module:
        raise _refusal(tp_size, type(core).__name__, "transformers has no tp_plan for its layers")
    return by_module


def _plan_from_names(core: Any) -> dict[str, str]:
    if core.config.get_text_config().model_type not in _FAMILIES_WITH_USUAL_NAMES:
        return {}
    if getattr(core.config, "slow_but_exact", False) and core.config.pretraining_tp > 1:
        return {}  # BLOOM then multiplies by its layers' weights without calling them
    plan: dict[str, str] = {}
    for name, module in core.named_modules():
        styles = {
            join(name, child): _USUAL_STYLES[child] for child in _compat.own_modules(module) if child in _USUAL_STYLES
        }
        if set(styles.values()) > {"rowwise"}:
            plan |= styles
    return plan


def _plan_vocabulary(model: nn.Module, core: Any) -> Entries:
    """Split the embedding and the head, unless one shares a weight with something that is not split with it."""
    embedding, head = core.get_input_embeddings(), core.get_output_embeddings()
    chosen: dict[nn.Module, str] = {embedding: "embedding_rowwise"} if isinstance(embedding, nn.Embedding) else {}
    if _is_linear(head):
        chosen[head] = "colwise_gather_output"
    # Any other forward may need the whole vocabulary, as a softmax does.
    chosen = {module: style for module, style in chosen.items() if all(map(patch.is_stock, module.modules()))}
    inside = {inner for module in chosen for inner in module.modules()}
    outside = {weight for module in set(model.modules()) - inside for weight in module.parameters(recurse=False)}
    if any(weight in outside for module in chosen for weight in module.parameters()):
        return {}
    return {name: chosen[module] for name, module in model.named_modules(remove_duplicate=False) if module in chosen}


# One attention, MLP or experts module at a time. Names are relative to the module.


def _is_linear(child: Any) -> bool:
    return isinstance(child, nn.Module) and HF_LAYERS.is_linear(child)


def _plan_module(module: Any, styles: dict[str, str], is_block: bool) -> tuple[Entries, Heads | None]:
    """`styles` are transformers' for the module's children. A block may hold an MLP's layers beside other things."""
    linear = {child: style for child, style in styles.items() if _is_linear(getattr(module, child))}
    if linear == {"gate_up_proj": "colwise_gather_output", "down_proj": "rowwise_split_input"}:
        linear = {"gate_up_proj": "packed_colwise", "down_proj": "rowwise"}
    if type(module).__name__ in _FUSED_BY_CONFIG and len(linear) == 2:
        styles = linear = {"qkv_proj": "colwise", "o_proj": "rowwise"}
    rows = [getattr(module, child) for child, style in linear.items() if style == "rowwise"]
    if len(rows) == 1 and {"colwise", "packed_colwise"} & set(linear.values()):
        width = HF_LAYERS.base_layer(rows[0]).get_parameter("weight").numel() // HF_LAYERS.output_width(rows[0])
        if is_block or not any(hasattr(module, name) for name in (*_HEAD_WIDTHS, *_HEAD_COUNTS)):
            if entries := _plan_mlp(module, linear, width, is_block):
                return entries, None
        elif (heads := _count_heads(module, width)) and (entries := _plan_attention(module, styles, heads)):
            return entries, heads
    return _plan_standalone(module, linear), None


def _plan_standalone(module: Any, styles: dict[str, str]) -> Entries:
    linear = {child: style for child, style in styles.items() if _is_linear(getattr(module, child))}
    return {child: _STANDALONE[style] for child, style in linear.items() if style in _STANDALONE}


def _plan_mlp(module: Any, styles: dict[str, str], width: int, is_block: bool) -> Entries | None:
    if getattr(module, "activation_sparsity", 0):  # Gemma 3n's threshold is a statistic of all of the features
        return None
    entries: Entries = dict(styles)
    for child, style in styles.items():
        if style in ("colwise", "packed_colwise"):
            parts = 2 if style == "packed_colwise" else 1
            if HF_LAYERS.output_width(getattr(module, child)) != parts * width:
                return None
            entries[child] = Split("colwise", parts)
    if is_block:
        return entries | {name: "replicate" for name, _ in module.named_parameters(recurse=False)}
    has_more = any(name.partition(".")[0] not in styles for name, _ in module.named_parameters())
    return None if has_more else entries


def _count_heads(module: Any, width: int) -> Heads | None:
    config = getattr(module, "config", None)
    is_odd_falcon = getattr(config, "alibi", False) or getattr(config, "new_decoder_architecture", False)
    head_width = next((getattr(module, name) for name in _HEAD_WIDTHS if hasattr(module, name)), 0)
    group = getattr(module, "num_key_value_groups", 1)
    if type(module).__name__ in _INDIVISIBLE_ATTENTION or is_odd_falcon:
        return None
    if not head_width or width % (head_width * group):
        return None
    attributes = {name: kind for name, kind in _SHRINKING.items() if isinstance(vars(module).get(name), int)}
    if type(module).__name__ in _FUSED_BY_CONFIG:
        attributes["config.num_attention_heads"] = "q"
    return Heads(width // head_width, width // head_width // group, attributes)


def _plan_attention(module: Any, styles: dict[str, str], heads: Heads) -> Entries | None:
    paired = {child: style for child, style in styles.items() if style in ("colwise", "rowwise")}
    if "mla_kv_a_proj" in styles.values():
        # Latent attention compresses its input before it splits, so the whole module works on partial gradients.
        return {"": "colwise", **paired}
    if set(styles.values()) - {"colwise", "rowwise", GRAD_ALLREDUCE}:
        return None
    entries: Entries = {child: Split(style, _fused_parts(module, child)) for child, style in paired.items()}
    for name, parameter in module.named_parameters():
        child = name.partition(".")[0]
        is_listed = any(part.isdigit() for part in name.split("."))  # StableLM keeps a list of norms, one a head
        is_norm = (styles.get(child) == GRAD_ALLREDUCE or "norm" in child) and not is_listed
        if is_norm and parameter.shape == (getattr(module, "head_dim", None),):
            entries[child] = GRAD_ALLREDUCE
        elif name == "sinks" and parameter.shape == (heads.query,):
            entries[name] = "colwise"
        elif child not in paired:
            return None
    return entries


def _fused_parts(module: Any, child: str) -> tuple[Literal["q", "kv"], ...]:
    if child in ("k_proj", "v_proj"):
        return ("kv",)
    # Other fused projections keep each head's query, key and value together.
    side_by_side = getattr(module, "multi_query", type(module).__name__ in ("GPT2Attention", *_FUSED_BY_CONFIG))
    return ("q", "kv", "kv") if child in ("c_attn", "query_key_value", "qkv_proj") and side_by_side else ("q",)


def _is_stacked_experts(module: Any) -> bool:
    """Perhaps under LoRA adapters."""
    if isinstance(module, nn.Module) and HF_LAYERS.base_layer(module) is not module:
        return _is_stacked_experts(HF_LAYERS.base_layer(module))
    return has_experts_interface(module) or type(module).__name__ == "Llama4TextExperts"


def _plan_experts(module: Any, tp_size: int) -> Entries:
    """Split every expert as one would an MLP. Experts of any other kind stay whole."""
    if HF_LAYERS.base_layer(module) is module:
        return _plan_stacked(module, tp_size)
    # An adapter adds a low-rank update to one stacked tensor, so the factor that runs along the cut is cut too.
    inner = _plan_experts(HF_LAYERS.base_layer(module), tp_size)
    split = next((entry for name, entry in inner.items() if name.rpartition(".")[2] == module.parameter_name), None)
    if not isinstance(split, Split) or module.get_param().dim() != 3:
        return {}
    is_output = (split.dim == 1) == _compat.has_swapped_features(module)
    factor = {"lora_B.*.weight": replace(split, dim=0)} if is_output else {"lora_A.*.weight": replace(split, dim=1)}
    return {"": "region", **{f"base_layer.{name}": entry for name, entry in inner.items() if name}, **factor}


def _plan_stacked(experts: nn.Module, tp_size: int) -> Entries:
    parameters = dict(experts.named_parameters())
    up, fused = ("gate_up_proj", 2) if "gate_up_proj" in parameters else ("up_proj", 1)
    if not {up, "down_proj"} <= set(parameters) <= {up, "down_proj", f"{up}_bias", "down_proj_bias"}:
        return {}
    outputs, inputs = (2, 1) if getattr(experts, "is_transposed", True) else (1, 2)
    width = parameters["down_proj"].shape[inputs]
    unit = math.gcd(width, 8)  # grouped GEMMs need rows that are multiples of 16 bytes
    if width // unit < tp_size or getattr(experts, "has_post_expert_norm", False):
        return {}
    parts, up_unit = (fused, unit) if getattr(experts, "is_concatenated", True) else (1, fused * unit)
    entries: Entries = {
        up: Split("colwise", parts, up_unit, dim=outputs),
        f"{up}_bias": Split("colwise", parts, up_unit, dim=1),
        "down_proj": Split("rowwise", unit=unit, dim=inputs),
        "down_proj_bias": "added_once",
    }
    return {"": "region", **{name: entries[name] for name in parameters}}
