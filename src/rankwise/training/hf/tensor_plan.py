"""A `Plan` for a transformers model, from its `tp_plan` or, for well-known families without one, its layers' names.

transformers' plans say which layers to split, but not between which heads, and some leave out parameters that sit
between the split layers. A module that we cannot account for in full is split in the form that is right for any
module: each layer gathers its output or scatters its input.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from torch import Tensor, nn
from transformers import PreTrainedModel

from rankwise.errors import UnsupportedError
from rankwise.plan import Heads, Plan, Split
from rankwise.tensor_parallel.reading import COLUMNS, ROWS, SUMMED, base_layer, join, matches, output_dim, output_width

_FAMILIES_WITH_USUAL_NAMES = frozenset(
    {"gpt2", "gpt-sw3", "gpt_neo", "gpt_bigcode", "opt", "biogpt", "xglm", "stablelm", "persimmon", "bitnet"}
    | {"bloom", "falcon", "mpt"}
)
_USUAL_COLUMNS = ("q_proj", "k_proj", "v_proj", "c_attn", "query_key_value", "Wqkv")
_USUAL_COLUMNS += ("gate_proj", "up_proj", "c_fc", "fc1", "dense_h_to_4h")
_USUAL_ROWS = ("o_proj", "out_proj", "c_proj", "dense", "down_proj", "fc2", "dense_4h_to_h")

_SAME_STYLES = {"unit_colwise": "colwise", "unit_rowwise": "rowwise", "colwise_rep": COLUMNS[1], "rowwise_rep": ROWS[1]}
_KNOWN_STYLES = (*COLUMNS, *ROWS, SUMMED, "packed_colwise", "mla_kv_a_proj")
# Either planned here without their help (the vocabulary, experts), or right when left whole.
_PASSED_OVER = ("embedding_rowwise", "embedding_colwise", "replicate", "local_params", "moe_tp_experts")
_STANDALONE = {"colwise": COLUMNS[1], "packed_colwise": COLUMNS[1], "rowwise": ROWS[1]}

_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads")
_SHRINKING: dict[str, Literal["q", "kv", "group"]] = {
    **dict.fromkeys((*_HEAD_COUNTS, "embed_dim", "hidden_size", "split_size"), "q"),
    **dict.fromkeys(("num_key_value_heads", "num_kv_heads", "kv_heads", "kv_dim"), "kv"),
    "num_key_value_groups": "group",
}


def plan_for(model: nn.Module, blocks: str | None, tp_size: int) -> Plan:
    """Never refuses at `tp_size` 1. `model` may be wrapped, as by PEFT."""
    prefix, core = next(((n, m) for n, m in model.named_modules() if isinstance(m, PreTrainedModel)), ("", None))
    if core is None:
        return Plan(blocks=blocks)
    names = {module: name for name, module in model.named_modules()}
    head = names.get(core.get_output_embeddings())
    tp: dict[str, str | Split] = {}
    heads: dict[str, Heads] = {}
    if tp_size > 1:
        experts = [name for module, name in names.items() if hasattr(module, "is_concatenated")]
        for parent, styles in _styles_by_parent(core, prefix, tp_size, skipped={head, *experts}).items():
            entries, counts = _plan_module(model.get_submodule(parent), styles, _is_block(parent, blocks))
            tp |= {join(parent, child): entry for child, entry in entries.items()}
            heads |= {parent: counts} if counts else {}
        for name in experts:
            tp |= {
                join(name, inner): entry for inner, entry in _plan_experts(model.get_submodule(name), tp_size).items()
            }
        tp |= _plan_vocabulary(model, core, names)
    return Plan(blocks=blocks, tp=tp, heads=heads, head=head, auxiliary_loss=_auxiliary_loss(core))


def _is_block(name: str, blocks: str | None) -> bool:
    return name.rpartition(".")[0] == blocks


def _styles_by_parent(core: Any, prefix: str, tp_size: int, skipped: set[str | None]) -> dict[str, dict[str, str]]:
    by_parent: dict[str, dict[str, str]] = defaultdict(dict)
    for pattern, style in _transformers_plan(core).items():
        for name in (join(prefix, name) for name in matches(core, pattern)):
            parent, _, child = name.rpartition(".")
            if name in skipped or parent in skipped or style in _PASSED_OVER:
                continue
            if _SAME_STYLES.get(style, style) not in _KNOWN_STYLES:
                raise UnsupportedError(
                    f"tp={tp_size} cannot split {name}: its tp_plan style, {style!r}, is not supported. "
                    f"Use --pp {tp_size} or --dp {tp_size} --zero 3 instead."
                )
            by_parent[parent][child] = _SAME_STYLES.get(style, style)
    if not by_parent:
        raise UnsupportedError(
            f"tp={tp_size} cannot split {type(core).__name__}: transformers has no tp_plan for its layers. "
            f"Use --pp {tp_size} or --dp {tp_size} --zero 3 instead, or pass a Plan."
        )
    return by_parent


def _transformers_plan(core: Any) -> dict[str, str]:
    given = core.tp_plan or {}
    if core.config.model_type not in _FAMILIES_WITH_USUAL_NAMES:
        return given
    usual = dict.fromkeys(_USUAL_COLUMNS, "colwise") | dict.fromkeys(_USUAL_ROWS, "rowwise")
    children = ((name, name.rpartition(".")[2]) for name, _ in core.named_modules())
    return {name: usual[child] for name, child in children if child in usual} | given


def _plan_module(module: Any, styles: dict[str, str], is_block: bool) -> tuple[dict[str, str | Split], Heads | None]:
    """The entries for one attention or MLP module, relative to it, and its heads."""
    linear = {child: style for child, style in styles.items() if _is_linear(getattr(module, child))}
    rows = [child for child, style in linear.items() if style == "rowwise"]
    if len(rows) == 1 and {"colwise", "packed_colwise"} & set(linear.values()):
        is_attention = any(hasattr(module, name) for name in ("head_dim", "head_size", "v_head_dim", *_HEAD_COUNTS))
        if is_attention and not is_block:
            heads = _count_heads(module, getattr(module, rows[0]))
            if heads and (entries := _plan_attention(module, styles)):
                return entries, heads
        elif entries := _plan_mlp(module, linear, is_block):
            return entries, None
    return {child: _STANDALONE.get(style, style) for child, style in linear.items() if style != "mla_kv_a_proj"}, None


def _is_linear(child: Any) -> bool:
    return isinstance(child, nn.Module) and output_dim(base_layer(child)) is not None


def _input_width(layer: Any) -> int:
    return base_layer(layer).get_parameter("weight").numel() // output_width(layer)


def _plan_mlp(module: Any, styles: dict[str, str], is_block: bool) -> dict[str, str | Split] | None:
    width = next(_input_width(getattr(module, child)) for child, style in styles.items() if style == "rowwise")
    entries: dict[str, str | Split] = dict(styles)
    for child, style in styles.items():
        parts = 2 if style == "packed_colwise" else 1
        if style in ("colwise", "packed_colwise"):
            if output_width(getattr(module, child)) != parts * width:
                return None
            entries[child] = Split("colwise", parts)
    others = [name for name, _ in module.named_parameters() if name.partition(".")[0] not in styles]
    return entries if is_block or not others else None


def _count_heads(module: Any, row: nn.Module) -> Heads | None:
    width = next(
        (getattr(module, name) for name in ("v_head_dim", "head_dim", "head_size") if hasattr(module, name)), 0
    )
    if not width or _input_width(row) % width or _reads_every_head(module):
        return None
    query = _input_width(row) // width
    group = getattr(module, "num_key_value_groups", 1)
    attributes = {name: kind for name, kind in _SHRINKING.items() if isinstance(vars(module).get(name), int)}
    return Heads(query, query // group, attributes) if query % group == 0 else None


def _reads_every_head(module: Any) -> bool:
    """ALiBi's slopes are made outside the module, for all heads at once."""
    config = getattr(module, "config", None)
    return type(module).__name__ in ("BloomAttention", "MptAttention") or getattr(config, "alibi", False)


