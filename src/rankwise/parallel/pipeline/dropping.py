"""Takes from a model the weights of other ranks' stages, and leaves its modules and attributes in place."""

from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.errors import TrainingError
from rankwise.ops import patch
from rankwise.ops.patch import Level
from rankwise.parallel.pipeline.serialization import TensorMeta
from rankwise.parallel.pipeline.structure import ModelStructure


def drop_foreign(
    structure: ModelStructure, blocks: Collection[nn.Module], names: Collection[str], device: torch.device
) -> dict[Tensor, str]:
    """Keep only these blocks and parameters. Return the blanks that stand for the rest, with their names."""
    model = structure.model
    kept: set[Tensor] = {parameter for name, parameter in model.named_parameters() if name in names}
    kept.update(buffer for block in blocks for buffer in block.buffers())
    for module in [*structure.spine, *(module for _, module in structure.outer)]:
        kept.update(module.buffers(recurse=False))
    runs_here = {module for block in blocks for module in block.modules()}  # a block may also be a part of another
    for name, block in structure.blocks:
        if block not in runs_here:
            patch.wrap(block, Level.OTHER_STAGE, partial(_refuse_call, name))
    blanks = {}
    for path, module in model.named_modules():
        for table in (_compat.own_parameters(module), _compat.own_buffers(module)):
            for name, tensor in list(table.items()):
                if tensor is not None and tensor not in kept:
                    del table[name]
                    # The model's own code may still ask for a weight's shape, dtype or device.
                    blank = vars(module)[name] = TensorMeta((), tensor.dtype).fill(device).expand(tensor.shape)
                    blanks[blank] = f"{path}.{name}".lstrip(".")
    return blanks


def _refuse_call(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise TrainingError(
        f"{name} lives on another pipeline rank, so the model cannot be called directly. "
        "Use the trainer's step or evaluate, or export the model."
    )
