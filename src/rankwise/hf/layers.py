"""Describes the layers of transformers and PEFT to the parallelisms, without importing either library."""

import re
from collections.abc import Iterator

from torch import nn

from rankwise import _compat
from rankwise.ops.layers import LayerKinds, Lora

# What PEFT inserts into the name of a layer that it wraps.
_PEFT_INFIX = re.compile(r"\.(base_layer|original_module|modules_to_save\.\w+)(?=\.)")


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

    def kept_in_fp32(self, module: nn.Module) -> Iterator[nn.Parameter]:
        if globs := _compat.strict_fp32_globs(module):
            pattern = re.compile("|".join(glob.replace("*", ".*") for glob in globs))
            for name, parameter in module.named_parameters(remove_duplicate=False):
                if pattern.search(_PEFT_INFIX.sub("", name)):
                    yield parameter


HF_LAYERS = _HfLayerKinds()
"""Right for any model, since one's own may hold these libraries' layers too."""
