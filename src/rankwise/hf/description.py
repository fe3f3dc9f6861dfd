"""What a save keeps of a transformers model: enough to recognise it, and to build it again for an export."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
import xxhash
from torch import nn

from rankwise import _compat
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.hf import lora
from rankwise.hf.loading import absolute_name
from rankwise.hf.models import is_peft_model, is_transformers_model, unwrapped

# Saving or moving a model changes these keys of its config.
_INCIDENTAL = {_compat.CONFIG_PATH_KEY, "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_TENSORS_SAMPLED, _VALUES_SAMPLED = 32, 256


def describe_model(model: nn.Module) -> str | None:
    """As JSON. None for a model that `rebuild_model` could not make again, such as one of the user's own class."""
    base = unwrapped(model)
    if not is_transformers_model(base) or not type(base).__module__.startswith("transformers.models."):
        return None
    adapters = list(getattr(model, "peft_config", {}).items())
    if adapters and not (is_peft_model(model) and [name for name, _ in adapters] == ["default"]):
        return None
    try:
        description = {
            "class": type(base).__name__,
            "name": base.name_or_path and absolute_name(base.name_or_path),
            "config": base.config.to_dict(),
            "generation_config": base.generation_config.to_dict() if base.can_generate() else None,
            "adapter": adapters[0][1].to_dict() if adapters else None,
        }
        return json.dumps(description, default=sorted)  # PEFT keeps its targets in a set.
    except (TypeError, ValueError):
        return None


def rebuild_model(text: str) -> tuple[nn.Module | None, str]:
    """The model on the meta device, unless this transformers lacks its class, and the name that it was loaded from."""
    import transformers

    description = json.loads(text)
    kind: Any = getattr(transformers, description["class"], None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        return None, ""
    config = kind.config_class.from_dict(description["config"])  # type: ignore[attr-defined]
    config.name_or_path = description["name"]
    with torch.device("meta"):
        model = _compat.build_from_config(kind, config, torch.float32)
    if description["generation_config"]:
        model.generation_config = transformers.GenerationConfig.from_dict(description["generation_config"])
    if description["adapter"]:
        from peft import get_peft_config

        model, _ = lora.attach(model, None, get_peft_config(description["adapter"]))
    return model, description["name"]


@dataclass(frozen=True)
class ModelIdentity:
    config: dict[str, Any]
    weights: str
    """A checksum of a sample, so that no large model has to be read."""

    @classmethod
    def of(cls, model: Any, files: TensorFiles | None) -> Self:
        """Of what `open_model` returned."""
        names = sorted(name for name, _ in model.named_parameters())
        digest = xxhash.xxh3_128()
        for name in names[:: -(-len(names) // _TENSORS_SAMPLED)]:
            tensor = files.tensors[name].parts[0].mapped() if files else model.get_parameter(name).detach()
            digest.update(tensor.flatten()[:_VALUES_SAMPLED].float().numpy().tobytes())
        return cls(config_of(model), digest.hexdigest())


def config_of(model: Any) -> dict[str, Any]:
    return json.loads(model.config.to_json_string(use_diff=False))


def config_differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Each key with both its values. A key that only one has comes from another release of transformers."""
    for key in sorted(first.keys() & second.keys() - _INCIDENTAL):
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            inner = config_differences(first[key], second[key])
            yield from ((f"{key}.{name}", one, other) for name, one, other in inner)
        elif first[key] != second[key]:
            yield key, first[key], second[key]
