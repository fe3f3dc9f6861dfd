"""Computes only the tokens that can reach the loss, and a prefix that several documents share only once.

A causal model's hidden state depends on a token's prefix alone. So the decoder runs on one row that holds the nodes of
the documents' prefix tree, attention gathers each document's keys from them, and the result is gathered back into the
batch's shape. That drops padding, what follows a document's last trained token, and repeats of a system prompt.
"""

import inspect
import math
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.hf.attention import UNUSED_OPTIONS, keeps_documents_apart
from rankwise.hf.attention_masks import PrefixTree, RowMetadata, current_rows, describing
from rankwise.hf.models import (
    HF_LAYERS,
    carries_state,
    for_next_tokens,
    is_causal_language_model,
    offsets_positions,
    unscaled_context,
    unwrapped,
    vocabulary_size,
    widest_row,
)
from rankwise.ops import patch
from rankwise.ops.attention import document_starts
from rankwise.ops.cross_entropy import IGNORED, shifted_labels
from rankwise.ops.eligibility import is_eager
from rankwise.ops.patch import Level
from rankwise.scoped import setting

Batch = dict[str, Any]

SAME_SHAPE_TOLERANCES = (2e-6, 2e-4)
"""Relative, in fp32 and in 16 bits, between the losses of two passes that have one shape and so round alike."""

_MIN_SAVING = 0.03  # of the tokens; gathering the keys costs about a third of that
_INPUTS = ("input_ids", "attention_mask", "position_ids")
_OTHER_OUTPUTS = ("use_cache", "output_hidden_states", "output_attentions", "output_router_logits")
_RANDOM = re.compile("drop|jitter|noise")
_PROBE_PREFIX, _PROBE_TAIL = 2, 3


@dataclass
class Needs:
    tokens: Tensor
    """[rows, length]: those whose last hidden state is read."""
    is_probe: bool = False
    """The other tokens are then computed too, but returned as NaN, which shows whether anything reads them."""
    tree: PrefixTree | None = None
    """Once the decoder has run on one."""
    nodes: Tensor | None = None
    """[rows, length]: each token's node in that tree. Needed tokens of one node have one hidden state."""

    @classmethod
    def of(cls, batch: Batch, is_probe: bool = False) -> "Needs":
        """The tokens whose logits meet a label."""
        given = batch.get("shift_labels")
        return cls((given if isinstance(given, Tensor) else shifted_labels(batch["labels"])) != IGNORED, is_probe)


_NEEDS: ContextVar[Needs | None] = ContextVar("needs", default=None)
current_needs = _NEEDS.get


def computing_only(needs: Needs) -> AbstractContextManager[None]:
    """Meanwhile the decoder's output is right at the needed tokens, and arbitrary at others. `prove` it first."""
    return setting(_NEEDS, needs)


def install(model: nn.Module) -> bool:
    """Whether nothing in the model's structure rules sharing out."""
    core = unwrapped(model)
    decoder = getattr(core, "base_model", core)
    if not (is_causal_language_model(core) and decoder is not core and Level.ATTENTION in patch.levels(decoder)):
        return False
    if carries_state(core) or offsets_positions(core) or _asks_for_more(decoder, {"use_cache": False}):
        return False
    if unscaled_context(core):  # its RoPE reads the length
        return False
    if not (patch.is_stock(decoder) and set(_INPUTS) <= inspect.signature(decoder.forward).parameters.keys()):
        return False
    patch.wrap(decoder, Level.PACKING, partial(_run_decoder, core))
    return True


def prove(model: nn.Module, loss_of: Callable[[Batch], float], is_half: bool) -> bool:
    """Whether a document has one loss at the start of a row, and after another with which it shares a prefix.

    There its tokens are neither next to their prefix nor at the place that their positions name. The loss is NaN if
    it reads a token with no label, or if a layer's attention is not our operator: a bidirectional one is blind to the
    order, and a sparse one may depend on the row only where that is long. Only the losses decide, so all ranks that
    `loss_of` joins decide alike.
    """
    size = _PROBE_PREFIX + _PROBE_TAIL
    index = torch.arange(2 * size, device="cpu")[None]
    positions = index % size
    ids = (3 + 5 * positions.where(positions < _PROBE_PREFIX, index)) % vocabulary_size(model)
    labels = ids.masked_fill((index >= size) | (index == 0), IGNORED)
    first = {"input_ids": ids, "labels": labels, "position_ids": positions}
    losses = []
    for row in (first, {key: value.roll(size, 1) for key, value in first.items()}):
        with computing_only(Needs.of(row, is_probe=True)):
            losses.append(loss_of(for_next_tokens(model, row)))
    return math.isclose(*losses, rel_tol=SAME_SHAPE_TOLERANCES[is_half])


def has_stock_loss(model: nn.Module) -> bool:
    """Whether no code of the user's gets the decoder's output. `prove` misses what that reads only in training."""
    core = unwrapped(model)
    outside = (model, core, *(child for child in core.children() if child is not core.base_model))
    is_stock = all(patch.is_stock(module) and patch.has_stock_hooks(module) for module in outside)
    return is_stock and patch.is_stock_hook(core.loss_function)


