"""Merges an adapter into its base model with PEFT's own code, a few layers at a time."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.errors import InputError
from rankwise.hf.adapters import Adapter, meta_copy
from rankwise.hf.dtypes import widened
from rankwise.hf.model_files import TrainedWeights
from rankwise.hf.models import HF_LAYERS, PEFT_PREFIX, unwrapped
from rankwise.shards import Shard, whole_box, within


def merged_copy(model: Any, values: Mapping[str, Tensor]) -> Any:
    """The plain model, from a `meta_copy`. It changes the base layers' `values` in place."""
    clone = meta_copy(model, values)
    base = unwrapped(clone)
    base.config = copy.deepcopy(base.config)  # PEFT unties it if the values are separate tensors
    with warnings.catch_warnings(action="ignore"):
        return clone.merge_and_unload()


class MergedWeights(TrainedWeights):
    """The trained tensors by the `state_dict` keys of `model`, which is the plain model on the meta device."""

    def __init__(self, adapter: Adapter | None, trained: TrainedWeights) -> None:
        if adapter is None or not hasattr(adapter.meta_model, "merge_and_unload"):
            raise InputError("merge=True needs a model from get_peft_model() whose adapter PEFT can merge, as LoRA.")
        self._adapter, self._trained, self.file_count = adapter, trained, trained.file_count
        self.model = merged_copy(adapter.meta_model, {})
        self._meta = self.model.state_dict()
        wrappers = [
            f"{path}."
            for path, module in adapter.meta_model.named_modules()
            if _compat.own_modules(module).keys() & {"base_layer", "original_module"}
        ]
        inside = {wrapper: [key for key in trained.names if key.startswith(wrapper)] for wrapper in wrappers}
        self._sources: dict[str, list[str]] = {}
        self.names = {}
        for key in self._meta:
            peft_key = PEFT_PREFIX + key
            wrapper = next((wrapper for wrapper in wrappers if peft_key.startswith(wrapper)), None)
            self._sources[key] = inside[wrapper] if wrapper else [peft_key]
            self.names[key] = key if wrapper else trained.names[peft_key]
        ties = getattr(self.model, "all_tied_weights_keys", {}).items()
        if any(self.names.get(target) != self.names.get(source) for target, source in ties):
            self.model.config.tie_word_embeddings = False

    def meta(self, key: str) -> Tensor:
        return self._meta[key]

    def gather(self, keys: Iterable[str]) -> dict[str, Tensor]:
        sources = {key: self._sources[key] for key in keys}
        gathered = self._trained.gather(dict.fromkeys(source for each in sources.values() for source in each))
        if not gathered:
            return {}
        # In fp32, so that the sum is rounded once, to the export's dtype.
        values = {key: widened(gathered.pop(key)) for key in list(gathered)}
        merged = merged_copy(self._adapter.meta_model, values).state_dict()
        return {key: merged[key] for key in sources}


@dataclass(frozen=True)
class MergingFiles(TensorFiles):
    """A base model's files by the plain model's names, read as if merged. Only one layer is ever whole in memory."""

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
                each.merge()
        merged = getattr(layer.get_base_layer(), attribute)
        for box, view in shard.boxes(out.detach(), start):
            view.copy_(merged[within(box, whole_box(merged.shape))])
        return None


def _plain(name: str) -> str:
    return name.removeprefix(PEFT_PREFIX).replace(".base_layer", "")
