"""Every private name of torch and transformers that rankwise uses, so that an upgrade is checked in one file.

Most are aliases or getters, which add no Python frame to a call. This imports torch, and transformers only on use.
The layout of torch's C structs is in `backend/shm/kernels/torch_abi.py`.
"""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import timedelta
from operator import attrgetter, methodcaller
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils import _device, _python_dispatch, _pytree

_C: Any = torch._C  # its stubs are incomplete

# Pytrees

is_namedtuple_instance = _pytree.is_namedtuple_instance
keystr = _pytree.keystr
tree_leaves = _pytree.tree_leaves
tree_leaves_with_path = _pytree.tree_leaves_with_path
tree_map = _pytree.tree_map
tree_map_only = _pytree.tree_map_only


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


# Dispatch: modes, subclasses, transforms and operators

DeviceContext = _device.DeviceContext
TorchDispatchMode = _python_dispatch.TorchDispatchMode
OpOverloadPacket = torch._ops.OpOverloadPacket
disable_autocast = _C._DisableAutocast
disable_dispatch_modes = _python_dispatch._disable_current_modes
disable_dynamo = torch._disable_dynamo
disable_functorch = _C._DisableFuncTorch
disable_torch_function = _C.DisableTorchFunctionSubclass
disabled_torch_function_impl = _C._disabled_torch_function_impl
dispatch_mode_count = _C._len_torch_dispatch_stack
function_mode_count = _C._len_torch_function_stack
function_modes = torch.overrides._get_current_function_mode_stack
in_functorch_transform = _C._are_functorch_transforms_active
make_wrapper_subclass = Tensor._make_wrapper_subclass
foreach_multiply_, foreach_norm = torch._foreach_mul_, torch._foreach_norm
is_mutating: Callable[[Any], bool] = attrgetter("_schema.is_mutable")
stock_linear = _C._nn.linear
CPU_ATTENTION_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
FOREACH_PREFIX = "_foreach_"


def named_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """An ATen operator's arguments by name, with their defaults."""
    defaults = {argument.name: argument.default_value for argument in operator._schema.arguments}
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def onednn_has_bf16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


# Tensors

TORCH_LIBRARY = _C.__file__
has_storage = _C._has_storage
increment_version = _C._increment_version
is_alias_of = _C._is_alias_of
is_view = Tensor._is_view
share_cuda_storage = methodcaller("_share_cuda_")
open_cuda_storage = torch.UntypedStorage._new_shared_cuda
impl_address: Callable[[Any], int] = attrgetter("_cdata")  # of a tensor's TensorImpl, or a storage's StorageImpl
gradient_hooks = attrgetter("_backward_hooks")
post_accumulate_hooks = attrgetter("_post_accumulate_grad_hooks")


def version(tensor: Tensor) -> int:
    """The counter that each in-place change increments."""
    return tensor._version


def lazy_clone(tensor: Tensor) -> Tensor | None:
    """A copy that shares memory until either is written. None if torch did not allocate that memory."""
    try:
        return torch._lazy_clone(tensor)
    except RuntimeError:
        return None


def view_base(tensor: Tensor) -> Tensor | None:
    return tensor._base


# Autograd

current_autograd_node = _C._current_autograd_node
current_graph_task_id = _C._current_graph_task_id
is_forward_grad_enabled = _C._is_fwd_grad_enabled
is_plain_backward = torch.autograd._is_checkpoint_valid
queue_callback = torch.autograd.Variable._execution_engine.queue_callback
saved_tensors_hooks_enabled = _C._autograd._saved_tensors_hooks_is_enabled
top_saved_tensors_hooks = _C._autograd._top_saved_tensors_default_hooks
will_execute_node = _C._will_engine_execute_node


def in_forward_ad() -> bool:
    """Whether any tensor may have a tangent, which only torch's own operators propagate."""
    return torch.autograd.forward_ad._current_level >= 0


# Modules and optimizers

# Those whose forwards and hooks our patches are written for. `kernels` decorates transformers' forwards.
STOCK_PACKAGES = ("torch", "transformers", "kernels", "peft", "rankwise")