def _run_decoder(model: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or (needs := current_needs()) is None:
        return forward(*args, **kwargs)
    inputs = kwargs | {"input_ids": args[0]} if args else kwargs
    output = _run_on_tree(model, forward, inputs, needs) if len(args) <= 1 else None
    if output is None:
        output = forward(*args, **kwargs)
    if needs.is_probe:
        has_failed = needs.tree is None or bool(needs.tree.fallbacks)
        output[0].detach().masked_fill_(~needs.tokens[..., None] | has_failed, math.nan)
    return output


def _run_on_tree(model: Any, forward: Callable[..., Any], inputs: dict[str, Any], needs: Needs) -> Any:
    """The decoder's output in the batch's shape, or None where a tree would give another result or save too little."""
    needed = needs.tokens | needs.is_probe
    found = None if _asks_for_more(model.base_model, inputs) else _kept_tokens(inputs, needed)
    if found is None:
        return None
    (kept, positions), ids = found, inputs["input_ids"]
    tree = _prefix_tree(ids[kept], positions[kept])
    widest = min((1 - _MIN_SAVING) * ids.numel(), widest_row(model) or math.inf)
    if not (0 < len(tree.firsts) <= widest and _is_repeatable(model)):
        return None
    row = {"input_ids": ids[kept][None, tree.firsts], "position_ids": tree.positions[None, tree.firsts]}
    options = {key: value for key, value in inputs.items() if key not in UNUSED_OPTIONS}
    with describing(RowMetadata(row["position_ids"], tree=tree)):
        output = forward(**options | row | {"attention_mask": torch.ones_like(row["position_ids"])})
    needs.tree, needs.nodes = tree, torch.zeros_like(ids, dtype=torch.long).masked_scatter(kept, tree.nodes)
    output.last_hidden_state = output[0][0].index_select(0, needs.nodes.flatten()).unflatten(0, ids.shape)
    return output


def _asks_for_more(decoder: Any, inputs: dict[str, Any]) -> bool:
    """Whether the call has inputs other than `_INPUTS`, or wants more than the last hidden state."""
    config = decoder.config.get_text_config()
    switches = {key: getattr(config, key, None) if inputs.get(key) is None else inputs[key] for key in _OTHER_OUTPUTS}
    others = inputs.keys() - {*_INPUTS, *_OTHER_OUTPUTS, *UNUSED_OPTIONS, "return_dict"}
    return (
        any(switches.values())
        or any(inputs[key] is not None for key in others)
        or False in (inputs.get("return_dict"), config.return_dict)
    )


def _kept_tokens(inputs: dict[str, Any], needed: Tensor) -> tuple[Tensor, Tensor] | None:
    """Each document's tokens up to its last needed one, and all positions. None unless those are plain documents."""
    ids, mask, positions = map(inputs.get, _INPUTS)
    if not (type(ids) is Tensor and ids.is_cpu and ids.dim() == 2 and ids.shape == needed.shape and is_eager()):
        return None
    index, rows = torch.arange(ids.shape[1]).expand_as(ids), current_rows()
    if positions is None:
        positions = index
    if mask is not None and not (isinstance(mask, Tensor) and mask.shape == ids.shape):
        return None
    if positions.shape not in (ids.shape, (1, ids.shape[1])):
        return None
    positions, visible = positions.expand_as(ids), None if mask is None else mask.bool()
    # Left to itself, transformers looks for documents only where there is no mask.
    starts = document_starts(positions, visible) if rows or mask is None else torch.zeros_like(index)
    last_needed = torch.full_like(index, -1).scatter_reduce(1, starts, index.where(needed, -1), "amax")
    kept = index <= last_needed.gather(1, starts)
    is_plain = positions == index - starts if visible is None else (positions == index - starts) & visible
    return (kept, positions) if is_plain[kept].all() else None


def _prefix_tree(ids: Tensor, positions: Tensor) -> PrefixTree:
    children: dict[tuple[int, int], int] = {}
    firsts: list[int] = []
    nodes, node = [], -1
    for index, (token, position) in enumerate(zip(ids.tolist(), positions.tolist(), strict=True)):
        node = children.setdefault((node if position else -1, token), len(children))
        nodes.append(node)
        if node == len(firsts):
            firsts.append(index)
    return PrefixTree(torch.tensor(nodes, dtype=torch.long), torch.tensor(firsts, dtype=torch.long), positions.long())


def _is_repeatable(model: Any) -> bool:
    """Whether equal prefixes give equal results, and no code of the user's would see the difference."""
    if _compat.has_global_hooks():
        return False
    for module in model.modules():
        if not patch.has_stock_hooks(module) or _is_other_adapter(module):
            return False
        if module.training and (_has_rate(module) or _has_rate(vars(module).get("config"))):
            return False
    return all(map(patch.is_stock, model.base_model.modules())) and keeps_documents_apart(model)


def _is_other_adapter(module: nn.Module) -> bool:
    """Whether it is an adapter but not plain LoRA. Some draw noise with no rate to show it, or average over tokens."""
    return HF_LAYERS.is_adapter(module) and ((lora := HF_LAYERS.lora(module)) is None or lora.is_variant)


def _has_rate(holder: Any) -> bool:
    """Whether a module or a config has a positive rate of dropout or other noise."""
    kind, values = type(holder).__name__.lower(), getattr(holder, "__dict__", {}).items()
    return any(type(value) in (int, float) and value > 0 and _RANDOM.search(f"{kind} {key}") for key, value in values)
