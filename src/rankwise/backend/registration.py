"""Makes `init_process_group("rankwise")` work, whichever of torch and rankwise is imported first.

`import torch` runs this file through an entry point, so it imports nothing heavy and never raises.
"""

import sys
import warnings
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from rankwise.backend import NAME

_C10D = "torch.distributed.distributed_c10d"


def register() -> None:
    """Register the backend now if torch is loaded, and otherwise as soon as it is."""
    if _C10D in sys.modules:
        _add_backend(sys.modules[_C10D])
    elif _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def _add_backend(c10d: ModuleType) -> None:
    try:
        c10d.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    except Exception as error:
        warnings.warn(f"The {NAME} backend could not be registered with this torch: {error!r}", stacklevel=1)


def _create_group(options: Any, _backend_options: Any) -> Any:
    from rankwise.backend.process_group import ProcessGroupRankwise

    ranks = list(options.global_ranks_in_group or range(options.group_size))
    return ProcessGroupRankwise(options.store, options.group_rank, ranks, options.timeout)


class _Finder:
    """Covers `import rankwise` before `import torch` where no entry point is installed, as in a source tree."""

    @staticmethod
    def find_spec(name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == _C10D else None
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _add_backend(module)