BatchNorm = nn.modules.batchnorm._BatchNorm
NormBase = nn.modules.batchnorm._NormBase
# Keys of a module's `__dict__`, and of its `state_dict`.
PARAMETERS, BUFFERS, COMPILED_CALL, EXTRA_STATE = "_parameters", "_buffers", "_compiled_call_impl", "_extra_state"
# The child under `torch.compile`'s wrapper, and under `checkpoint_wrapper`.
WRAPPED_CHILDREN = COMPILED_CHILD, CHECKPOINTED_CHILD = "_orig_mod", "_checkpoint_wrapped_module"
# An optimizer with this attribute is given `GradScaler`'s scale and overflow flag, and skips steps by itself.
SUPPORTS_AMP_SCALING = "_step_supports_amp_scaling"

non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")
state_dict_hooks: Callable[[nn.Module], Mapping[int, Callable[..., Any]]] = attrgetter("_state_dict_hooks")
# `module(...)` runs its compiled call if that is not None, and otherwise its eager one: the hooks and `forward`.
compiled_call, eager_call = attrgetter(COMPILED_CALL), attrgetter("_call_impl")


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table, with its None entries. So are `own_buffers` and `own_modules`."""
    return module._parameters


def set_own_parameters(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def module_hooks(module: nn.Module) -> Iterator[Callable[..., Any]]:
    for hooks in (module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks):
        yield from hooks.values()


def has_global_hooks() -> bool:
    return bool(nn.modules.module._has_any_global_hook())


def has_call_hooks(module: nn.Module) -> bool:
    """Whether calling the module does more than run its forward. Global hooks count too."""
    has_own = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(has_own or has_global_hooks() or compiled_call(module))


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def step_hooks(optimizer: torch.optim.Optimizer) -> list[Callable[..., Any]]:
    """Global hooks count too."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    return [
        hook for hooks in (_global_optimizer_pre_hooks, *own, _global_optimizer_post_hooks) for hook in hooks.values()
    ]


def drop_step_hooks(optimizer: torch.optim.Optimizer) -> None:
    optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks = OrderedDict(), OrderedDict()


def has_own_step(optimizer: torch.optim.Optimizer) -> bool:
    """Whether anything but a learning-rate scheduler has replaced `step` on this optimizer."""
    step = vars(optimizer).get("step")
    is_schedulers = hasattr(step, "_wrapped_by_lr_sched") and getattr(step, "__wrapped__", None) is type(optimizer).step
    return step is not None and not is_schedulers


def note_step(optimizer: torch.optim.Optimizer) -> None:
    """A scheduler warns if it steps before `optimizer.step` was called."""
    vars(optimizer)["_opt_called"] = True


def has_backward_hooks(module: nn.Module) -> bool:
    """Global hooks count too."""
    return any(module._get_backward_hooks()) or bool(module._get_backward_pre_hooks())


def save_own_state(module: nn.Module, state: dict[str, Any]) -> None:
    module._save_to_state_dict(state, "", keep_vars=True)


def load_own_state(module: nn.Module, state: dict[str, Any]) -> None:
    module._load_from_state_dict(state, "", {"version": module._version}, False, [], [], [])


def uncompiled(module: nn.Module) -> Any:
    """The module under `torch.compile`'s wrapper, or the module itself."""
    return getattr(module, COMPILED_CHILD, module)


