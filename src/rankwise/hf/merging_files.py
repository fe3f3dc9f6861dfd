"""A base model's files, read as if an adapter had been merged into them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.hf.adapters import meta_copy
from rankwise.hf.models import HF_LAYERS, PEFT_PREFIX
from rankwise.shards import Shard, whole_box, within


@dataclass(frozen=True)
class MergingFiles(TensorFiles):
    """By the plain model's names. Only one layer is ever whole in memory, while PEFT merges it."""

    layers: Mapping[str, nn.Module]
    """PEFT's, by their paths in the plain model."""

    @classmethod
    def of(cls, model: nn.Module, weights: TensorFiles) -> Self:
        """`weights` are those of the PEFT `model` that are on the meta device."""
        outermost = ((path, each) for path, each in model.named_modules() if "base_layer" not in path)
        layers = {_plain(path): each for path, each in outermost if HF_LAYERS.is_adapter(each)}
        return cls({_plain(name): stored for name, stored in weights.tensors.items()}, layers)

    @torch.no_grad()
    def read(self, name: str, shard: Shard, out: Tensor, start: int = 0) -> None:
        path, _, attribute = name.rpartition(".")
        if path not in self.layers:
            return super().read(name, shard, out, start)
        values = {}
        for key, tensor in self.layers[path].state_dict().items():
            values[key] = torch.empty_like(tensor, device="cpu") if tensor.is_meta else tensor
            if tensor.is_meta:
                super().read(_plain(f"{path}.{key}"), Shard.whole(tensor.shape), values[key])
        layer: Any = meta_copy(self.layers[path], values)
        with warnings.catch_warnings(action="ignore"):
            for each in filter(HF_LAYERS.is_adapter, layer.modules()):
                each.merge()  # type: ignore[operator]
        merged = getattr(layer.get_base_layer(), attribute)
        for box, view in shard.boxes(out.detach(), start):
            view.copy_(merged[within(box, whole_box(merged.shape))])
        return None


def _plain(name: str) -> str:
    return name.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
