"""Replays each block of a decoding model as a graph. For a small model, a block's Python takes longer than its matmuls.

The KV cache's update and the attention stay eager. A block that does anything else which depends on values or on the
length, as routing to experts does, keeps its own forward.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rankwise.hf.attention import UNUSED_OPTIONS
from rankwise.ops import patch
from rankwise.ops.graph import Graph
from rankwise.ops.patch import Forward, Level

_MASK = "attention_mask"
_CONSTANTS = (bool, int, float, str, type(None))


def use_graphs(blocks: Iterable[nn.Module]) -> None:
    """For a model whose weights and modules no longer change."""
    from transformers.cache_utils import DynamicCache

    for block in blocks:
        if all(patch.is_stock(module) and patch.has_stock_hooks(module) for module in block.modules()):
            patch.wrap(block, Level.GRAPH, BlockGraph(block, DynamicCache))


class _Call(NamedTuple):
    signature: list[Any]
    """All that the block's Python can tell of its arguments."""
    tensors: list[Tensor]
    dynamic: list[Any]
    """The cache and the mask."""


class _Captured(NamedTuple):
    graph: Graph
    inputs: _Call
    output: Any


class BlockGraph:
    """Captures a block at its second call in a row with one signature, which an input that grows never has."""

    def __init__(self, block: nn.Module, cache_class: type) -> None:
        self._block, self._cache_class = block, cache_class
        self._last_signature: list[Any] | None = None
        self._captured: _Captured | None = None
        self._has_failed = False

    def __call__(self, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if self._has_failed or not torch.is_inference_mode_enabled():
            return forward(*args, **kwargs)
        call = self._describe(args, kwargs)
        if self._captured and call.signature == self._captured.inputs.signature:
            graph, inputs, output = self._captured
            for buffer, tensor in zip(inputs.tensors, call.tensors, strict=True):
                buffer.copy_(tensor)
            for slot, value in zip(inputs.dynamic, call.dynamic, strict=True):
                slot.value = value
            graph.replay()
            return _cloned(output)
        is_repeat, self._last_signature = call.signature == self._last_signature, call.signature
        if is_repeat and call.tensors and call.tensors[0].shape[:2] == (1, 1):
            return self._capture(forward, args, kwargs, call)
        return forward(*args, **kwargs)

    def _describe(self, args: Any, kwargs: dict[str, Any]) -> _Call:
        signature, tensors, dynamic = call = _Call([], [], [])
        for key, argument in (*enumerate(args), *kwargs.items()):
            signature += key, type(argument)
            for value in argument if type(argument) is tuple else (argument,):
                if type(value) is self._cache_class or (key == _MASK and type(value) is Tensor):
                    dynamic.append(value)
                elif type(value) is Tensor:
                    tensors.append(value)
                    signature += value.shape, value.dtype
                else:  # a mutable object makes the signature equal to no other
                    signature.append(value if type(value) in _CONSTANTS else object())
        return call

    def _capture(self, forward: Forward, args: Any, kwargs: dict[str, Any], call: _Call) -> Any:
        self._has_failed = True
        buffers = {id(tensor): tensor.clone() for tensor in call.tensors}
        caches = [value for value in call.dynamic if type(value) is self._cache_class]
        if len(buffers) != len(call.tensors) or len(caches) != 1 or not _copies_its_inputs(caches[0]):
            return forward(*args, **kwargs)

        def substituted(value: Any) -> Any:
            return tuple(map(substituted, value)) if type(value) is tuple else buffers.get(id(value), value)

        graph = Graph([*buffers.values(), *self._block.parameters(), *self._block.buffers()])
        inputs = _Call(call.signature, list(buffers.values()), list(map(graph.dynamic, call.dynamic)))
        attributes = _attributes(self._block)
        with _eager_cache(caches[0], graph), _eager_attention(graph), graph.capturing():
            output = forward(*substituted(args), **{key: substituted(value) for key, value in kwargs.items()})
        graph.require_static(output)
        is_plain = all(each is None or type(each) is Tensor for each in (output if type(output) is tuple else [output]))
        if not (graph.is_valid and is_plain and _attributes(self._block) == attributes):
            return output
        self._captured, self._has_failed = _Captured(graph, inputs, output), False
        return _cloned(output)


def _cloned(output: Any) -> Any:
    """The next replay overwrites the graph's own."""
    return tuple(map(_cloned, output)) if type(output) is tuple else None if output is None else output.clone()


def _attributes(block: nn.Module) -> list[int]:
    return [id(value) for module in block.modules() for value in (*vars(module).values(), *module.buffers(False))]


def _copies_its_inputs(cache: Any) -> bool:
    from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

    return all(type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) for layer in cache.layers)


@contextmanager
def _eager_cache(cache: Any, graph: Graph) -> Iterator[None]:
    """The block may only update it. Whatever else it reads there would change from token to token."""
    own = type(cache)

    def watched(self: Any, name: str) -> Any:
        if graph.is_recording and name == "update":
            return partial(graph.eager, own.update, True, self)
        graph.is_valid &= not graph.is_recording or name == "__class__"
        return object.__getattribute__(self, name)

    cache.__class__ = type(own.__name__, (own,), {"__getattribute__": watched})
    try:
        yield
    finally:
        cache.__class__ = own


@contextmanager
def _eager_attention(graph: Graph) -> Iterator[None]:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as stock
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS as functions

    attend = partial(_attend_one_token, stock) if functions["sdpa"] is stock else functions["sdpa"]
    functions["sdpa"] = partial(graph.eager, attend, False)
    try:
        yield
    finally:
        del functions["sdpa"]


def _attend_one_token(
    sdpa: Callable[..., Any],
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> Any:
    """The heads that share a key head become its queries. torch would read the keys again for each, slowly in bf16."""
    (rows, heads, tokens, width), key_heads, mask = query.shape, key.shape[1], attention_mask
    has_tensor_option = any(isinstance(each, Tensor) and name not in UNUSED_OPTIONS for name, each in options.items())
    if tokens > 1 or heads == key_heads or has_tensor_option or (mask is not None and mask.shape[1:3] != (1, 1)):
        return sdpa(module, query, key, value, mask, **options)
    out, _ = sdpa(None, query.reshape(rows, key_heads, -1, width), key, value, mask, **options | {"is_causal": False})
    return out.transpose(1, 2).reshape(rows, 1, heads, -1), None
