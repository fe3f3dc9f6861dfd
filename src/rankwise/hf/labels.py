"""Next-token training for causal models whose own loss is something else."""

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from rankwise.ops.cross_entropy import IGNORED


def for_next_tokens(model: Any, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A batch with unshifted `labels`, in the form that trains a stock causal `model` to predict the next token.

    The decoders of BART and its kin take labels that are shifted already, and GIT expects an image in front. Such a
    model is given no `labels`, so that it returns only logits and the trainer takes their loss on `shift_labels`.
    """
    core = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not type(core).forward.__module__.startswith("transformers."):
        return dict(batch)
    if "loss_function" in inspect.unwrap(type(core).forward).__code__.co_names and core.config.model_type != "git":
        return dict(batch)
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return inputs | {"shift_labels": nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=IGNORED)}
