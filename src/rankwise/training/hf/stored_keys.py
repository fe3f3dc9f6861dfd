"""Follows transformers' own table from the keys in a model's files to the keys of the model, reading no tensor."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from rankwise.training.tensor_files import Stored


def under_own_keys(model: Any, stored: Mapping[str, Stored]) -> Iterator[tuple[str, Stored]]:
    """Leaves out what needs more than renaming, stacking and joining, which is how experts are stored."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    base = model.get_base_model() if hasattr(model, "peft_config") else model
    prefix = "" if base is model else "base_model.model."
    own = {key.removeprefix(prefix).replace(".base_layer.", "."): key for key in model.state_dict()}
    transforms = get_model_conversion_mapping(base)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]

    sources: dict[str, dict[str, list[Stored]]] = defaultdict(lambda: defaultdict(list))
    for key in sorted(stored, key=loading.dot_natural_key):
        new, pattern = loading.rename_source_key(key, renamings, converters, base.base_model_prefix, own)
        if pattern is None:
            yield own.get(new) or own.get(key, key), stored[key]
        elif new in own:
            sources[own[new]][pattern].append(stored[key])
    for key, by_pattern in sources.items():
        converter = next((each for each in converters if set(each.source_patterns) == set(by_pattern)), None)
        if converter and (tensor := _convert(converter.operations, [by_pattern[p] for p in converter.source_patterns])):
            yield key, tensor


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
