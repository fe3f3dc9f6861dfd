"""What a save keeps of a transformers model's class and configs, so that it can be exported with nothing else."""

import json
from typing import Any

import torch
from torch import nn

from rankwise import _compat
from rankwise.hf import lora
from rankwise.hf.loading import absolute_name
from rankwise.hf.models import is_peft_model, is_transformers_model, unwrapped


def describe_model(model: nn.Module) -> str | None:
    """As JSON. None for a model that `rebuild_model` could not make again, such as one of the user's own class."""
    base: Any = unwrapped(model)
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