def _plan_attention(module: Any, styles: dict[str, str]) -> dict[str, str | Split] | None:
    if "mla_kv_a_proj" in styles.values():
        # Latent attention compresses before it splits, so the whole module works on partial gradients.
        return {"": "colwise"} | {child: style for child, style in styles.items() if style in ("colwise", "rowwise")}
    entries: dict[str, str | Split] = {}
    for child, style in styles.items():
        if style in ("colwise", "rowwise"):
            entries[child] = Split(style, _parts(module, child))
        elif style != SUMMED:
            return None
    per_head = (getattr(module, "head_dim", None),)
    for name, parameter in module.named_parameters():
        child = name.partition(".")[0]
        if child not in entries or entries[child] == SUMMED:
            if parameter.shape != per_head or not (styles.get(child) == SUMMED or "norm" in child):
                return None
            entries[child] = SUMMED
    return entries


def _parts(module: Any, child: str) -> tuple[Literal["q", "kv"], ...]:
    if child in ("k_proj", "v_proj"):
        return ("kv",)
    # Other fused projections keep each head's query, key and value together.
    side_by_side = getattr(module, "multi_query", type(module).__name__.startswith("GPT2"))
    return ("q", "kv", "kv") if child in ("c_attn", "query_key_value") and side_by_side else ("q",)


