"""Completes a user's `Plan`, or makes one, from what the model says about itself."""

from dataclasses import fields, replace

from torch import nn

from rankwise.errors import InputError
from rankwise.hf.blocks import collected_outputs, find_blocks, find_places
from rankwise.hf.models import is_transformers_model
from rankwise.plan import Plan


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
