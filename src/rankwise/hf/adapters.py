"""Writes a PEFT adapter with PEFT's own code, on an unsplit copy of the model that holds only the weights it needs."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from rankwise import _compat
from rankwise.checkpoint.base import FrozenBase
from rankwise.checkpoint.folder import write_tensors
from rankwise.checkpoint.tensor_files import TensorFiles
from rankwise.hf.loading import ADAPTER_FILE, absolute_name, stored_weights
from rankwise.hf.models import PEFT_PREFIX, is_peft_model, is_transformers_model, unwrapped


def has_adapter(model: Any) -> bool:
    """Whether `save_pretrained` writes an adapter: after `get_peft_model`, or transformers' `add_adapter`."""
    return is_peft_model(model) or _compat.has_injected_adapter(model)


def meta_copy(model: nn.Module, values: Mapping[str, Tensor]) -> Any:
    """A copy of the module tree, less torch's wrappers, with `values` for those keys and meta tensors for the rest."""
    metas: dict[Tensor, Tensor] = {}

    def tensor_for(key: str, tensor: Tensor) -> Tensor:
        value = values[key] if key in values else torch.empty_like(tensor, device="meta")
        value = nn.Parameter(value, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else value
        return value if key in values else metas.setdefault(tensor, value)

    def copied(module: Any, prefix: str) -> Any:
        children = {name: child for name, child in _compat.own_modules(module).items() if child is not None}
        if inner := [children[name] for name in _compat.WRAPPED_CHILDREN if name in children]:
            return copied(inner[0], prefix)
        clone = object.__new__(type(module))
        vars(clone).update({key: it.copy() if isinstance(it, dict | list) else it for key, it in vars(module).items()})
        for table in (_compat.own_parameters(clone), _compat.own_buffers(clone)):
            table.update({name: tensor_for(prefix + name, it) for name, it in table.items() if it is not None})
        _compat.own_modules(clone).update({name: copied(child, f"{prefix}{name}.") for name, child in children.items()})
        return clone

    return copied(model, "")


class Adapter:
    """Build this before the model is split: PEFT reads the modules, which a pipeline or ZeRO-3 leaves incomplete."""

    def __init__(self, model: nn.Module, files: TensorFiles) -> None:
        self.files = files
        """Those that fill the model, if it is on the meta device."""
        self.meta_model = meta_model = meta_copy(model, {})
        state = meta_model.state_dict(keep_vars=True)
        of_adapter = {key for key in state if not meta_model.peft_config.keys().isdisjoint(key.split("."))}
        trained = {key for key, tensor in state.items() if getattr(tensor, "requires_grad", False)}
        changed = set(trained)
        resized = _resized_embeddings(meta_model)
        for path, module in meta_model.named_modules():
            if getattr(module, "track_running_stats", False) or module in resized:
                changed |= module.state_dict(prefix=f"{path}.").keys()
        self._changed_base = {key for key in changed - of_adapter if ".original_module." not in key or key in trained}
        self.keys = sorted(of_adapter | self._changed_base)
        """The adapter's keys, and those of base weights that a newly loaded base model would not have."""
        frozen = {name for name, _ in meta_model.named_parameters()} - set(self.keys)
        sources = self.base_names() or {str(stored.parts[0].file) for stored in files.tensors.values()}
        self.base = FrozenBase(absolute_name(min(sources, default="")), frozen, self.open_base)

    def open_base(self, name: str) -> TensorFiles:
        return self.files if self.files.tensors else stored_weights(meta_copy(self.meta_model, {}), name)

    def further_keys(self, tensors: Mapping[str, Tensor]) -> list[str]:
        """What PEFT saves beyond `tensors`, such as an embedding that LoRA wraps."""
        from peft import get_peft_model_state_dict

        model = meta_copy(self.meta_model, tensors)
        state = model.state_dict()
        saved = [get_peft_model_state_dict(model, dict(state), name) for name in model.peft_config]
        absent = {tensor for each in saved for tensor in each.values() if tensor.is_meta}
        return [key for key, tensor in state.items() if tensor in absent]

    def write(self, tensors: Mapping[str, Tensor], folder: Path) -> None:
        model = meta_copy(self.meta_model, tensors)
        model.save_pretrained(str(folder))
        prefix = "" if is_peft_model(model) else PEFT_PREFIX
        base = {prefix + key: tensors[key].clone() for key in self._changed_base}
        for file in list(folder.rglob(ADAPTER_FILE)):
            saved = load_file(file)
            file.unlink()
            write_tensors(file, base | saved)

    def base_names(self) -> Collection[str]:
        return {config.base_model_name_or_path for config in self.meta_model.peft_config.values()} - {None, ""}


def _resized_embeddings(model: Any) -> list[nn.Module]:
    """PEFT sees a resize only at the top level of a stored config, so not in a multimodal model or an unsaved one."""
    base = unwrapped(model)
    if not is_transformers_model(base) or not (size := getattr(base.config.get_text_config(), "vocab_size", None)):
        return []
    # The decoder keeps the size that it was built with.
    built = getattr(base.get_decoder(), "vocab_size", size)
    return [base.get_input_embeddings(), base.get_output_embeddings()] if built != size else []
