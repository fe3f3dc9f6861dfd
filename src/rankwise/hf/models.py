"""What the other layers ask of a transformers model: what kind it is, what wraps it, and the sizes in its config."""

import inspect
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.ops.cross_entropy import shifted_labels
from rankwise.ops.layers import LayerKinds, Lora

PEFT_PREFIX = "base_model.model."
NO_CACHE: Mapping[str, Any] = {"use_cache": False}  # for a forward that no generation step follows
# What PEFT inserts into the name of a layer that it wraps.
_PEFT_INFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


def is_transformers_model(model: nn.Module) -> bool:
    """True of a PEFT wrapper around one too."""
    return hasattr(model, "config") and hasattr(model, "can_generate")


def can_generate(model: Any) -> bool:
    return is_transformers_model(model) and model.can_generate()


def is_causal_language_model(model: Any) -> bool:
    return can_generate(model) and not model.config.is_encoder_decoder


def is_peft_model(model: nn.Module) -> bool:
    return hasattr(model, "get_base_model")


def unwrapped(model: Any) -> Any:
    """The model under `torch.compile`'s wrapper and PEFT's."""
    if _compat.COMPILED_CHILD in _compat.own_modules(model):
        return unwrapped(_compat.uncompiled(model))
    return unwrapped(model.get_base_model()) if hasattr(type(model), "get_base_model") else model


def context_length(model: Any) -> int | None:
    """None for a model with no limit."""
    length = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    return length if length > 0 else None


def block_count(model: Any) -> int:
    return getattr(model.config.get_text_config(), "num_hidden_layers", 1)


def vocabulary_size(model: Any) -> int:
    return model.config.get_text_config().vocab_size


def carries_state(model: nn.Module) -> bool:
    """Whether a convolution or a recurrent layer would carry one document of a packed row into the next."""
    return any(isinstance(each, nn.Conv1d | nn.RNNBase) or _compat.is_stateful(each) for each in model.modules())


def longest_packed_row(model: Any) -> int | None:
    """Llama 4 scales its queries by their place in the row, whatever their `position_ids`, from this length on."""
    config = model.config.get_text_config()
    return int(config.floor_scale) - 1 if getattr(config, "attn_temperature_tuning", False) else None


def widest_row(model: Any) -> int | None:
    """How many tokens of several documents one row may hold."""
    return min(filter(None, (context_length(model), longest_packed_row(model))), default=None)


def unscaled_context(model: Any) -> int | None:
    """Past this length, dynamic RoPE and LongRoPE pick frequencies by a batch's largest position. None for others."""
    given = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    lengths = [
        each["original_max_position_embeddings"] if each["rope_type"] == "longrope" else context_length(model)
        for each in (given, *given.values())  # one table, or one for each type of layer
        if isinstance(each, dict) and each.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(filter(None, lengths), default=None)


def takes_fixed_lengths(model: Any) -> bool:
    """Reformer trains only on rows whose length its chunks divide."""
    return model.config.model_type == "reformer"


def offsets_positions(model: nn.Module) -> bool:
    """Whether its first token's position is not 0. RoBERTa and its kin count on from the padding token's id."""
    names = ("create_position_ids_from_input_ids", "position_embeddings")
    return any(all(hasattr(module, name) for name in names) for module in model.modules())


def pad_token(model: Any) -> int | None:
    return getattr(model.config, "pad_token_id", None)


def embedding_shape(model: Any) -> torch.Size:
    return model.get_input_embeddings().weight.shape


def head_shape(model: Any) -> torch.Size:
    return model.get_output_embeddings().weight.shape


def read_sizes(name: str) -> tuple[int, int, int, torch.dtype | None]:
    """The hidden size, vocabulary, number of blocks and dtype in the config of a folder or hub model."""
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    text = config.get_text_config()
    return text.hidden_size, text.vocab_size, text.num_hidden_layers, text.dtype or config.dtype


def for_next_tokens(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A batch with unshifted `labels`, in the form that trains a stock causal `model` to predict the next token.

    The decoders of BART and its kin take labels that are shifted already, and GIT expects an image in front. Such a
    model is given no `labels`, so that it returns only logits and the trainer takes their loss on `shift_labels`.
    """
    core = unwrapped(model)
    if not type(core).forward.__module__.startswith("transformers."):
        return dict(batch)
    if "loss_function" in inspect.unwrap(type(core).forward).__code__.co_names and core.config.model_type != "git":
        return dict(batch)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return inputs | {"shift_labels": shifted_labels(batch["labels"])}


class _HfLayerKinds(LayerKinds):
    def is_transposed(self, module: nn.Module) -> bool:
        kind = type(module)
        is_conv1d = (kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D")
        return is_conv1d or super().is_transposed(module)

    def is_adapter(self, module: nn.Module) -> bool:
        return "base_layer" in _compat.own_modules(module)

    def lora(self, module: nn.Module) -> Lora | None:
        if not isinstance(_compat.own_modules(module).get("lora_A"), nn.ModuleDict):
            return None
        return Lora("base_layer", "lora_A.*", "lora_B.*", is_variant=bool(getattr(module, "lora_variant", None)))

    def expert_fractions(self, model: nn.Module) -> Iterator[tuple[nn.Module, float]]:
        for mixture in model.modules():
            if (experts := _compat.own_modules(mixture).get("experts")) is not None:
                count = getattr(experts, "num_experts", len(_compat.own_modules(experts)))
                chosen = next((each.top_k for each in mixture.modules() if hasattr(each, "top_k")), None)
                if isinstance(chosen, int) and isinstance(count, int) and 0 < chosen < count:
                    yield from ((module, chosen / count) for module in experts.modules())

    def kept_in_fp32(self, module: nn.Module) -> Iterator[nn.Parameter]:
        if globs := _compat.strict_fp32_globs(module):
            pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if pattern.search(_PEFT_INFIX.sub("", name)):
                    yield parameter


HF_LAYERS = _HfLayerKinds()
"""Right for any model, since one's own may hold these libraries' layers too."""
