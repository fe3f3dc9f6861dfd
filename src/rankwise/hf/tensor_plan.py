"""A `Plan` for a transformers model, from its `tp_plan` or, for well-known families without one, its layers' names."""

from collections import defaultdict
from typing import Any

from torch import nn

from rankwise import _compat
from rankwise.hf.module_plans import (
    KNOWN_STYLES,
    Entries,
    is_experts,
    is_linear,
    plan_experts,
    plan_module,
    plan_standalone,
)
from rankwise.ops import patch
from rankwise.parallel.tensor.partition import SplitError
from rankwise.parallel.tensor.resolve import join, matches
from rankwise.plan import Heads, Plan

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
            if is_experts(module) and not name.endswith(".base_layer"):
                tp |= _under(name, plan_experts(module, tp_size))
            elif type(module).__name__ == "PrefixEncoder":
                raise _refusal(tp_size, name, "prefix tuning makes keys and values for all of the heads")
        tp |= _plan_vocabulary(model, core)
    return Plan(blocks=blocks, tp=tp, heads=heads, head=head)


def _plan_modules(
    styles: dict[nn.Module, dict[str, str]], names: dict[nn.Module, str], blocks: str | None
) -> dict[nn.Module, tuple[Entries, Heads | None]]:
    plans = {
        module: plan_module(module, own, is_block=names[module].rpartition(".")[0] == blocks)
        for module, own in styles.items()
    }
    # Layers that pass keys and values to one another must all hold the same heads.
    sharing = [module for module in styles if hasattr(module, "is_kv_shared_layer")]
    if any(module.is_kv_shared_layer for module in sharing) and not all(plans[module][1] for module in sharing):
        plans |= {module: (plan_standalone(module, styles[module]), None) for module in sharing}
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
            if style in _IGNORED_STYLES or is_experts(module) or is_experts(getattr(module, child)):
                continue
            if style not in KNOWN_STYLES:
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
    if is_linear(head):
        chosen[head] = "colwise_gather_output"
    # Any other forward may need the whole vocabulary, as a softmax does.
    chosen = {module: style for module, style in chosen.items() if all(map(patch.is_stock, module.modules()))}
    inside = {inner for module in chosen for inner in module.modules()}
    outside = {weight for module in set(model.modules()) - inside for weight in module.parameters(recurse=False)}
    if any(weight in outside for module in chosen for weight in module.parameters()):
        return {}
    return {name: chosen[module] for name, module in model.named_modules(remove_duplicate=False) if module in chosen}
