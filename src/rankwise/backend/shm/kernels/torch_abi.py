"""The only code that reads torch's C structs: the fast path's kernels, and the probes that find the layout for them.

The kernels take the `id`s of Python objects. They read tensors through torch's C functions, and options from their
structs. `shm/fastpath.py` says why, and which calls they accept.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch

from rankwise import _compat
from rankwise._compat import c10d
from rankwise.backend.opcodes import DTYPES, FLOATS, INTEGERS, Kind, Pattern, Reduction, can_reduce, opcode_of, patterns
from rankwise.backend.shm.kernels.all_to_all_v import RECEIVED, SENT, own_span
from rankwise.backend.shm.kernels.barriers import channel_at
from rankwise.backend.shm.kernels.collective import collective
from rankwise.backend.shm.kernels.records import DECLINED, IN_PLACE_BYTES, LISTED, UNSTARTED, WHOLE, record
from rankwise.backend.shm.kernels.rings import fits, p2p_at, pull, push
from rankwise.ops.intrinsics import call_c, integers_at, jitable, on_stack, pointer_cast, query_python

_ABI = record(
    *("tensor_type", "list_type"),
    *("get_device_type", "get_layout", "is_contiguous", "get_dtype", "get_data_ptr", "get_numel"),  # C functions
    *("get_storage_offset", "is_neg", "bump_version"),  # likewise
    "version_counter",  # which 64-bit field of a TensorImpl points to it
    "region_of",  # a Python callable
    "options",  # an _OPTIONS_LAYOUT for each kind of call
    "dtypes",  # a _DTYPE_INFO for each of torch's dtype codes
)
_OPTIONS_LAYOUT = record("type", "asynchronous", "op", "root")  # the class, then offsets within its struct, or -1
_DTYPE_INFO = record("index", "itemsize", "ops")  # `ops` has a bit for each reduction that applies
_abi_at, _options_at, _dtype_at = map(pointer_cast, (_ABI, _OPTIONS_LAYOUT, _DTYPE_INFO))
_OPTIONS_BYTES, _DTYPE_BYTES = _OPTIONS_LAYOUT.itemsize, _DTYPE_INFO.itemsize
_TYPE, _BODY, _ITEMS = 1, 2, 3  # 64-bit fields of a Python object. A list's body is its length.
_REDUCE_SCATTER, _GATHER, _SCATTER = Kind.REDUCE_SCATTER.value, Kind.GATHER.value, Kind.SCATTER.value
_ALL_GATHER, _BROADCAST, _SPLIT = Kind.ALL_GATHER.value, Kind.BROADCAST.value, Pattern.SPLIT.value
_ALL_TO_ALL = Kind.ALL_TO_ALL.value
_UNSUPPORTED = -1  # in place of a dtype
_OPTIONS = {
    Kind.ALL_REDUCE: c10d.AllreduceOptions,
    Kind.REDUCE: c10d.ReduceOptions,
    Kind.REDUCE_SCATTER: c10d.ReduceScatterOptions,
    Kind.ALL_GATHER: c10d.AllgatherOptions,
    Kind.BROADCAST: c10d.BroadcastOptions,
    Kind.GATHER: c10d.GatherOptions,
    Kind.SCATTER: c10d.ScatterOptions,
    Kind.ALL_TO_ALL: c10d.AllToAllOptions,
}
_GETTERS = (
    *("get_device_type", "get_layout", "is_contiguous", "get_dtype"),
    *("get_data_ptr", "get_numel", "get_storage_offset"),
)
_IS_NEG = "_ZN2at6native6is_negERKNS_6TensorE"  # at::native::is_neg, which the C interface lacks
_BUMP_VERSION = "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE"  # torch::autograd::impl::bump_version
_TENSOR_FIELDS = 16  # a TensorImpl has more than these


def fast_collective(abi_address: int, channel_address: int, kind: int, options: int, output: int, input: int) -> int:
    """Make a blocking call on plain contiguous CPU tensors, or lists of them. Declines anything else."""
    abi, channel = _abi_at(abi_address), channel_at(channel_address)
    fields = _options_at(abi.options + kind * _OPTIONS_BYTES)
    if integers_at(options)[_TYPE] != fields.type:
        return DECLINED
    struct = integers_at(options)[_BODY]
    op = _byte(struct + fields.op) if fields.op >= 0 else 0
    root = integers_at(struct + fields.root)[0] if fields.root >= 0 else 0
    if _byte(struct + fields.asynchronous) or not 0 <= root < channel.size:
        return DECLINED

    target, target_bytes, dtype = _read_side(abi, channel, RECEIVED, output)
    source, source_bytes, source_dtype = (target, target_bytes, dtype)
    if input != output or target == LISTED:
        source, source_bytes, source_dtype = _read_side(abi, channel, SENT, input)
    if kind == _GATHER and channel.rank != root:
        target, target_bytes, dtype = 0, 0, source_dtype
    elif kind == _SCATTER and channel.rank != root:
        source, source_bytes, source_dtype = 0, 0, dtype
    elif target != LISTED and source != LISTED:
        receiving, sending = patterns(kind)
        rooted = _GATHER <= kind <= _SCATTER  # the root's side must be a list
        if rooted or target_bytes * _block_count(channel, sending) != source_bytes * _block_count(channel, receiving):
            return DECLINED
    if dtype == _UNSUPPORTED or dtype != source_dtype:
        return DECLINED
    info = _dtype_at(abi.dtypes + dtype * _DTYPE_BYTES)
    if kind <= _REDUCE_SCATTER and not info.ops >> op & 1:
        return DECLINED
    region = 0
    if kind == _ALL_GATHER and target_bytes >= IN_PLACE_BYTES:
        region = query_python(abi.region_of, output)
    if not region and source_bytes >= IN_PLACE_BYTES:
        region = query_python(abi.region_of, input)
    if target == LISTED and kind in (_ALL_GATHER, _GATHER, _ALL_TO_ALL):
        for peer in range(channel.size):
            increment_version(abi, integers_at(integers_at(output)[_ITEMS])[peer])
    elif target != LISTED and kind in (_ALL_GATHER, _REDUCE_SCATTER):
        increment_version(abi, output)
    opcode = opcode_of(kind, op, info.index, root)
    return collective(channel_address, 1, opcode, target, target_bytes, source, source_bytes, region)


def fast_send(abi_address: int, p2p_address: int, tensor: int, peer: int, tag: int) -> bool:
    """Send all of a plain tensor, or do nothing."""
    address, nbytes, opcode = _read_message(_abi_at(abi_address), tensor)
    if nbytes == 0 or not fits(p2p_address, peer, nbytes):
        return False
    push(p2p_address, peer, tag, opcode, address, nbytes, UNSTARTED)
    return True


def fast_recv(abi_address: int, p2p_address: int, tensor: int, peer: int, tag: int, spin_ns: int) -> int:
    """Start to receive into a plain tensor. Returns the bytes moved, as `pull` does, or WHOLE."""
    address, nbytes, opcode = _read_message(_abi_at(abi_address), tensor)
    if not 0 < nbytes <= p2p_at(p2p_address).capacity:  # a longer one would hold up the caller's own sends
        return UNSTARTED
    moved = pull(p2p_address, peer, tag, opcode, address, nbytes, UNSTARTED, spin_ns)
    return WHOLE if moved == nbytes else moved


@jitable
def _read_message(abi: Any, tensor: int) -> tuple[int, int, int]:
    """The address, size and opcode. The size is 0 if the tensor is unsupported."""
    address, nbytes, dtype = _read_tensor(abi, tensor)
    return address, nbytes, opcode_of(_BROADCAST, 0, _dtype_at(abi.dtypes + max(0, dtype) * _DTYPE_BYTES).index, 0)


@jitable
def _byte(address: int) -> int:
    return integers_at(address & -8)[0] >> (address & 7) * 8 & 0xFF


@jitable
def _block_count(channel: Any, pattern: int) -> int:
    return channel.size if pattern == _SPLIT else 1


@jitable
def _read_side(abi: Any, channel: Any, side: int, parts: int) -> tuple[int, int, int]:
    """The address, size and dtype of a tensor, or of a list of them, whose spans then go in the span table.

    `side` is RECEIVED for a call's output, and SENT for its input.
    """
    if integers_at(parts)[_TYPE] != abi.list_type or integers_at(parts)[_BODY] != channel.size:
        return _read_tensor(abi, parts)
    total, common = 0, _UNSUPPORTED
    for peer in range(channel.size):
        span = own_span(channel, side, peer)
        span.address, span.nbytes, dtype = _read_tensor(abi, integers_at(integers_at(parts)[_ITEMS])[peer])
        total += span.nbytes
        common = dtype if peer == 0 or dtype == common else _UNSUPPORTED
    return LISTED, total, common


@jitable
def _read_tensor(abi: Any, tensor: int) -> tuple[int, int, int]:
    handle = tensor + _BODY * 8
    if integers_at(tensor)[_TYPE] != abi.tensor_type or _get(abi.get_device_type, handle) != 0:  # the CPU
        return 0, 0, _UNSUPPORTED
    if _get(abi.get_layout, handle) != 0 or not _get(abi.is_contiguous, handle):  # strided
        return 0, 0, _UNSUPPORTED
    dtype, address = _get(abi.get_dtype, handle), _get(abi.get_data_ptr, handle)
    itemsize = _dtype_at(abi.dtypes + dtype * _DTYPE_BYTES).itemsize  # 0 for dtypes that are left out
    nbytes = _get(abi.get_numel, handle) * itemsize
    has_storage = address > _get(abi.get_storage_offset, handle) * itemsize
    if not has_storage or nbytes == 0 or call_c(abi.is_neg, handle) & 1:
        return 0, 0, _UNSUPPORTED
    return address, nbytes, dtype


@jitable
def increment_version(abi: Any, tensor: int) -> None:
    """An inference tensor has no counter, and torch would throw a C++ exception that nothing here can catch."""
    if integers_at(integers_at(tensor)[_BODY])[abi.version_counter]:
        call_c(abi.bump_version, tensor + _BODY * 8)


@jitable
def _get(function: int, handle: int) -> int:
    answer = on_stack(8)
    integers_at(answer)[0] = 0
    call_c(function, handle, answer)
    return integers_at(answer)[0]


@cache
def probe_abi(region_of: Callable[..., int]) -> tuple[np.ndarray, ...]:
    """An _ABI for this build of torch, then the arrays that it points to. Empty if the layout is not as expected."""
    abi = np.zeros(1, _ABI)
    options, dtypes = np.zeros(len(Kind), _OPTIONS_LAYOUT), np.zeros(128, _DTYPE_INFO)
    library = ctypes.CDLL(_compat.TORCH_LIBRARY)
    try:
        symbols = {name: f"aoti_torch_{name}" for name in _GETTERS} | dict(is_neg=_IS_NEG, bump_version=_BUMP_VERSION)
        for name, symbol in symbols.items():
            abi[name] = ctypes.cast(library[symbol], ctypes.c_void_p).value
        for kind, maker in _OPTIONS.items():
            options[kind] = (
                id(maker),
                _find_field(maker(), "asyncOp", [False, True]),
                _find_field(maker(), "reduceOp", [c10d.ReduceOp.MAX, c10d.ReduceOp.BXOR]),
                _find_field(maker(), "rootRank", [77, 5]),
            )
        for name in (*FLOATS, *INTEGERS, "bool"):
            tensor, code = torch.empty(0, dtype=getattr(torch, name), device="cpu"), ctypes.c_int32()
            if _body(tensor).value != _compat.impl_address(tensor):
                return ()
            library.aoti_torch_get_dtype(ctypes.byref(_body(tensor)), ctypes.byref(code))
            dtypes[code.value] = (
                DTYPES.index(name),
                tensor.itemsize,
                sum(can_reduce(name, op) << op for op in Reduction),
            )
        abi["version_counter"] = _find_version_counter()
    except (AttributeError, LookupError):
        return ()
    abi["tensor_type"], abi["list_type"], abi["region_of"] = id(torch.Tensor), id(list), id(region_of)
    abi["options"], abi["dtypes"] = options.ctypes.data, dtypes.ctypes.data
    return abi, options, dtypes


def _body(instance: object) -> ctypes.c_int64:
    """The first field after Python's header, where torch keeps the address of the C++ object."""
    return ctypes.c_int64.from_address(id(instance) + object.__basicsize__)


