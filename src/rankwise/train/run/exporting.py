"""Exports a save with no trainer: each tensor goes from the save's files to the model's, and no model is filled."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rankwise.checkpoint import folder
from rankwise.checkpoint.base import verify_base
from rankwise.checkpoint.finite import has_diverged
from rankwise.checkpoint.sharded_state import LocalShard, StateMetadata
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.checkpoint.tensors import SavedTensors
from rankwise.distributed.launch import DEFAULT_TIMEOUT, Job, world
from rankwise.errors import InputError, TrainingError
from rankwise.hf.adapters import Adapter, has_adapter
from rankwise.hf.description import config_differences, config_of, rebuild_model
from rankwise.hf.export import write_folder
from rankwise.hf.model_files import TrainedWeights
from rankwise.hf.tokenizer import open_processor, open_tokenizer
from rankwise.shards import Shard
from rankwise.train.run.model import build_trained_model, open_trained_model, resolve_defaults
from rankwise.train.run.options import Options
from rankwise.train.run.resuming import SavedRun

_FILES = 8  # One is in memory at a time.


class _SavedWeights:
    """As `ShardedTensors`, from a save and the base model that it refers to. With no `model`, all that it holds."""

    def __init__(self, saved: SavedTensors, base: TensorFiles, model: nn.Module | None) -> None:
        self._saved, self._base = saved, base
        self.names = {key: saved.first_name(key) for key in (*saved.names, *saved.shapes)}
        self.shapes = saved.shapes | {name: stored.shape for name, stored in base.tensors.items()}
        self.dtypes = {key: saved.dtype(key) for key in saved.shapes} | dict.fromkeys(base.tensors, torch.float32)
        if model is not None:
            metadata = StateMetadata.of(model)
            for name, shape in metadata.parameters.items():
                if self.shapes.get(name) != shape:
                    raise saved.mismatch(name, list(shape))
            for name in sorted(saved.names - metadata.names.keys()):
                if name.rpartition(".")[0] not in metadata.modules:
                    raise saved.mismatch(name, "absent")
            self.names = {key: name for key, name in metadata.names.items() if name in self.shapes}

    def gather(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self._read(name) for name in names}

    def whole_shards(self) -> Iterator[LocalShard]:
        for name in set(self.names.values()):
            yield LocalShard(name, Shard.whole(self.shapes[name]), 0, self._read(name))

    def _read(self, name: str) -> Tensor:
        if name in self._base.tensors:
            return self._base.whole(name, self.dtypes[name])
        values = self._saved.whole(name)
        if has_diverged(values, is_trained=False):  # Release 0.1.0 saved such runs.
            raise TrainingError(f"{name} holds NaN: the run had diverged. Nothing was written. Export an earlier save.")
        return values


def export_save(save: Path, out: Path, model_name: str | None, dtype: str | None, merge: bool | None) -> str:
    """Returns a sentence on what was written."""
    manifest, run = folder.read_manifest(save), None
    for name, recorded in manifest["files"].items():
        folder.verify_file(save / name, recorded)
    with suppress(InputError):  # `trainer.save` wrote it.
        run = SavedRun.read(save)
    given = Options(model=model_name) if model_name else Options()
    options = given.with_defaults(run.flags if run else {})
    model, files, processor = _open(options, run, save, manifest["progress"].get("model"))
    adapter = Adapter(model, files) if model is not None and has_adapter(model) else None
    base = TensorFiles({})
    if (reference := manifest.get("base")) and model is not None:
        if adapter is None:
            raise InputError(f"{save} is of an adapter, and {options.model} is none. Give an export of it as --model.")
        name = options.model or reference["name"]
        base = verify_base(reference, name, adapter.open_base(name), reference["tensors"])
    if merge and adapter is None:
        raise InputError(f"--merge needs an adapter, and {save} names none. Leave it out, or give one as --model.")
    saved = _SavedWeights(SavedTensors(save, manifest), base, model)
    dtype = dtype or (options.export_dtype if run else None)
    merge = options.merge if merge is None else merge
    world.join(Job("export", 0, 1, 0, None, None), world.GroupSettings.checked("rankwise", "cpu", DEFAULT_TIMEOUT))
    try:
        weights = TrainedWeights(saved, _FILES)
        write_folder(model or nn.Module(), adapter, weights, saved.whole_shards(), out, dtype, processor, merge)
    finally:
        world.leave()
    what = "weights" if model is None else "adapter" if adapter and not merge else "model"
    lacks = "config" if model is None else "tokenizer" if processor is None else None
    note = f" There is no {lacks}, since the save does not lead to one: give the model as --model." if lacks else ""
    return f"Wrote the {what} of step {manifest['progress']['steps']} to {out}.{note}"


def _open(
    options: Options, run: SavedRun | None, save: Path, description: str | None
) -> tuple[nn.Module | None, TensorFiles, Any]:
    """The model on the meta device if one is known, its stored weights, and its processor."""
    home = save.resolve().parent.parent
    if not options.model and run and (home / "config.json").is_file():  # Release 0.1.0 did not save the model's name.
        options = options.with_values({"model": str(home)})
    is_gone = "model" not in options.given and Path(options.model).is_absolute() and not Path(options.model).exists()
    if not options.model or (is_gone and description):
        model, name = rebuild_model(description) if description else (None, "")
        return model, TensorFiles({}), _processor(name) if name else None
    options = resolve_defaults(options, "cpu")
    model = files = None
    if not options.random_weights:
        with suppress(*() if options.lora else (InputError,)):  # Only an adapter or towers need stored weights.
            model, files, _ = open_trained_model(options)
    model = model or build_trained_model(options)
    if run and run.model:
        for key, was, now in config_differences(run.model.config, config_of(model)):
            raise InputError(f"{options.model} is not the model of {save}, whose {key} is {was}, not {now}.")
    return model, files or TensorFiles({}), _processor(options.model)


def _processor(name: str) -> Any:
    with suppress(InputError):
        return open_processor(name, open_tokenizer(name))
