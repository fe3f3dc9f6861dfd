"""Writes the folder that `save_pretrained` would, a file at a time, so that no rank holds the whole model."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from rankwise.checkpoint import publishing
from rankwise.checkpoint.folder import writing
from rankwise.checkpoint.sharded_state import LocalShard, StateMetadata
from rankwise.distributed.agreement import on_all_ranks, on_first_rank
from rankwise.distributed.roles import Roles
from rankwise.errors import InputError, RankwiseError, UnsupportedError
from rankwise.hf.adapters import Adapter, meta_copy
from rankwise.hf.loading import ADAPTER_CONFIG, ADAPTER_FILE, INDEX_FILE, WEIGHTS_FILE, match_weights, weight_files
from rankwise.hf.merging import MergedWeights
from rankwise.hf.model_files import ModelFiles, TrainedWeights, cast
from rankwise.hf.models import is_transformers_model
from rankwise.hf.tokenizer import PROCESSOR_FILES
from rankwise.tables import dtype_name

_SAVING = ("save_pretrained", "push_to_hub", "get_adapter_state_dict")
_MERGING = ("merge_and_unload", "merge_adapter", "unmerge_adapter", "unload", "add_weighted_adapter")
T = TypeVar("T")

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}

# What loaders would pick up from an earlier model in the same folder.
_WEIGHT_FILES = (WEIGHTS_FILE, INDEX_FILE, "model-?????-of-?????.safetensors")
_MODEL_FILES = (
    *_WEIGHT_FILES,
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "pytorch_model-?????-of-?????.bin"),
    *("config.json", "generation_config.json"),
)
_ADAPTER_FILES = (ADAPTER_FILE, "adapter_model.bin", ADAPTER_CONFIG)
_TOKENIZER_FILES = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model"),
    *("chat_template.jinja", "additional_chat_templates/*.jinja"),
    *PROCESSOR_FILES,
)


def refuse_partial_saves(
    model: nn.Module,
    metadata: StateMetadata,
    adapter: Adapter | None,
    roles: Roles,
    zero: int,
    compute_dtype: torch.dtype | None,
) -> None:
    """Unless the modules hold the whole trained weights, as under plain data parallelism."""
    causes = {
        f"tp={roles.tensor.size}": roles.tensor.size > 1,
        f"ep={roles.expert.size}": roles.expert.size > 1,
        f"pp={roles.pipeline.size}": roles.pipeline.size > 1,
        "zero=3": zero == 3,
        'precision="bf16"': compute_dtype is not None,  # the modules hold rounded copies
    }
    if not (cause := next((setting for setting, applies in causes.items() if applies), None)):
        return
    for module in model.modules():
        kind = type(module)
        if hasattr(kind, "save_pretrained") or hasattr(kind, "merge_and_unload"):
            for method in (name for name in (*_SAVING, *_MERGING) if hasattr(kind, name)):
                vars(module)[method] = partial(_refuse, method, cause)
    if hasattr(type(model), "save_pretrained"):
        vars(model)["save_pretrained"] = partial(_save_given_weights, model, metadata, adapter, cause)


def _refuse(method: str, cause: str, /, *_args: Any, **_kwargs: Any) -> NoReturn:
    then = "" if method == "save_pretrained" else f", load that folder, and call {method}() on the result"
    raise UnsupportedError(
        f"{method}() needs the whole trained weights, and with {cause} this rank's model does not hold them. "
        f"Call trainer.export(path) on every rank{then}."
    )


def _save_given_weights(
    model: Any, metadata: StateMetadata, adapter: Adapter | None, cause: str, /, *args: Any, **kwargs: Any
) -> None:
    """`save_pretrained(path, state_dict=trainer.full_state_dict())` is right on any layout."""
    state = kwargs.get("state_dict")
    if state is not None and kwargs.get("is_main_process") is False:
        return
    shapes = {key: metadata.shapes[name] for key, name in metadata.names.items()}
    if state is None or not all(key in state and state[key].shape == shape for key, shape in shapes.items()):
        _refuse("save_pretrained", cause)
    type(model).save_pretrained(meta_copy(adapter.meta_model, state) if adapter else model, *args, **kwargs)


def write_folder(
    model: Any,
    adapter: Adapter | None,
    weights: TrainedWeights,
    local_shards: Iterable[LocalShard],
    path: Path,
    dtype: Any,
    tokenizer: Any,
    merge: bool,
) -> None:
    """Collective. All files are written aside and published at once, so `path` holds the old model or the new.

    `local_shards` are read only to recognise an adapter's base in `path`.
    """
    dtype = on_first_rank(partial(_check_arguments, dtype, tokenizer))
    if merge:
        weights = MergedWeights(adapter, weights)
        model, adapter = weights.model, None
    draft = _write_once(path, partial(publishing.begin, path))
    try:
        obsolete: tuple[str, ...]
        if adapter:
            _write_adapter(adapter, weights, dtype, draft)
            obsolete = _ADAPTER_FILES + (() if _holds_base_model(path, adapter, local_shards) else _MODEL_FILES)
        else:
            _write_model(model, weights, dtype, draft)
            obsolete = _ADAPTER_FILES + _MODEL_FILES if is_transformers_model(model) else _WEIGHT_FILES
        _write_once(path, partial(_publish, draft, path, obsolete, tokenizer))
    finally:
        if dist.get_rank() == 0:
            with suppress(OSError):  # the links work as they are, and the next export tries again
                publishing.finalize(path)


def _check_arguments(dtype: Any, tokenizer: Any) -> torch.dtype | None:
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise InputError(f"tokenizer= is a {type(tokenizer).__name__}. Pass a transformers tokenizer or processor.")
    for name, known in _DTYPES.items():
        if dtype in (name, known, dtype_name(known)):
            return known
    if dtype is not None:
        raise InputError(f"Cannot export as dtype={dtype!r}. Use {', '.join(_DTYPES)}, or the same torch.dtype.")
    return None


def _write_once(path: Path, work: Callable[[], T]) -> T:
    """Run `work` on rank 0. Any error reaches every rank."""

    def attempt() -> T:
        with writing(path):
            try:
                return work()
            except RankwiseError:
                raise
            except Exception as error:  # on a full disk, tokenizers raises a bare Exception
                raise OSError(str(error)) from error

    return on_first_rank(attempt)


def _write_model(model: Any, weights: TrainedWeights, dtype: torch.dtype | None, draft: Path) -> None:
    files: Any = None

    def plan() -> list[list[str]]:
        nonlocal files
        files = ModelFiles(model, weights, dtype, draft)
        return files.needed()

    for number, keys in enumerate(_write_once(draft, plan)):
        _write_once(draft, partial(lambda *args: files.write(*args), number, weights.gather(keys)))
    _write_once(draft, lambda: files.finish())


def _write_adapter(adapter: Adapter, weights: TrainedWeights, dtype: torch.dtype | None, draft: Path) -> None:
    tensors = weights.gather(adapter.keys)
    tensors |= weights.gather(_write_once(draft, partial(adapter.further_keys, tensors)))
    _write_once(draft, lambda: adapter.write({key: cast(key, it, dtype) for key, it in tensors.items()}, draft))


def _holds_base_model(path: Path, adapter: Adapter, local_shards: Iterable[LocalShard]) -> bool:
    """Whether the model in `path` is the one that the adapter applies to, and so must stay."""

    def compare() -> bool:
        if any(Path(name).resolve() == path.resolve() for name in adapter.base_names()):
            return True
        try:
            files = match_weights(adapter.meta_model, weight_files(path))
        except InputError:
            return False

        frozen = (each for each in local_shards if each.name not in adapter.keys and each.name in files.tensors)
        return bool(files.tensors) and all(files.holds(it.name, it.shard, it.tensor, it.start) for it in frozen)

    return all(on_all_ranks(compare))


def _publish(draft: Path, path: Path, obsolete: tuple[str, ...], tokenizer: Any) -> None:
    if tokenizer is not None:
        tokenizer.save_pretrained(draft)
        obsolete += _TOKENIZER_FILES
    if (path / "README.md").exists():  # PEFT's blank model card must not replace the user's
        (draft / "README.md").unlink(missing_ok=True)
    publishing.publish(path, [file for pattern in obsolete for file in path.glob(pattern) if not file.is_dir()])
    publishing.finalize(path)
