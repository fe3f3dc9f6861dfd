"""The files of a whole exported model: safetensors under the hub's keys, their index, and the configs."""

import copy
import json
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from rankwise import _compat
from rankwise.batching import batched_by_size
from rankwise.checkpoint.folder import write_tensors
from rankwise.errors import TrainingError
from rankwise.hf.dtypes import pretrained_dtypes
from rankwise.hf.loading import INDEX_FILE, WEIGHTS_FILE, Towers
from rankwise.hf.models import is_transformers_model
from rankwise.hf.stored_keys import StoredKeys

_FILE_BYTES = (32 << 20, 2 << 30)  # a file holds one share of the model, kept within these bounds


class WholeTensors(Protocol):
    """`ShardedTensors`, or a save's."""

    names: dict[str, str]
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, torch.dtype]

    def gather(self, names: Iterable[str]) -> dict[str, Tensor]: ...


class TrainedWeights:
    """The trained tensors by `state_dict` key. They are written to about `file_count` files, one at a time."""

    def __init__(self, tensors: WholeTensors, file_count: int) -> None:
        self._tensors, self.file_count = tensors, file_count
        # `from_pretrained` would not know the name that torch.compile's wrapper adds.
        self.names = {key.replace(f"{_compat.COMPILED_CHILD}.", ""): name for key, name in self._tensors.names.items()}

    def meta(self, key: str) -> Tensor:
        name = self.names[key]
        return torch.empty(self._tensors.shapes[name], dtype=self._tensors.dtypes[name], device="meta")

    def gather(self, keys: Iterable[str]) -> dict[str, Tensor]:
        """Collective. Only rank 0 gets them. Tied keys get a copy each, since safetensors stores no aliases."""
        return {key: tensor for key in keys for tensor in self._tensors.gather([self.names[key]]).values()}


class ModelFiles:
    """Rank 0's part in exporting a whole model: which tensors go into which file, under which keys and dtypes."""

    def __init__(self, model: Any, weights: TrainedWeights, dtype: torch.dtype | None, draft: Path) -> None:
        towers = vars(model).get("towers")
        if not isinstance(towers, Towers):
            towers = Towers(model, {key: key for key in weights.names}, {})
        self._model, self._towers, self._draft = model, towers, draft
        whole = towers.whole
        meta = {key: weights.meta(trained) for key, trained in towers.keys.items()}
        # Towers are stored as narrowly as the hub has them, and are widened with the rest.
        self._dtype = dtype or _widest(whole, meta)
        meta |= {key: cast(key, tensor.to("meta"), self._dtype) for key, tensor in towers.tensors.items()}
        for key in _left_out(whole, {key: weights.names[trained] for key, trained in towers.keys.items()}):
            meta.pop(key, None)
        dtypes = pretrained_dtypes(whole, dtype, meta) if dtype else {}
        self._meta = {key: cast(key, tensor, dtypes.get(key)) for key, tensor in meta.items()}
        self._stored = StoredKeys(whole, self._meta) if is_transformers_model(whole) else None
        self._files = self._pack(self._stored.groups if self._stored else [[key] for key in meta], weights.file_count)
        self._weight_map: dict[str, str] = {}

    def _pack(self, groups: list[list[str]], file_count: int) -> list[list[str]]:
        def nbytes(keys: Iterable[str]) -> int:
            return sum(self._meta[key].nbytes for key in keys)

        limit = min(max(nbytes(self._meta) / file_count, _FILE_BYTES[0]), _FILE_BYTES[1])
        return [list(chain(*batch)) for batch in batched_by_size(groups, nbytes, limit)]

    def needed(self) -> list[list[str]]:
        """For each file, the keys to gather."""
        return [[self._towers.keys[key] for key in keys if key in self._towers.keys] for keys in self._files]

    def write(self, number: int, gathered: dict[str, Tensor]) -> None:
        trained, count, tensors = self._towers.keys, len(self._files), {}
        for key in self._files[number]:
            tensor = gathered.pop(trained[key]) if key in trained else self._towers.tensors[key].clone()
            tensors[key] = cast(key, tensor, self._meta[key].dtype)
        tensors = self._stored.convert(tensors) if self._stored else tensors
        file_name = WEIGHTS_FILE if count == 1 else f"model-{number + 1:05}-of-{count:05}.safetensors"
        write_tensors(self._draft / file_name, tensors)
        self._weight_map |= dict.fromkeys(tensors, file_name)

    def finish(self) -> None:
        if len(self._files) > 1:
            metadata = {"total_size": sum(tensor.nbytes for tensor in self._meta.values())}
            index = {"metadata": metadata, "weight_map": self._weight_map}
            (self._draft / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
        if is_transformers_model(self._model):
            _write_config(self._towers.whole, self._dtype, self._draft)
            if self._model.can_generate():
                _write_generation_config(self._model.generation_config, self._draft)


def _left_out(model: Any, names: Mapping[str, str]) -> list[str]:
    """The keys that the loader fills from a tied one, or builds itself. `names` is equal for tied keys."""
    if not is_transformers_model(model):
        first: dict[str, str] = {}
        return [key for key, name in names.items() if first.setdefault(name, key) != key]
    ties = getattr(model, "all_tied_weights_keys", {})
    tied = [target for target, source in ties.items() if target in names and names[target] == names.get(source)]
    return [*tied, *_compat.keys_ignored_on_save(model)]


def _widest(model: Any, meta: Mapping[str, Tensor]) -> torch.dtype:
    """The config's dtype, in which `from_pretrained` loses nothing."""
    floats = {key: tensor.dtype for key, tensor in meta.items() if tensor.is_floating_point()}
    for dtype in sorted(set(floats.values()), key=lambda dtype: dtype.itemsize):
        loaded = pretrained_dtypes(model, dtype, floats)
        if all(held == loaded[key] or held.itemsize < loaded[key].itemsize for key, held in floats.items()):
            return dtype
    return torch.float32


def cast(key: str, tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    if dtype is None or dtype == tensor.dtype or not tensor.is_floating_point():
        return tensor
    result = tensor.to(dtype)
    if not tensor.is_meta and not result.sum().isfinite() and (overflows := result.isinf() & tensor.isfinite()).any():
        raise TrainingError(
            f"{key} holds {tensor[overflows][0]:.3g}, which is not finite in {dtype}. Nothing was exported. "
            "Export in a wider dtype."
        )
    return result


def _write_config(model: Any, dtype: torch.dtype, draft: Path) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], dtype
    for name in config.sub_configs:
        if getattr(inner := getattr(config, name, None), "dtype", None) is not None:
            inner.dtype = dtype  # type: ignore[union-attr]
    if _compat.has_custom_code(model):
        custom_object_save(model, draft, config=config)
    config.save_pretrained(draft)


def _write_generation_config(config: Any, draft: Path) -> None:
    try:
        config.save_pretrained(draft)
    except ValueError:  # Settings that contradict each other are no reason to lose a run.
        config.to_json_file(draft / "generation_config.json")
