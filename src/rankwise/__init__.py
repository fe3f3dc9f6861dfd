"""Run one PyTorch model on many processes. Names load on first use, so importing this is instant."""

from importlib import import_module
from typing import Any

from rankwise.backend.registration import register as _register_backend

_HOMES = {
    "Layout": "layout",
    "Mesh": "distributed.mesh",
    "init": "distributed.mesh",
    "empty": "backend.memory",
    "transport": "backend.process_group",
    "DataParallel": "train.data_parallel",
    "Plan": "plan",
    "Split": "plan",
    "Heads": "plan",
    "Schedule": "schedules",
    "SplitLinear": "ops.layers",
    "SplitConv1D": "ops.layers",
    "WeightGradStore": "ops.wgrad_store",
    "optimize": "hf.optimize",
    "parallelize": "train.parallelize",
    "Trainer": "train.trainer",
    "StepResult": "train.trainer",
    "RankwiseError": "errors",
    "InputError": "errors",
    "UnsupportedError": "errors",
    "CheckpointError": "errors",
    "TrainingError": "errors",
    "CollectiveError": "backend.errors",
    "MismatchError": "backend.errors",
    "DeadRankError": "backend.errors",
    "StalledRankError": "backend.errors",
}
__all__ = list(_HOMES)

_register_backend()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rankwise' has no attribute {name!r}")
    return getattr(import_module(f"rankwise.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
