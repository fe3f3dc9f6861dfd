"""`optimize`: gives an unmodified model our kernels, wherever they compute what its own modules do."""

from typing import TypeVar

from torch import nn

from rankwise.errors import InputError
from rankwise.hf.attention import use_attention
from rankwise.hf.expert_lora import convert_parameter_adapters
from rankwise.hf.experts import convert_experts
from rankwise.hf.fusion import fuse
from rankwise.hf.models import HF_LAYERS
from rankwise.ops.layers import convert

Model = TypeVar("Model", bound=nn.Module)


def optimize(model: Model) -> Model:
    """Run `model` on rankwise's kernels, in place and with no ranks. Returns the model.

    Its classes, parameters and state dict stay as they are. Call it again after adding modules, as PEFT does.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"optimize takes a torch.nn.Module, not {type(model).__name__}.")
    convert(model, HF_LAYERS)
    convert_experts(model)
    fuse(model)
    use_attention(model)
    convert_parameter_adapters(model)
    return model
