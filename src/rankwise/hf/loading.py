"""Opens transformers models without reading their weights, and never unpickles a file."""

import json
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.checkpoint.sharded_state import StateMetadata
from rankwise.checkpoint.tensor_files import Stored, TensorFiles
from rankwise.distributed import rng
from rankwise.errors import InputError
from rankwise.hf.models import is_transformers_model, unwrapped
from rankwise.hf.new_weights import initialize_new_weights
from rankwise.hf.stored_keys import under_own_keys

WEIGHTS_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
ADAPTER_FILE, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"
_LONGEST_REASON = 240


@dataclass(frozen=True)
class Towers:
    """The rest of a multimodal model, where `AutoModelForCausalLM` builds only its language model, as for Qwen3.5.

    Training on text never reaches these weights, so they stay in their files until the export.
    """

    whole: Any
    """The multimodal model, on the meta device."""
    keys: dict[str, str]
    """The language model's key for each key of `whole` that it has."""
    tensors: dict[str, Tensor]
    """The values of all other keys."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def open_model(
    name: str | Path, random_weights: bool = False, *, towers: bool = True
) -> tuple[nn.Module, TensorFiles | None]:
    """A causal language model in fp32, and the files that hold its weights.

    The model is on the meta device, unless its weights are random or stored in a form that only transformers can
    convert. Then it is whole, and there are no files. With `towers`, the language model of a multimodal model
    carries the rest in `model.towers`, for the export.
    """
    with rng.fork(seed=0):
        model, weights = (build_model(name, "cpu"), None) if random_weights else _open_stored(name)
        if towers and (found := _open_towers(name, model, random_weights)):
            vars(model)["towers"] = found
    return model, weights


def register_unpickled(model: nn.Module) -> None:
    """A class's constructor tells transformers which side outputs it has. Without that, router logits are lost."""
    base = unwrapped(model)
    with torch.device("meta"):
        _compat.build_from_config(type(base), deepcopy(base.config), torch.float32)


def _open_stored(name: str | Path) -> tuple[nn.Module, TensorFiles | None]:
    from transformers import AutoModelForCausalLM

    model = build_model(name)
    weights = match_weights(model, weight_files(name))
    if len(weights.tensors) == len(StateMetadata.of(model).shapes):
        compute_buffers(model)
        return model, weights
    model, missing = _from_pretrained(AutoModelForCausalLM, name)
    if missing:
        raise InputError(f"{name} lacks {len(missing)} of its model's weights, first {missing[0]}. Use a whole model.")
    return model.train(), None


def _open_towers(name: str | Path, model: Any, random_weights: bool) -> Towers | None:
    """None if `model` is all that `name` holds."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    if type(config) is type(model.config) or type(config) not in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    auto_class = transformers.AutoModelForImageTextToText
    with torch.device("cpu" if random_weights else "meta"):
        whole = auto_class.from_config(config, dtype=torch.float32)
    keys = _language_keys(whole, model)
    others = {key: first for key, first in StateMetadata.of(whole).names.items() if key not in keys}
    if not random_weights:
        stored = match_weights(whole, weight_files(name)).tensors
        if stored.keys().isdisjoint(others.values()):
            return None
        if all(first in stored and len(stored[first].parts) == 1 for first in others.values()):
            # Mapped now, so that the files may be replaced or removed during the run.
            mapped = {key: stored[first].parts[0].mapped().view(stored[first].shape) for key, first in others.items()}
            return Towers(whole, keys, mapped)
        whole, missing = _from_pretrained(auto_class, name, dtype="auto")
        others = {key: first for key, first in others.items() if key not in missing}
    state = whole.state_dict()
    return Towers(whole.to("meta"), keys, {key: state[key] for key in others})


def _language_keys(whole: Any, language_model: Any) -> dict[str, str]:
    """`Towers.keys`. The head is found by its role, and the decoder by its class."""
    keys: dict[str, str] = {}
    for name, child in language_model.named_children():
        is_head = child is language_model.get_output_embeddings()
        for path, module in whole.named_modules():
            if module is whole.get_output_embeddings() if is_head else type(module) is type(child):
                keys |= {f"{path}.{key}": f"{name}.{key}" for key in child.state_dict()}
                break
    return keys


def _from_pretrained(auto_class: Any, name: str | Path, dtype: Any = torch.float32) -> tuple[Any, list[str]]:
    """The model, and the keys that its files lack."""
    with explaining_open(name, "weights"):
        model, found = auto_class.from_pretrained(name, dtype=dtype, use_safetensors=True, output_loading_info=True)
    return model, sorted(found["missing_keys"])


def absolute_name(name: str) -> str:
    """`name` is a path, or else a name such as a hub model's."""
    return str(Path(name).resolve()) if name and Path(name).exists() else name


def base_of(name: str | Path) -> str | None:
    """The base model's name if `name` is a PEFT adapter, and otherwise None."""
    return _read_base(name) if Path(name).exists() else _read_hub_base(name)