def is_compiled_function(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable") and not getattr(function, "_torchdynamo_disable", False)


def is_compiled(module: nn.Module) -> bool:
    call = compiled_call(module)
    while hasattr(call, "intercepts"):  # `patch.intercepted` borrows the slot
        call = call.intercepts
    if call or hasattr(module, COMPILED_CHILD):
        return True
    return is_compiled_function(inspect.unwrap(module.forward, stop=is_compiled_function))


# torch.distributed

c10d = _C._distributed_c10d
# torch 2.13 renamed these two, and warns at the old names.
all_gather_single = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter_single = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
default_store = dist.distributed_c10d._get_default_store
object_collective_device = dist.distributed_c10d._get_object_coll_device
set_group_timeout = dist.distributed_c10d._set_pg_timeout
source_rank: Callable[[Any], int] = methodcaller("_source_rank")
start_coalescing, end_coalescing = methodcaller("_start_coalescing"), methodcaller("_end_coalescing")


def process_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def running_p2p_batch() -> tuple[object, list[Any]] | None:
    """The frame and the operations of the `batch_isend_irecv` that is calling. torch tells no Python group of it."""
    frame, code = inspect.currentframe(), inspect.unwrap(dist.batch_isend_irecv).__code__
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return (frame, frame.f_locals["p2p_op_list"]) if frame else None


def map_new_backends(choose: Callable[[str], str]) -> None:
    """Pass the backend of every later process group through `choose`, however the group is made."""
    create = dist.distributed_c10d._new_process_group_helper

    def create_mapped(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        return create(size, rank, ranks, choose(backend), *args, **kwargs)

    vars(dist.distributed_c10d)["_new_process_group_helper"] = create_mapped


def group_timeout(group: Any) -> timedelta | None:
    """None where no backend of the group has options."""
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return next((each._timeout for each in options if each is not None), None)


def set_options_timeout(options: Any, timeout: timedelta) -> None:
    options._timeout = timeout


def set_backend_timeout(backend: Any, timeout: timedelta) -> None:
    backend._set_default_timeout(timeout)


def all_gather_base(backend: Any, *args: Any) -> Any:
    return backend._allgather_base(*args)


def reduce_scatter_base(backend: Any, *args: Any) -> Any:
    return backend._reduce_scatter_base(*args)


# transformers and PEFT, for hf/ alone

CONFIG_PATH_KEY = "_name_or_path"


def is_pretrained_class(kind: type) -> bool:
    return hasattr(kind, "_get_dtype_plan")


def build_from_config(kind: Any, config: Any, dtype: torch.dtype) -> Any:
    return kind._from_config(config, dtype=dtype)


def dtype_plan(model: Any, dtype: torch.dtype) -> Iterable[str]:
    """Globs for the keys that `from_pretrained(dtype=dtype)` loads in fp32."""
    return model._get_dtype_plan(dtype)


def strict_fp32_globs(module: nn.Module) -> Iterable[str]:
    return getattr(module, "_keep_in_fp32_modules_strict", None) or ()


def add_strict_fp32_glob(model: Any, glob: str) -> None:
    model._keep_in_fp32_modules_strict = {*strict_fp32_globs(model), glob}


def set_initialized(module: Any, initialized: bool) -> None:
    module._is_hf_initialized = initialized


def keys_ignored_on_save(model: Any) -> Iterable[str]:
    return model._keys_to_ignore_on_save or ()


def has_custom_code(model: Any) -> bool:
    return model._auto_class is not None


def has_injected_adapter(model: Any) -> bool:
    return getattr(model, "_hf_peft_config_loaded", False)


def experts_implementation(experts: Any) -> str | None:
    return getattr(experts.config, "_experts_implementation", None)


def apply_expert_gate(experts: Any, gate_up: Tensor) -> Tensor:
    return experts._apply_gate(gate_up)


def has_default_expert_gate(experts: Any) -> bool:
    """Whether the gate is `act_fn(gate) * up`, on the two halves of the features."""
    from transformers.integrations import moe

    return type(experts)._apply_gate is moe._default_apply_gate


def apply_post_expert_norm(experts: Any, rows: Tensor, expert_ids: Tensor) -> Tensor:
    return experts._apply_post_expert_norm(rows, expert_ids)


def overrides_expert_steps(experts: nn.Module) -> bool:
    return "_apply_gate" in vars(experts) or "_apply_post_expert_norm" in vars(experts)


def has_swapped_features(module: nn.Module) -> bool:
    return getattr(module, "_did_swap_in_out_features", False)


def weight_conversions(model: Any) -> Any:
    return getattr(model, "_weight_conversions", None)


def set_weight_conversions(model: Any, transforms: list[Any]) -> None:
    model._weight_conversions = transforms


def find_model_file(name: Any, file_name: str) -> str | None:
    from transformers.utils import cached_file

    return cached_file(name, file_name, _raise_exceptions_for_missing_entries=False)


def collected_outputs() -> dict[str, Any] | None:
    """Where the running forward gathers its layers' side outputs, such as router logits."""
    from transformers.utils.output_capturing import _active_collector

    return _active_collector.get()


def attention_name(config: Any) -> Any:
    return getattr(config, "_attn_implementation_internal", None)


def set_attention_name(config: Any, name: str) -> None:
    """On this config alone: the public setter changes its sub-configs too."""
    vars(config)["_attn_implementation_internal"] = name


def is_stateful(module: nn.Module) -> bool:
    return getattr(type(module), "_is_stateful", False)


FROM_CONFIG = "_from_config"
"""The class method behind every `AutoModel.from_config`."""
