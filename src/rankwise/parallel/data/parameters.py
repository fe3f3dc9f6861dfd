"""Checks a model before any weight moves, and gives each parameter its `BucketKind`: dtypes, scope and block."""

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from rankwise import _compat
from rankwise.distributed.agreement import require_same
from rankwise.distributed.group import Group
from rankwise.errors import InputError, UnsupportedError
from rankwise.ops.layers import LayerKinds
from rankwise.parallel.data.autograd import DDP_REFUSAL
from rankwise.parallel.data.buckets import BUCKET_MB, BucketKind, ClassifiedParameter
from rankwise.parallel.data.interception import WatchedParameters


def check_settings(zero: int, bucket_mb: float = BUCKET_MB, compute_dtype: torch.dtype | None = None) -> None:
    if isinstance(zero, bool) or zero not in (0, 1, 2, 3):
        raise InputError(f"zero={zero!r} is not a ZeRO stage. Use 0, 1, 2 or 3.")
    if not isinstance(bucket_mb, int | float) or not bucket_mb >= 0:
        raise InputError(f"bucket_mb={bucket_mb!r} must be a number of MiB, not negative. The default is {BUCKET_MB}.")
    if compute_dtype not in (None, torch.bfloat16, torch.float32):
        raise InputError(
            f"compute_dtype={compute_dtype!r} is not supported. Use torch.bfloat16, which needs no loss scaling."
        )


def classify_parameters(
    model: nn.Module,
    bucket_scopes: Sequence[Sequence[str]],
    blocks: Sequence[nn.Module],
    compute_dtype: torch.dtype | None,
    kinds: LayerKinds,
    group_of: Mapping[str, int] | None = None,
) -> list[ClassifiedParameter]:
    """The parameters that `bucket_scopes` names, each once and in the model's order. Their group is by default 0."""
    if any(isinstance(_compat.own_parameters(module), WatchedParameters) for module in model.modules()):
        raise UnsupportedError("This model is already sliced by zero=3. Load its state_dict() into a new one.")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise UnsupportedError(DDP_REFUSAL)
    scope_of = {name: index for index, names in enumerate(bucket_scopes) for name in names}
    block_of = _block_of_each_parameter(model, blocks)
    dtypes = _compute_dtypes(model, compute_dtype, kinds)
    found: dict[int, ClassifiedParameter] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name in scope_of and id(parameter) not in found:
            _require_plain(name, parameter)
            dtype, block = dtypes[id(parameter)], block_of.get(id(parameter))
            group = (group_of or {}).get(name, 0)
            kind = BucketKind(
                dtype, _master_dtype(parameter, dtype), parameter.requires_grad, scope_of[name], block, group
            )
            found[id(parameter)] = ClassifiedParameter(name, parameter, kind)
    return list(found.values())


def _block_of_each_parameter(model: nn.Module, blocks: Sequence[nn.Module]) -> dict[int, int | None]:
    """For each parameter the one block that has it, or None if it is tied across blocks or lies outside them."""
    block_of: dict[int, int | None] = {}
    for index, block in enumerate(blocks):
        for parameter in block.parameters():
            block_of[id(parameter)] = None if id(parameter) in block_of else index
    outside = [model] if blocks else []
    while outside:
        if (module := outside.pop()) not in blocks:
            block_of.update(dict.fromkeys(map(id, module.parameters(recurse=False))))
            outside.extend(module.children())
    return block_of


def _require_plain(name: str, parameter: nn.Parameter) -> None:
    if nn.parameter.is_lazy(parameter):
        raise UnsupportedError(f"{name} is lazy and has no shape yet. Run one forward pass before wrapping the model.")
    if type(parameter.data) is not torch.Tensor or parameter.layout != torch.strided:
        raise UnsupportedError(
            f"{name} is a {type(parameter).__name__} with layout {parameter.layout}, but only dense, ordinary tensors "
            "can go in buckets. Wrap the plain model; rankwise.parallelize adds tensor parallelism."
        )


def require_same_model(facts: list[str], model: nn.Module, found: Sequence[ClassifiedParameter], group: Group) -> None:
    """The parts of a parameter that subgroups hold may differ in shape."""
    parts = {each.name for each in found if each.kind.group}
    tensors = [
        f"{name} ({tensor.dtype} {'part' if name in parts else list(tensor.shape)}, "
        f"requires_grad={tensor.requires_grad}, meta={tensor.is_meta})"
        for name, tensor in [(each.name, each.parameter) for each in found] + list(model.named_buffers())
    ]
    remedy = "Every rank must wrap the same model with the same settings."
    template = "Rank {first_rank} has {first} where rank {other_rank} has {other}."
    require_same(dict(enumerate(facts + tensors)), remedy, group, template, missing="nothing more")


def _compute_dtypes(model: nn.Module, compute_dtype: torch.dtype | None, kinds: LayerKinds) -> dict[int, torch.dtype]:
    """For the `id` of each parameter, the dtype that forward and backward use."""
    dtypes = {id(p): (_is_castable(p) and compute_dtype) or p.dtype for p in model.parameters()}
    for module in model.modules() if compute_dtype else ():
        # Its statistics are buffers, which are never cast, and its kernels want its weights to match them.
        if isinstance(module, _compat.NormBase):
            dtypes.update({id(parameter): parameter.dtype for parameter in module.parameters()})
        dtypes.update({id(p): torch.float32 for p in kinds.kept_in_fp32(module) if _is_castable(p)})
    return dtypes


def _master_dtype(parameter: nn.Parameter, dtype: torch.dtype) -> torch.dtype:
    """fp32 or wider for a trained parameter that is computed in `dtype`; for a frozen one, what loses nothing."""
    if not _is_castable(parameter):
        return parameter.dtype
    return torch.promote_types(parameter.dtype, torch.float32 if parameter.requires_grad else dtype)


def _is_castable(parameter: nn.Parameter) -> bool:
    return parameter.is_floating_point() and parameter.itemsize > 1
