"""The arguments of `parallelize`: its settings, and its `Plan`, completed from the model."""

import math
from dataclasses import dataclass, fields, replace

import torch
from torch import nn

from rankwise.errors import InputError
from rankwise.hf.blocks import collected_outputs, find_blocks, find_places
from rankwise.hf.models import is_transformers_model
from rankwise.parallel.data.parameters import check_settings
from rankwise.plan import Plan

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
        check_settings(self.zero)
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


def complete_plan(model: nn.Module, plan: Plan | None, tp: int, pp: int, recompute: bool) -> Plan:
    plan = plan or Plan()
    kind = type(model).__name__
    if plan.blocks is None:
        plan = replace(plan, blocks=find_blocks(model))
    if is_transformers_model(model):
        plan = _from_transformers(model, plan, tp, pp)
    if tp > 1 and not plan.tp:
        raise InputError(f"tp={tp} does not know which layers of {kind} to split. Pass plan=Plan(tp={{...}}).")
    if recompute and plan.blocks is None:
        raise InputError(f"recompute found no list of blocks in {kind}. Name it with plan=Plan(blocks=...).")
    return plan


def _from_transformers(model: nn.Module, plan: Plan, tp: int, pp: int) -> Plan:
    from rankwise.hf.tensor_plan import plan_for

    found = plan_for(model, plan.blocks, 1 if plan.tp else tp)
    if pp > 1 and not plan.pp:
        found = replace(found, pp=find_places(model, plan.blocks), collected=collected_outputs)
    given = {field.name: getattr(plan, field.name) for field in fields(plan)}
    return replace(found, **{name: value for name, value in given.items() if value})
