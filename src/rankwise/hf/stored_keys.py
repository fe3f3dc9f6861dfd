"""Follows transformers' own table between the keys in a model's files and the keys of the model."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from rankwise import _compat
from rankwise.checkpoint.tensor_files import Stored
from rankwise.hf.models import PEFT_PREFIX, is_peft_model, is_transformers_model, unwrapped

# What PEFT inserts into the name of a base weight.
_WRAPPED = re.compile(r"\.(base_layer|original_module)(?=\.)")


def under_own_keys(model: Any, stored: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Leaves out what needs more than renaming, stacking and joining, which is how experts are stored.

    It reads no tensor. Like `from_pretrained`, it leaves on the model the conversions that a save must reverse.
    """
    base = unwrapped(model)
    prefix = PEFT_PREFIX if is_peft_model(model) else ""
    model_keys = {_WRAPPED.sub("", key.removeprefix(prefix)): key for key in model.state_dict()}
    if not is_transformers_model(model):
        yield from ((model_keys.get(key, key), tensor) for key, tensor in stored.items())
        return
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    transforms = get_model_conversion_mapping(base)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]

    sources: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(key, renamings, converters, base.base_model_prefix, model_keys)
        if pattern is None:
            yield model_keys.get(new) or model_keys.get(key, key), stored[key]
        elif new in model_keys:
            sources[model_keys[new]][pattern].append(stored[key])
    _compat.set_weight_conversions(base, [transform for transform in transforms if transform.was_used()])
    for key, by_pattern in sources.items():
        converter = next((each for each in converters if set(each.source_patterns) == set(by_pattern)), None)
        if converter and (tensor := _convert(converter.operations, [by_pattern[p] for p in converter.source_patterns])):
            yield key, tensor


class StoredKeys:
    """`save_pretrained`'s reverse conversion, for a few tensors at a time. `meta` has every key, as a meta tensor."""

    def __init__(self, model: Any, meta: Mapping[str, Tensor]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self._model = model
        # A renaming can depend on which other keys exist, so all are renamed in one call.
        stored = {tensor: key for key, tensor in loading.revert_weight_conversion(model, dict(meta)).items()}
        self._renamed = {key: stored[tensor] for key, tensor in meta.items() if tensor in stored}
        if (transforms := _compat.weight_conversions(model)) is None:
            transforms = get_model_conversion_mapping(model, add_legacy=False)
        converters = [
            each.reverse_transform() for each in transforms[::-1] if isinstance(each, loading.WeightConverter)
        ]
        groups: dict[str, list[str]] = defaultdict(list)
        for key in meta:
            groups[self._renamed.get(key) or loading.rename_source_key(key, [], converters)[0]].append(key)
        self.groups = list(groups.values())
        """The keys that must be converted together, such as projections that are stored fused."""

    def convert(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Whole groups of the model's tensors, as they are stored."""
        from transformers.core_model_loading import revert_weight_conversion

        renamed = {self._renamed[key]: tensor for key, tensor in tensors.items() if key in self._renamed}
        others = {key: tensor for key, tensor in tensors.items() if key not in self._renamed}
        return renamed | revert_weight_conversion(self._model, others) if others else renamed


def _convert(operations: list[Any], lists: list[list[Stored]]) -> Stored | None:
    from transformers.core_model_loading import Concatenate, MergeModulelist

    for operation in operations:
        if type(operation) is MergeModulelist:
            lists = [[Stored.stacked(tensors, operation.dim)] for tensors in lists]
        elif type(operation) is Concatenate:
            lists = [[Stored.joined([tensor for tensors in lists for tensor in tensors], operation.dim)]]
        else:
            return None
    return lists[0][0] if len(lists) == len(lists[0]) == 1 else None
