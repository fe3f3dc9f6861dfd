"""Tells one transformers model from another of the same shapes, wherever its files lie."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import xxhash

from rankwise import _compat
from rankwise.checkpoint.tensor_files import TensorFiles

# Saving or moving a model changes these keys of its config.
_INCIDENTAL = {_compat.CONFIG_PATH_KEY, "transformers_version", "architectures", "dtype", "torch_dtype", "use_cache"}
_TENSORS_SAMPLED, _VALUES_SAMPLED = 32, 256


@dataclass(frozen=True)
class ModelIdentity:
    config: dict[str, Any]
    weights: str
    """A checksum of a sample, so that no large model has to be read."""

    @classmethod
    def of(cls, model: Any, files: TensorFiles | None) -> Self:
        """Of what `open_model` returned."""
        names = sorted(name for name, _ in model.named_parameters())
        digest = xxhash.xxh3_128()
        for name in names[:: -(-len(names) // _TENSORS_SAMPLED)]:
            tensor = files.tensors[name].parts[0].mapped() if files else model.get_parameter(name).detach()
            digest.update(tensor.flatten()[:_VALUES_SAMPLED].float().numpy().tobytes())
        return cls(json.loads(model.config.to_json_string(use_diff=False)), digest.hexdigest())

    def config_differences(self, other: "ModelIdentity") -> Iterator[tuple[str, Any, Any]]:
        """Each key with both its values. A key that only one has comes from another release of transformers."""
        return _differences(self.config, other.config)


def _differences(first: dict[str, Any], second: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    for key in sorted(first.keys() & second.keys() - _INCIDENTAL):
        if isinstance(first[key], dict) and isinstance(second[key], dict):
            yield from ((f"{key}.{inner}", one, other) for inner, one, other in _differences(first[key], second[key]))
        elif first[key] != second[key]:
            yield key, first[key], second[key]
