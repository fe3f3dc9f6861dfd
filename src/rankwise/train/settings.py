"""The settings of `parallelize`, checked, and checked to be the same on every rank."""

import math
from dataclasses import asdict, dataclass

import torch

from rankwise.checkpoint.metadata import StateMetadata
from rankwise.distributed.agreement import require_same, together
from rankwise.errors import InputError
from rankwise.schedules import Schedule

BUCKET_MB = 25
_COMPUTE_DTYPES = {"fp32": None, "bf16": torch.bfloat16}


@dataclass(frozen=True)
class Settings:
    zero: int = 0
    microbatches: int = 1
    clip: float | None = None
    precision: str = "fp32"
    recompute: bool = False
    audit_every: int | None = None

    def check(self) -> None:
        if self.zero not in range(4):
            raise InputError(f"zero={self.zero!r} is not a ZeRO stage. Use 0, 1, 2 or 3.")
        if self.precision not in _COMPUTE_DTYPES:
            raise InputError(f"precision={self.precision!r} is unknown. Use {' or '.join(_COMPUTE_DTYPES)}.")
        if not (isinstance(self.microbatches, int) and self.microbatches >= 1):
            raise InputError(f"microbatches={self.microbatches!r} must be a whole number, at least 1.")
        if self.clip is not None and not 0 < self.clip <= math.inf:
            raise InputError(f"clip={self.clip!r} must be above 0. Use None for no clipping.")
        if self.audit_every is not None and not (isinstance(self.audit_every, int) and self.audit_every >= 1):
            raise InputError(f"audit_every={self.audit_every!r} must be a whole number, at least 1, or None.")

    @property
    def compute_dtype(self) -> torch.dtype | None:
        return _COMPUTE_DTYPES[self.precision]


def require_same_job(settings: Settings, schedule: str | Schedule, catalog: StateMetadata) -> None:
    together(settings.check)
    own = asdict(settings) | {"schedule": getattr(schedule, "ranks", schedule)} | catalog.shapes
    require_same(own, "Give parallelize the same model and settings on every rank.")
