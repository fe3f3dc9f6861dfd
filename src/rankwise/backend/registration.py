"""Makes `init_process_group("rankwise")` work, whichever of torch and rankwise is imported first.

`import torch` runs this file through an entry point, so it imports nothing heavy and never raises.
"""

import warnings
from types import ModuleType
from typing import Any

from rankwise.backend import NAME
from rankwise.import_hooks import after_import


def register() -> None:
    """Also covers `import rankwise` before `import torch` where no entry point is installed, as in a source tree."""
    after_import("torch.distributed.distributed_c10d", _add_backend)


def _add_backend(c10d: ModuleType) -> None:
    try:
        c10d.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["cpu", "cuda"])
    except Exception as error:
        warnings.warn(f"The {NAME} backend could not be registered with this torch: {error!r}", stacklevel=1)


def _create_group(options: Any, _backend_options: Any) -> Any:
    from rankwise.backend.process_group import ProcessGroupRankwise

    ranks = list(options.global_ranks_in_group or range(options.group_size))
    return ProcessGroupRankwise(options.store, options.group_rank, ranks, options.timeout)