def _find_version_counter() -> int:
    """The field of a TensorImpl that `detach()` shares, `.data` does not, and an inference tensor leaves null."""
    with torch.inference_mode(False):
        base = torch.empty(1, device="cpu")
        tensors = [base, base.detach(), base.data]
    with torch.inference_mode():
        tensors.append(torch.empty(1, device="cpu"))
    fields = [(ctypes.c_int64 * _TENSOR_FIELDS).from_address(_compat.impl_address(tensor)) for tensor in tensors]
    found = [
        index
        for index, (own, detached, data, inference) in enumerate(zip(*fields, strict=True))
        if own == detached != data and own and data and not inference
    ]
    if len(found) != 1:
        raise LookupError("version counter")
    return found[0]


def _find_field(options: Any, name: str, values: Sequence[Any]) -> int:
    """The offset of the byte that follows the attribute through those values, or -1 if there is no such attribute."""
    if not hasattr(options, name):
        return -1

    def follows(offset: int, value: Any) -> bool:
        setattr(options, name, value)
        return ctypes.c_uint8.from_address(_body(options).value + offset).value == int(value)

    if type(options).__mro__[-2].__name__ == "pybind11_object":
        for offset in range(128):
            if all(follows(offset, value) for value in values):
                return offset
    raise LookupError(name)