def _plan_experts(experts: Any, tp_size: int) -> dict[str, str | Split]:
    """Split every expert as one would an MLP. Experts of any other make stay whole."""
    up = "gate_up_proj" if experts.has_gate else "up_proj"
    outputs, inputs = (2, 1) if experts.is_transposed else (1, 2)
    parameters = dict(experts.named_parameters())
    if not {up, "down_proj"} <= set(parameters) <= {up, "down_proj", f"{up}_bias", "down_proj_bias"}:
        return {}
    width = parameters["down_proj"].shape[inputs]
    unit = math.gcd(width, 8)  # grouped products need rows that are multiples of 16 bytes
    if width // unit < tp_size:
        return {}
    fused = 2 if experts.has_gate else 1
    parts, up_unit = (fused, unit) if experts.is_concatenated else (1, fused * unit)
    entries: dict[str, str | Split] = {
        up: Split("colwise", parts, up_unit, dim=outputs),
        f"{up}_bias": Split("colwise", parts, up_unit, dim=1),
        "down_proj": Split("rowwise", unit=unit, dim=inputs),
        "down_proj_bias": "added_once",
    }
    return {"": "region"} | {name: entries[name] for name in parameters}


def _plan_vocabulary(model: nn.Module, core: Any, names: dict[nn.Module, str]) -> dict[str, str | Split]:
    """Split the embedding and the head, unless one shares a weight with something that is not split with it."""
    embedding, head = core.get_input_embeddings(), core.get_output_embeddings()
    chosen = {embedding: "embedding_rowwise"} if isinstance(embedding, nn.Embedding) else {}
    if _is_linear(head):
        chosen[head] = "colwise_gather_output"
    inside = {inner for module in chosen for inner in module.modules()}
    outside = {weight for module in names if module not in inside for weight in module.parameters(recurse=False)}
    if any(weight in outside for module in chosen for weight in module.parameters()):
        return {}
    return {name: chosen[module] for name, module in model.named_modules(remove_duplicate=False) if module in chosen}


def _auxiliary_loss(core: Any) -> Callable[[Any], Tensor | None] | None:
    """The terms that the model would add to its own loss, if it were given the labels."""
    if coefficient := getattr(core, "z_loss_coefficient", 0):
        return lambda output: coefficient * output.logits.logsumexp(dim=-1).pow(2).mean()
    for holder in (core, core.config.get_text_config()):
        for name in ("router_aux_loss_coef", "aux_loss_coef"):
            if (coefficient := getattr(holder, name, None)) is not None:
                return partial(_router_loss, coefficient)
    return None


def _router_loss(coefficient: float, output: Any) -> Tensor | None:
    balance = getattr(output, "aux_loss", None)
    return None if balance is None else coefficient * balance
