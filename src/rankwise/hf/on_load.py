"""`rankwise run --optimize`: applies `optimize` to the models that a script loads."""

import sys
from collections.abc import Callable, Sequence
from functools import wraps
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from rankwise import _compat
from rankwise.hf.optimize import optimize
from rankwise.hf.trl_head import optimize_fused_head


def optimize_on_load() -> None:
    """For the rest of this process's life. It imports none of the libraries: a script may set HF_HOME first."""
    patches = {
        "transformers.modeling_utils": _patch_transformers,
        "peft.peft_model": _patch_peft,
        "trl.trainer.utils": optimize_fused_head,
    }
    for name in [name for name in patches if name in sys.modules]:
        patches.pop(name)(sys.modules[name])
    sys.meta_path.insert(0, _AfterImport(patches))


class _AfterImport:
    """A finder that passes each of these modules to its function, as soon as the module has run."""

    def __init__(self, patches: dict[str, Callable[[Any], None]]) -> None:
        self._patches = patches

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name in self._patches else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _patch_transformers(module: Any) -> None:
    for name in ("from_pretrained", _compat.FROM_CONFIG):
        load = getattr(module.PreTrainedModel, name).__func__
        setattr(module.PreTrainedModel, name, classmethod(_optimizing_result(load)))


def _patch_peft(module: Any) -> None:
    """An adapter's layers come after the model's."""
    add_adapter = module.PeftModel.__init__

    @wraps(add_adapter)
    def add_adapter_and_optimize(model: Any, *args: Any, **kwargs: Any) -> None:
        add_adapter(model, *args, **kwargs)
        optimize(model)

    module.PeftModel.__init__ = add_adapter_and_optimize


def _optimizing_result(load: Any) -> Any:
    @wraps(load)
    def load_and_optimize(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        optimize(result[0] if isinstance(result, tuple) else result)  # a pair with output_loading_info
        return result

    return load_and_optimize
