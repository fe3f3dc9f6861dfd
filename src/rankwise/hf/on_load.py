"""`rankwise run --optimize`: applies `optimize` to the models that a script loads."""

from functools import wraps
from typing import Any

from rankwise import _compat
from rankwise.hf.optimize import optimize
from rankwise.hf.trl_head import optimize_fused_head
from rankwise.import_hooks import after_import


def optimize_on_load() -> None:
    """For the rest of this process's life. It imports none of the libraries: a script may set HF_HOME first."""
    after_import("transformers.modeling_utils", _patch_transformers)
    after_import("peft.peft_model", _patch_peft)
    after_import("trl.trainer.utils", optimize_fused_head)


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
