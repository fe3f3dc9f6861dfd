"""When a kernel that reads raw memory may stand in for torch's operators."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from rankwise import _compat
from rankwise._compat import DeviceContext

KERNEL_DTYPES = (torch.float32, torch.bfloat16)


def is_eager() -> bool:
    """False while a compiler, a transform or a function mode must see each operator."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or _compat.in_functorch_transform()
        or _compat.in_forward_ad()
        or (_compat.function_mode_count() and _is_function_mode_active())
    )


def _is_function_mode_active() -> bool:
    """Other than that of `torch.set_default_device`, which changes only factories, and those that only observe."""
    modes = _compat.function_modes()
    return any(type(mode) is not DeviceContext and not getattr(mode, "only_observes", False) for mode in modes)


def is_readable(*tensors: Tensor) -> bool:
    """Whether these are ordinary CPU tensors in a kernel's dtypes, and nothing asks for torch's own kernels."""
    return (
        all(map(_is_plain_memory, tensors))
        and not _compat.in_forward_ad()
        and bool(torch.backends.mkldnn.enabled)
        and not _compat.dispatch_mode_count()  # such as a FLOP counter
    )


def _is_plain_memory(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype in KERNEL_DTYPES
        and not (tensor.is_neg() or tensor.is_nested)
        and _compat.has_storage(tensor)
        and tensor.data_ptr() != 0
    )


@cache
def has_avx2() -> bool:
    return bool(torch.cpu.get_capabilities().get("avx2"))


@cache
def has_amx() -> bool:
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@cache
def loads(load_kernel: Callable[..., object], *arguments: object) -> bool:
    try:
        load_kernel(*arguments)
    except Exception:  # Numba is broken or switched off, which the backend survives too
        return False
    return True
