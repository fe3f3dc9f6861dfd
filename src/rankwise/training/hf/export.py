"""Writes a folder that `from_pretrained` opens, a file at a time, so that no rank holds the whole model."""

import copy
import json
import math
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rankwise.training.agreement import gather_from_all, on_first_rank
from rankwise.training.checkpoint.folder import write_tensors, writing
from rankwise.training.hf.loading import INDEX_FILE, WEIGHTS_FILE, is_transformers_model
from rankwise.training.holdings import Holdings, Scattered

_UNFINISHED = ".unfinished-export-"
_FILE_BYTES = (32 << 20, 2 << 30)  # a file holds one rank's share of the model, kept within these bounds


def export(model: Any, holdings: Holdings, path: Path, dtype: Any, tokenizer: Any) -> None:
    """Everything is written beside `path`'s files first, so a failure leaves an earlier export whole."""
    weights = holdings.weights()
    draft = on_first_rank(partial(_make_draft, path))
    try:
        if hasattr(model, "peft_config"):
            _write_adapter(model, holdings, weights, draft)
        else:
            _write_weights(weights, draft)
            on_first_rank(partial(_write_config, model, weights, draft))
        on_first_rank(partial(_write_tokenizer, tokenizer, draft))
        on_first_rank(partial(_publish, draft, path))
    finally:
        if dist.get_rank() == 0:
            shutil.rmtree(draft, ignore_errors=True)


def _make_draft(path: Path) -> Path:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
        for leftover in path.glob(f"{_UNFINISHED}*"):  # of an export that was killed
            shutil.rmtree(leftover)
        return Path(tempfile.mkdtemp(prefix=_UNFINISHED, dir=path))


def _write_weights(weights: Scattered, draft: Path) -> None:
    sizes = {name: math.prod(shape) * weights.dtypes[name].itemsize for name, shape in weights.shapes.items()}
    limit = min(max(sum(sizes.values()) / dist.get_world_size(), _FILE_BYTES[0]), _FILE_BYTES[1])
    files, room = [], -1.0
    for name, size in sizes.items():
        if size > room:
            files.append(list[str]())
            room = limit
        files[-1].append(name)
        room -= size

    weight_map: dict[str, str] = {}
    for number, names in enumerate(files, 1):
        file_name = WEIGHTS_FILE if len(files) == 1 else f"model-{number:05}-of-{len(files):05}.safetensors"
        on_first_rank(partial(_write_file, draft / file_name, weights.gather(names)))
        weight_map |= dict.fromkeys(map(_uncompiled, names), file_name)
    if len(files) > 1:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        on_first_rank(partial(_write_index, draft / INDEX_FILE, index))


def _write_file(file: Path, tensors: dict[str, Tensor]) -> None:
    write_tensors(file, {_uncompiled(name): tensor for name, tensor in tensors.items()})


def _uncompiled(name: str) -> str:
    """`from_pretrained` would not know the name that torch.compile's wrapper adds."""
    return name.replace("_orig_mod.", "")


def _write_index(file: Path, index: dict[str, Any]) -> None:
    with writing(file):
        file.write_text(json.dumps(index, indent=2))


def _write_config(model: Any, weights: Scattered, draft: Path) -> None:
    if not is_transformers_model(model):
        return
    config = copy.deepcopy(model.config)
    config.architectures = [type(getattr(model, "_orig_mod", model)).__name__]
    floats = [dtype for dtype in weights.dtypes.values() if dtype.is_floating_point]
    config.dtype = max(floats, key=floats.count)
    with writing(draft):
        config.save_pretrained(draft)
        if model.can_generate():
            model.generation_config.to_json_file(draft / "generation_config.json")


def _write_adapter(model: Any, holdings: Holdings, weights: Scattered, draft: Path) -> None:
    own = [piece.name for piece in holdings.parameters if piece.tensor.requires_grad]
    trained: dict[str, Tensor] = weights.gather(sorted({name for names in gather_from_all(own) for name in names}))

    def write() -> None:
        with writing(draft):
            model.save_pretrained(draft, state_dict=trained, save_embedding_layers=False)

    on_first_rank(write)


def _write_tokenizer(tokenizer: Any, draft: Path) -> None:
    if tokenizer is not None:
        with writing(draft):
            tokenizer.save_pretrained(draft)


def _publish(draft: Path, path: Path) -> None:
    with writing(path):
        new = {file.replace(path / file.name) for file in sorted(draft.iterdir())}
        old = {path / WEIGHTS_FILE, path / INDEX_FILE, *path.glob("model-*-of-*.safetensors")}
        if old & new:  # from_pretrained would prefer the weight files of an earlier export
            for stale in old - new:
                stale.unlink(missing_ok=True)
