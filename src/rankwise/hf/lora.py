"""Adds a LoRA adapter to a model that `open_model` gave, through PEFT: a new one, or one from an adapter folder."""

import copy
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.distributed import rng
from rankwise.errors import InputError
from rankwise.hf.dtypes import pretrained_dtypes
from rankwise.hf.loading import ADAPTER_FILE, absolute_name, base_of, find_file, open_model
from rankwise.hf.merging import MergingFiles, merged_copy
from rankwise.hf.models import embedding_shape, read_sizes
from rankwise.hf.new_weights import PLAIN_INITS, initialize_new_weights
from rankwise.shards import Shard

Opened = tuple[nn.Module, TensorFiles | None]
"""A model, and the files of those of its weights that are on the meta device."""


def new_adapter(model: Any, rank: int, alpha: float, dropout: float, names: Sequence[str]) -> Any:
    """The PEFT config for `model`. `names` are ends of module names; with none, every linear layer but the head."""
    from peft import LoraConfig

    paths = [path for path, _ in model.named_modules()]
    targets = [target for target in names if target != "all-linear"]
    for target in targets:
        if not any(f".{path}".endswith(f".{target}") for path in paths):
            layers = (path for path, it in model.named_modules() if getattr(getattr(it, "weight", 0), "ndim", 0) == 2)
            known = ", ".join(dict.fromkeys(path.rpartition(".")[2] for path in layers))
            raise InputError(f"The LoRA target {target!r} is no layer of this model. Choose from {known}.")
    if targets and len(targets) < len(names):
        raise InputError("The LoRA target all-linear stands alone. Give it, or name each layer.")
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,  # type: ignore[arg-type]
        lora_dropout=dropout,
        target_modules=targets or "all-linear",
    )


def stored_adapter(name: str | Path) -> Any:
    """The PEFT config in an adapter's folder, ready for training."""
    from peft import LoraConfig, PeftConfig

    with _explained(f"open the adapter {name}"):
        config = PeftConfig.from_pretrained(str(name))
    if not isinstance(config, LoraConfig):
        raise InputError(
            f"{name} has a {type(config).__name__}, not a LoRA adapter. Merge it into its base model first."
        )
    config.inference_mode = False
    return config


def attach(model: Any, weights: TensorFiles | None, config: Any, seed: int = 0) -> Opened:
    """`model` with a newly initialised adapter. Its own weights stay where they are."""
    from peft import get_peft_model

    names = {tensor: name for name, tensor in (*model.named_parameters(), *model.named_buffers())}
    with rng.fork(seed=seed):
        # PEFT corrects fan_in_fan_out for each layer by itself, and says so. A tied target is untied when it is merged.
        with warnings.catch_warnings(action="ignore"), _explained("add the adapter"):
            model = get_peft_model(model, copy.deepcopy(config))
        config = model.peft_config["default"]
        config.base_model_name_or_path = absolute_name(config.base_model_name_or_path)  # so that it opens anywhere
        if weights is not None:
            tensors = (*model.named_parameters(), *model.named_buffers())
            old_names = {name: names[tensor] for name, tensor in tensors if names.get(tensor) in weights.tensors}
            weights = TensorFiles({name: weights.tensors[old] for name, old in old_names.items()})
            initialize_new_weights(model, weights)
    return model, weights


def load_adapter(model: Any, weights: TensorFiles | None, name: str | Path) -> Opened:
    """`model` with the trained adapter in the folder or hub repository `name`."""
    from peft import set_peft_model_state_dict

    config, file = stored_adapter(name), find_file(name, ADAPTER_FILE)
    if file is None:
        raise InputError(f"{name} has no {ADAPTER_FILE}. Only safetensors are read, since a pickle can run code.")
    with _explained(f"read {file}"):
        state = load_file(file)
    others = {key: tensor for key, tensor in state.items() if ".lora_" not in key}
    if others or config.init_lora_weights not in PLAIN_INITS:  # The adapter changes the base model itself.
        model, weights = _whole(model, weights), None
        _resize_embeddings(model, others)
    model, weights = attach(model, weights, config)
    with _explained(f"load the adapter {name}"):
        result: Any = set_peft_model_state_dict(model, state)
    if wrong := [key for key in (*result.missing_keys, *result.unexpected_keys) if ".lora_" in key]:
        raise InputError(f"The adapter {name} does not fit its base model, first at {wrong[0]}. Use a whole adapter.")
    return model, weights


def stored_in_bf16(model: nn.Module, weights: TensorFiles) -> list[nn.Parameter]:
    """The parameters that lose nothing in bf16. Frozen and cast to it, they need no fp32 master."""
    return [
        weight
        for name, weight in _loaded_in_bf16(model).items()
        if all(part.mapped().dtype == torch.bfloat16 for part in weights.tensors[name].parts)
    ]


def configured_in_bf16(model: nn.Module, name: str | Path) -> list[nn.Parameter]:
    """As `stored_in_bf16`, going by the config of the model `name`, for an estimate that reads no weights."""
    return list(_loaded_in_bf16(model).values()) if read_sizes(str(name))[3] == torch.bfloat16 else []


def _loaded_in_bf16(model: nn.Module) -> dict[str, nn.Parameter]:
    dtypes = pretrained_dtypes(model, torch.bfloat16, weights := dict(model.named_parameters()))
    return {name: weight for name, weight in weights.items() if dtypes[name] == torch.bfloat16}


def open_for_inference(name: str | Path) -> Opened:
    """As `open_model`. An adapter is merged into its base model, which then decodes as fast as without it."""
    model, weights = open_model(base_of(name) or name, towers=False)
    if base_of(name) is None:
        return model, weights
    model, weights = load_adapter(model, weights, name)
    first = dict(model.named_parameters()) | dict(model.named_buffers())
    every = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    wrapped = {id(tensor) for key, tensor in every.items() if ".base_layer." in key}
    tied = {key: tensor for key, tensor in every.items() if key not in first}
    if weights is not None and wrapped.isdisjoint(map(id, tied.values())):
        made = {key: tensor for key, tensor in every.items() if not tensor.is_meta and ".lora_" not in key}
        return merged_copy(model, made), MergingFiles.of(model, weights)
    _whole(model, weights)
    # A tie's further names get copies, so that merging into the head leaves the embedding alone.
    copies = {key: it.clone() if id(it) in wrapped else it for key, it in tied.items()}
    return merged_copy(model, first | copies), None


def _whole(model: nn.Module, weights: TensorFiles | None) -> nn.Module:
    if weights is not None:
        for name, weight in model.named_parameters():
            if name in weights.tensors:
                weights.materialize(name, weight, Shard.whole(weight.shape), torch.device("cpu"))
        weights.fill_buffers(model, torch.device("cpu"))
    return model


def _resize_embeddings(model: Any, state: dict[str, torch.Tensor]) -> None:
    """An adapter that was trained with added tokens holds the whole, longer embedding."""
    path = next(path for path, module in model.named_modules() if module is model.get_input_embeddings())
    for key, tensor in state.items():
        if key.replace(".base_layer", "").endswith(f".{path}.weight") and len(tensor) != embedding_shape(model)[0]:
            model.resize_token_embeddings(len(tensor), mean_resizing=False)


@contextmanager
def _explained(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # PEFT and safetensors raise many unrelated types
        raise InputError(f"Cannot {action}: {textwrap.shorten(str(error), 300)}") from None
