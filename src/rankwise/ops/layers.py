"""Modules over the split operations, and the conversion of an unmodified model to them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.ops import patch
from rankwise.ops.linear import embedding, linear
from rankwise.ops.patch import Level


class SplitLinear(nn.Linear):
    """nn.Linear to the bit, except that inside a `WeightGradStore` its weight gradient waits for `pop`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, exact=True)


class SplitConv1D(nn.Module):
    """The same for GPT-2's Conv1D, a linear layer from `nx` to `nf` features whose weight is stored transposed."""

    def __init__(self, nf: int, nx: int) -> None:
        super().__init__()
        self.nf, self.nx = nf, nx
        self.weight = nn.Parameter(nn.init.normal_(torch.empty(nx, nf), std=0.02))
        self.bias = nn.Parameter(torch.zeros(nf))

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias, transposed=True, exact=True)

    def extra_repr(self) -> str:
        return f"nf={self.nf}, nx={self.nx}"


@dataclass(frozen=True)
class Lora:
    """The children of a LoRA layer, by name or pattern: the layer that it wraps, and its two factors."""

    base: str
    down: str
    up: str
    is_variant: bool
    """Whether it does more than add `up(down(x))`, as DoRA does."""


class LayerKinds:
    """What the parallelisms ask about a model's layers. This knows torch's and ours; `hf/models.py` adds the rest."""

    def is_transposed(self, module: nn.Module) -> bool:
        """Whether this is a linear layer that stores its weight as (`nx` inputs, `nf` outputs)."""
        return type(module) is SplitConv1D

    def is_adapter(self, module: nn.Module) -> bool:
        return False

    def lora(self, module: nn.Module) -> Lora | None:
        return None

    def kept_in_fp32(self, module: nn.Module) -> Iterator[nn.Parameter]:
        """The parameters under `module`, such as routers, that it wants computed in fp32 when the rest are in bf16."""
        return iter(())

    def expert_fractions(self, model: nn.Module) -> Iterator[tuple[nn.Module, float]]:
        """Each module within a mixture's experts, with the fraction of tokens that reach it."""
        return iter(())

    def has_linear_forward(self, module: nn.Module) -> bool:
        """Whether the module's class computes nothing but an affine map."""
        return self.is_transposed(module) or type(module).forward is nn.Linear.forward

    def base_layer(self, module: nn.Module) -> nn.Module:
        """The layer under a LoRA adapter, or the module itself."""
        return module.get_submodule(lora.base) if (lora := self.lora(module)) else module

    def output_dim(self, module: nn.Module) -> int | None:
        """The dimension of a linear layer's weight that runs over its outputs; None for any other module."""
        if isinstance(module, nn.Linear):
            return 0
        return 1 if self.is_transposed(module) else None

    def is_linear(self, module: nn.Module) -> bool:
        """Whether this is a linear layer, or a LoRA adapter on one."""
        return self.output_dim(self.base_layer(module)) is not None

    def output_width(self, module: nn.Module) -> int:
        """The number of outputs of a linear layer, which may be under an adapter."""
        layer: Any = self.base_layer(module)
        return layer.out_features if self.output_dim(layer) == 0 else layer.nf


TORCH_LAYERS = LayerKinds()


def convert(model: nn.Module, kinds: LayerKinds = TORCH_LAYERS) -> None:
    """Give each stock linear layer and embedding that has no kernel yet one that can defer its weight gradient."""
    for module in model.modules():
        if not patch.is_stock(module) or Level.KERNEL in patch.levels(module) or isinstance(module, SplitConv1D):
            continue
        if kinds.has_linear_forward(module):
            patch.set_kernel(module, partial(_linear_forward, kinds.is_transposed(module)))
        elif isinstance(module, nn.Embedding) and type(module).forward is nn.Embedding.forward:
            patch.set_kernel(module, _embedding_forward)


def _linear_forward(transposed: bool, module: Any, input: Tensor) -> Tensor:
    return linear(input, module.weight, module.bias, transposed)


def _embedding_forward(module: nn.Embedding, input: Tensor) -> Tensor:
    if module.sparse or module.scale_grad_by_freq or module.max_norm is not None:
        return type(module).forward(module, input)
    return embedding(input, module.weight, module.padding_idx)
