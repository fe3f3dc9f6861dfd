"""Runs a transformers model's attention on our operator, wherever that computes what the model's own does.

The config names our implementation only while a forward runs. So saves, exports, other models that share the config
and `verify`'s reference, which has no patches, all see the model's own.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.hf.attention_masks import LazyMask, current_rows, make_mask, with_blank_mask
from rankwise.ops import patch
from rankwise.ops.attention import Mask, attention, causal_mask
from rankwise.ops.attention.blockwise import blockwise_attention
from rankwise.ops.patch import Level

AROUND = "_rankwise_around_attention"
"""A layer's attribute that wraps its attention: `around(attend, impl, query, key, value, mask, **options)`."""

_REGISTRY, _EAGER = "ALL_ATTENTION_FUNCTIONS", "eager_attention_forward"
_VERDICTS, _OWN_DROPOUT = "_rankwise_attention_verdicts", "_rankwise_own_dropout"
# Keywords that pass through a model to its attention function, where sdpa and eager attention do not read them.
UNUSED_OPTIONS = frozenset(
    """position_ids cache_position labels shift_labels num_items_in_batch seq_idx cu_seq_lens_q cu_seq_lens_k
    max_length_q max_length_k""".split()  # noqa: SIM905
)
# Below these, torch's own call is the quickest: with any mask, and where it needs none.
_MIN_TOKENS, _MIN_MULTIPLICATIONS = 32, 1 << 21


class _Name(str):
    """Finds our entries in transformers' registries, yet equals the model's own name for code that branches on it."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, str) and str(other) in (str(self), self.removeprefix("rankwise_"))

    def __ne__(self, other: object) -> bool:
        return not self == other


_NAMES = {impl: _Name(f"rankwise_{impl}") for impl in ("sdpa", "eager")}
"""Our name for each of transformers' attention implementations that we can stand in for."""


def use_attention(model: nn.Module) -> None:
    """Patch every transformers model within `model` that allows it."""
    by_config: dict[int, list[nn.Module]] = {}
    for module in model.modules():
        if _compat.attention_name(_config_of(module)) in _NAMES:
            by_config.setdefault(id(_config_of(module)), []).append(module)
    for modules in by_config.values():
        impl = _compat.attention_name(_config_of(modules[0]))
        layers = [module for module in modules if _calls_registry(module)]
        if layers and all(patch.is_stock(layer) and _own_function(impl, layer) for layer in layers):
            for module in modules:
                if module in layers or _makes_masks(module):
                    run = _run_layer if module in layers else _run_model
                    patch.wrap(module, Level.ATTENTION, partial(run, module))


def _config_of(module: nn.Module) -> Any:
    """A multimodal model makes its text model's masks."""
    config = vars(module).get("config")
    return config if config is None or _calls_registry(module) else getattr(config, "text_config", config)


def attention_layers(model: nn.Module) -> list[nn.Module]:
    """The layers that `use_attention` patched."""
    return [each for each in model.modules() if Level.ATTENTION in patch.levels(each) and _calls_registry(each)]


def set_own_dropout(model: nn.Module, is_own: bool) -> None:
    """Whether attention with dropout is left to the model's own function, which draws other masks than ours."""
    for layer in attention_layers(model):
        vars(layer)[_OWN_DROPOUT] = is_own


def keeps_documents_apart(model: nn.Module) -> bool:
    """Whether the model's masks are ours now, and so follow `RowMetadata`. Those of compiled code are not."""
    outer = _outer_modules(model)
    is_patched = any(Level.ATTENTION in patch.levels(each) for each in outer)
    return is_patched and not any(_compat.is_compiled(each) for module in outer for each in (module, *_blocks(module)))


def _outer_modules(module: nn.Module) -> list[nn.Module]:
    """Those outside the blocks."""
    children = (child for child in module.children() if not isinstance(child, nn.ModuleList))
    return [module, *(each for child in children for each in _outer_modules(child))]


@cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for impl, name in _NAMES.items():
        AttentionInterface.register(str(name), partial(_attend, impl))
        AttentionMaskInterface.register(str(name), partial(make_mask, impl))


# What a class's code refers to.


@cache
def _methods(kind: type) -> list[FunctionType]:
    """Those that may run in a forward pass."""
    skipped = ("torch.", "transformers.modeling_utils", "transformers.generation")
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(skipped)]
    found = [each for base in bases for name, each in vars(base).items() if "generat" not in name]
    unwrapped = [inspect.unwrap(each) for each in found if isinstance(each, FunctionType)]
    return [each for each in unwrapped if isinstance(each, FunctionType)]


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _calls_registry(module: Any) -> bool:
    return any(_REGISTRY in method.__code__.co_names for method in _methods(module.__class__))


def _makes_masks(module: Any) -> bool:
    names = (name for method in _methods(module.__class__) for name in _names(method.__code__))
    return any(name.startswith("create_") and "mask" in name for name in names)


def _own_function(impl: str, layer: Any) -> Any:
    """What the layer would call under its own name, or None if that cannot be told."""
    caller = next(each for each in _methods(layer.__class__) if _REGISTRY in each.__code__.co_names)
    if impl == "sdpa":
        return caller.__globals__.get(_REGISTRY, {}).get(impl)
    return caller.__globals__.get(_EAGER) if _EAGER in caller.__code__.co_names else None


# The patches. Compiled code keeps the model's own attention, unless the rows need ours.