def _read_base(name: str | Path) -> str | None:
    with explaining_open(name, "config"):
        file = _compat.find_model_file(name, ADAPTER_CONFIG)
        base = file and json.loads(Path(file).read_bytes()).get("base_model_name_or_path")
    if file and not (base and isinstance(base, str)):
        raise InputError(f"The adapter {name} names no base model. Set base_model_name_or_path in {ADAPTER_CONFIG}.")
    return base


_read_hub_base = cache(_read_base)  # each call is a request


def build_model(name: str | Path, device: str = "meta") -> nn.Module:
    """The model that `name`'s config describes, or an adapter's base model. No weights are fetched."""
    import transformers
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    name = base_of(name) or name
    with explaining_open(name, "config"):
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    # transformers gives BERT and its kin a causal head too, but their attention would see the answers.
    is_encoder = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not any(
        getattr(config, flag, False) for flag in ("is_decoder", "causal")
    )
    if is_encoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise InputError(f"{name} is a {config.model_type} model. Use a causal language model, such as GPT-2 or Llama.")
    if getattr(config, "quantization_config", None):
        raise InputError(f"{name} is quantized. Use the model's floating-point weights.")
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    if find_file(name, "generation_config.json"):
        with explaining_open(name, "generation config"):
            model.generation_config = GenerationConfig.from_pretrained(name)
    return model


def stored_weights(model: nn.Module, name: str | Path) -> TensorFiles:
    """`match_weights` for a safetensors file, a model folder or a hub model."""
    return match_weights(model, [Path(name)] if Path(name).is_file() else weight_files(name))


def find_weights(model: nn.Module, name: str | Path) -> TensorFiles:
    """The stored tensor for each of a meta model's own. A new head or an adapter, which has none, is initialised."""
    weights = stored_weights(model, name)
    initialize_new_weights(model, weights)
    shapes = StateMetadata.of(model).shapes
    for key, tensor in model.state_dict().items():
        if tensor.is_meta and key in shapes and key not in weights.tensors:
            raise InputError(
                f"{name} holds no tensor {key} of shape {list(shapes[key])} that can be read as it is. "
                "Pass the weights of this very model, or load it whole and leave out weights=."
            )
    return weights


def compute_buffers(model: Any) -> None:
    """Compute the buffers that no file holds, such as rotary tables, the way that `from_pretrained` does."""
    stored = model.state_dict().keys()
    names = [name for name, buffer in model.named_buffers() if buffer.is_meta and name not in stored]
    if not names:
        return
    if not is_transformers_model(model):
        raise InputError(f"The buffer {names[0]} is on the meta device, and no file holds it. Build it on the CPU.")
    for name in names:
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, torch.zeros_like(model.get_buffer(name), device="cpu"))
    with rng.fork():
        for module in model.modules():
            # Leave alone the modules whose weights are real, such as a LoRA adapter's.
            _compat.set_initialized(module, any(not weight.is_meta for weight in module.parameters(recurse=False)))
        model.initialize_weights()


def match_weights(model: nn.Module, files: list[Path]) -> TensorFiles:
    """The stored tensors that can be read in parts, under the model's own names."""
    stored, metadata = TensorFiles.of_whole_tensors(files).tensors, StateMetadata.of(model)
    found: dict[str, list[Stored]] = {}
    for key, tensor in under_own_keys(model, stored):
        if (name := metadata.names.get(key)) and tensor.shape == metadata.shapes[name]:
            found.setdefault(name, []).append(tensor)
    # A tie stored twice may hold two different tensors, which transformers would untie.
    return TensorFiles({name: first for name, (first, *others) in found.items() if all(map(first.equals, others))})


def weight_files(name: str | Path) -> list[Path]:
    if single := find_file(name, WEIGHTS_FILE):
        return [single]
    if not (index := find_file(name, INDEX_FILE)):
        raise InputError(
            f"{name} has no {WEIGHTS_FILE}. Only safetensors weights are read, since loading a pickle can run code: "
            "save the model with save_pretrained()."
        )
    with explaining_open(name, "weights"):
        file_names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    return [find_file(name, file_name) or index.with_name(file_name) for file_name in file_names]


def find_file(name: str | Path, file_name: str) -> Path | None:
    with explaining_open(name, file_name):
        path = _compat.find_model_file(name, file_name)
    return Path(path) if path else None


@contextmanager
def explaining_open(name: str | Path, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers and the hub client raise many unrelated types
        reason = textwrap.shorten(str(error), _LONGEST_REASON)
        place = "" if Path(name).is_dir() else ": it is not a folder, and huggingface.co did not give it"
        raise InputError(
            f"Cannot open the {what} of the model {str(name)!r}{place}. ({reason})\n"
            "Give a folder written by save_pretrained(), or check the model's name."
        ) from None
