"""The rest of a multimodal model, where `AutoModelForCausalLM` builds only its language model, as for Qwen3.5."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor


@dataclass(frozen=True)
class Towers:
    """Training on text never reaches these weights, so they stay in their files until the export."""

    whole: Any
    """The multimodal model, on the meta device."""
    keys: dict[str, str]
    """The language model's key for each key of `whole` that it has."""
    tensors: dict[str, Tensor]
    """The values of all other keys."""

    def __deepcopy__(self, _memo: object) -> Self:
        return self


def language_keys(whole: Any, language_model: Any) -> dict[str, str]:
    """`Towers.keys`. The head is found by its role, and the decoder by its class."""
    keys: dict[str, str] = {}
    for name, child in language_model.named_children():
        is_head = child is language_model.get_output_embeddings()
        for path, module in whole.named_modules():
            if module is whole.get_output_embeddings() if is_head else type(module) is type(child):
                keys |= {f"{path}.{key}": f"{name}.{key}" for key in child.state_dict()}
                break
    return keys