def _run_model(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return forward(*args, **kwargs)
    if current_rows() is None and (kwargs.get("output_attentions") or any(map(_compat.is_compiled, _blocks(module)))):
        return forward(*args, **kwargs)
    return _run_renamed(module, forward, args, with_blank_mask(kwargs))


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    return (block for child in module.children() if isinstance(child, nn.ModuleList) for block in child)


def _run_layer(module: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Recomputation calls a layer outside the model's forward."""
    if not torch.compiler.is_compiling():
        return _run_renamed(module, forward, args, kwargs)
    if any(isinstance(each, LazyMask) for each in (*args, *kwargs.values())):
        return torch.compiler.disable(_run_renamed)(module, forward, args, kwargs)
    return forward(*args, **kwargs)


def _run_renamed(module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    config = _config_of(module)
    impl = _compat.attention_name(config)
    if impl not in _NAMES:  # it is ours already, or the user has chosen another
        return forward(*args, **kwargs)
    _register()
    _compat.set_attention_name(config, _NAMES[impl])
    try:
        return forward(*args, **kwargs)
    finally:
        _compat.set_attention_name(config, impl)


def _attend(impl: str, module: nn.Module, /, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
    """Our entry in `AttentionInterface`."""
    attend = partial(_attend_plain, impl, module)
    around = vars(module).get(AROUND)
    return attend(*args, **kwargs) if around is None else around(attend, impl, *args, **kwargs)


def _attend_plain(
    impl: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor | None]:
    function, mask = _own_function(impl, module), attention_mask
    if torch.compiler.is_compiling():
        return function(module, query, key, value, mask, *args, **kwargs)
    is_lazy, is_long = isinstance(mask, LazyMask), query.shape[-2] >= _MIN_TOKENS
    if is_lazy:
        applies = mask.built is None and mask.shape[2:] == (query.shape[2], key.shape[2])
        applies = applies and (mask.rows is not None or is_long)
    else:
        applies = mask is None and query.is_cpu and query.shape[2] == key.shape[2] and is_long
        applies = applies and query.numel() * key.shape[2] >= _MIN_MULTIPLICATIONS
    dropout = kwargs.get("dropout", 0.0) if impl == "sdpa" or module.training else 0.0
    if dropout and vars(module).get(_OWN_DROPOUT):
        applies = False
    if not (applies and not args and _is_equal(function, impl, module, query, key, value, kwargs)):
        if (rows := current_rows()) and rows.tree:
            rows.tree.fallbacks.append(module)
        own_mask = mask.dense() if is_lazy else mask
        return function(module, query, key, value, own_mask, *args, **kwargs)
    ranges = mask.ranges if is_lazy else _triangle(query) if is_causal_without_mask(impl, module, kwargs) else None
    if is_lazy and mask.rows and (tree := mask.rows.tree):
        key, value = (each.transpose(1, 2).index_select(1, tree.nodes).transpose(1, 2) for each in (key, value))
    scale, softcap, sinks = (kwargs.get(name) for name in ("scaling", "softcap", "s_aux"))
    out = attention(query, key, value, ranges, scale=scale, softcap=softcap, sinks=sinks, dropout=dropout)
    return out.contiguous(), None


def is_causal_without_mask(impl: str, layer: nn.Module, options: dict[str, Any]) -> bool:
    given = options.get("is_causal")
    return impl == "sdpa" and (getattr(layer, "is_causal", True) if given is None else given)


def _triangle(query: Tensor) -> Mask:
    return replace(causal_mask(torch.arange(query.shape[2], device=query.device)), is_triangle=True)


def _is_equal(
    function: Callable[..., Any],
    impl: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    kwargs: dict[str, Any],
) -> bool:
    """Whether the model's own function, given these options, is the attention that we compute."""
    tensors = {name for name, each in kwargs.items() if isinstance(each, Tensor)} - UNUSED_OPTIONS
    wants_weights = kwargs.get("output_attentions", getattr(module.config, "output_attentions", False))
    if impl == "eager":  # a user's hook may read the weights that it returns
        wants_weights = wants_weights or not patch.has_stock_hooks(module)
    if tensors - {"s_aux"} or wants_weights or query.is_meta:
        return False
    if not (query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0] and key.shape[:3] == value.shape[:3]):
        return False
    scalars = {name: each for name, each in kwargs.items() if isinstance(each, float | int | str)}
    case = (function, *tensors, *(each for each in scalars.items() if each[0] not in UNUSED_OPTIONS))
    verdicts = vars(module).setdefault(_VERDICTS, {})
    if case not in verdicts:
        verdicts[case] = _agrees_on_sample(function, impl, module, (query, key, value), kwargs)
    return verdicts[case]


def _agrees_on_sample(
    function: Callable[..., Any], impl: str, module: nn.Module, operands: tuple[Tensor, ...], kwargs: dict[str, Any]
) -> bool:
    """Tries small scores, where a sink shows, and large ones, where a cap does."""
    generator, device, tokens = torch.Generator().manual_seed(0), operands[0].device, 6
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        draw = partial(torch.randn, generator=generator, dtype=torch.float32, device="cpu")
        query, key, value = (draw(1, each.shape[1], tokens, each.shape[3]).to(device) for each in operands)
        query = query * torch.logspace(-1, 1.5, tokens, dtype=torch.float32, device=device)[:, None]
        mask = causal_mask(torch.arange(tokens, device=device), window=4)
        dense = LazyMask(mask, None, (1, 1, tokens, tokens), torch.bool if impl == "sdpa" else torch.float32).dense()
        scale = query.shape[3] ** -0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
        try:
            expected = function(module, query, key, value, dense, **kwargs | {"dropout": 0.0})[0]
            found = blockwise_attention(query, key, value, mask, scale, kwargs.get("softcap"), kwargs.get("s_aux"), 0.0)
        except (RuntimeError, ValueError, TypeError, IndexError):  # it needs more than these operands
            return False
        return expected.shape == found.shape and torch.allclose(expected.float(), found, atol=2e-4)
