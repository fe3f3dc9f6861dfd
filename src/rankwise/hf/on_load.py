"""`rankwise run --optimize`: applies `optimize` to the models that a script loads."""

from functools import wraps
from typing import Any

from peft import PeftModel
from transformers import PreTrainedModel

from rankwise import _compat
from rankwise.hf.optimize import optimize


def optimize_on_load() -> None:
    """For the rest of this process's life. An adapter's layers come later, so PEFT's wrapper is covered too."""
    for name in ("from_pretrained", _compat.FROM_CONFIG):
        setattr(PreTrainedModel, name, classmethod(_optimizing_result(getattr(PreTrainedModel, name).__func__)))
    add_adapter = PeftModel.__init__

    @wraps(add_adapter)
    def add_adapter_and_optimize(model: PeftModel, *args: Any, **kwargs: Any) -> None:
        add_adapter(model, *args, **kwargs)
        optimize(model)

    PeftModel.__init__ = add_adapter_and_optimize  # type: ignore[assignment, method-assign]


def _optimizing_result(load: Any) -> Any:
    @wraps(load)
    def load_and_optimize(*args: Any, **kwargs: Any) -> Any:
        result = load(*args, **kwargs)
        optimize(result[0] if isinstance(result, tuple) else result)  # a pair with output_loading_info
        return result

    return load_and_optimize
