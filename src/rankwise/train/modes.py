"""Puts a model that arrives in evaluation mode, as `from_pretrained` returns it, in training mode."""

from typing import Any

from torch import nn


def unwrapped(model: Any) -> nn.Module:
    """The model under `torch.compile`'s wrapper and PEFT's."""
    if "_orig_mod" in model._modules:
        return unwrapped(model._orig_mod)
    return unwrapped(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def start_training(model: nn.Module) -> None:
    """Where the model is in training mode already, a submodule in evaluation mode is the user's choice, and stays."""
    if not (model.training and unwrapped(model).training):
        model.train()
