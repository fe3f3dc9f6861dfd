"""Every switch of a model between training and evaluation mode."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch import nn

from rankwise.hf.models import unwrapped


def start_training(model: nn.Module) -> None:
    """`from_pretrained` returns a model in evaluation mode. In one that is training, a submodule's mode is kept."""
    if not (model.training and unwrapped(model).training):
        model.train()


@contextmanager
def evaluating(model: nn.Module, paths: Collection[str] | None = None) -> Iterator[None]:
    """Evaluation mode for the whole model; or for the modules at `paths`, but not their children."""
    modes = {module: module.training for path, module in model.named_modules() if paths is None or path in paths}
    try:
        if paths is None:
            model.eval()  # a model may override it
        else:
            for module in modes:
                module.training = False
        yield
    finally:
        for module, training in modes.items():
            module.training = training
