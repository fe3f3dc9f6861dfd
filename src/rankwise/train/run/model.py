"""The model that `rankwise train` trains, with its adapter, and the defaults that depend on it or on the hardware."""

from typing import Any

from torch import nn

from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.distributed.launch.resources import has_bf16
from rankwise.errors import InputError
from rankwise.hf import lora
from rankwise.hf.balancing import default_balancing_weight
from rankwise.hf.description import ModelIdentity
from rankwise.hf.loading import base_of, build_model, open_model
from rankwise.train.run.options import Options, flag

# An adapter starts at zero and has few weights, so it needs larger steps.
_DEFAULT_LR, _DEFAULT_LORA_LR = 1e-4, 5e-4


def resolve_defaults(options: Options, device: str) -> Options:
    """`options` with the numbers that are saved: the adapter's settings, the learning rate and the precision."""
    found: dict[str, Any] = {}
    if base_of(options.model):
        found |= _stored_settings(options)
    elif options.lora:
        found["lora_alpha"] = options.lora_alpha or 2.0 * options.lora
    elif given := [name for name in ("lora_alpha", "lora_dropout", "lora_targets", "merge") if getattr(options, name)]:
        raise InputError(f"{flag(given[0])} needs an adapter. Add --lora with its rank, such as --lora 16.")
    if options.lr is None:
        found["lr"] = _DEFAULT_LORA_LR if found else _DEFAULT_LR
    if options.precision == "auto":
        found["precision"] = "bf16" if has_bf16(device) else "fp32"
    return options.with_values(found)


def resolve_balancing(options: Options, model: nn.Module, is_new: bool) -> Options:
    """An untrained router collapses onto a few experts without the balancing loss, so random weights turn it on."""
    default = default_balancing_weight(model)
    if options.router_aux_loss_coef and default is None:
        raise InputError(f"--model {options.model} has no router balancing loss. Leave out --router-aux-loss-coef.")
    if options.router_aux_loss_coef is None and options.random_weights and is_new:
        return options.with_values({"router_aux_loss_coef": default})
    return options


def _stored_settings(options: Options) -> dict[str, Any]:
    config = lora.stored_adapter(options.model)
    stored = {"lora": config.r, "lora_alpha": config.lora_alpha, "lora_dropout": config.lora_dropout}
    for name in options.given & {*stored, "lora_targets", "random_weights"}:
        if getattr(options, name) != stored.get(name) and (name in stored or options.resume is None):
            has = f"has {flag(name)} {stored[name]}" if name in stored else "is trained as it is"
            raise InputError(f"--model {options.model} is an adapter, which {has}. Leave out {flag(name)}.")
    return stored


def build_trained_model(options: Options) -> nn.Module:
    """From configs alone, on the meta device. `options` are resolved."""
    model = build_model(options.model)
    if not options.lora:
        return model
    is_narrow = options.precision == "bf16" and not options.random_weights
    narrow = lora.configured_in_bf16(model, base_of(options.model) or options.model) if is_narrow else []
    model = lora.attach(model, None, _adapter_config(options, model))[0]
    _narrow_frozen(narrow)
    return model


def open_trained_model(options: Options) -> tuple[nn.Module, TensorFiles | None, ModelIdentity]:
    """As `open_model`, with the identity of the model under the adapter. `options` are resolved."""
    base = base_of(options.model)
    model, weights = open_model(base or options.model, options.random_weights)
    identity = ModelIdentity.of(model, weights)
    if not options.lora:
        return model, weights, identity
    narrow = lora.stored_in_bf16(model, weights) if weights and options.precision == "bf16" else []
    if base:
        model, weights = lora.load_adapter(model, weights, options.model)
    else:
        model, weights = lora.attach(model, weights, _adapter_config(options, model), options.seed)
    _narrow_frozen(narrow)
    return model, weights, identity


def _narrow_frozen(weights: list[nn.Parameter]) -> None:
    for weight in (weight for weight in weights if not weight.requires_grad and weight.is_meta):
        weight.data = weight.data.bfloat16()


def _adapter_config(options: Options, model: nn.Module) -> Any:
    if base_of(options.model):
        return lora.stored_adapter(options.model)
    assert options.lora and options.lora_alpha
    return lora.new_adapter(model, options.lora, options.lora_alpha, options.lora_dropout, options.lora_targets)
