"""Kernels that read torch's own arguments, given their `id`s. `backend/shm/fastpath.py` says why."""

from typing import Any

from rankwise.backend.shm.kernels.collective import collective
from rankwise.backend.shm.kernels.intrinsics import (
    ask_python,
    call_c,
    helper,
    lane_at,
    mail_at,
    record_caster,
    scratch,
    words_at,
)
from rankwise.backend.shm.kernels.opcodes import Kind, Pattern, patterns, word_of
from rankwise.backend.shm.kernels.records import (
    DECLINED,
    DTYPE_FACTS,
    IN_PLACE_BYTES,
    LISTED,
    OPTIONS_FIELDS,
    TORCH,
    UNSTARTED,
    WHOLE,
)
from rankwise.backend.shm.kernels.rings import fits, pull, push
from rankwise.backend.shm.kernels.spans import RECEIVED, SENT, span_of

_torch_at, _options_at, _dtype_at = map(record_caster, (TORCH, OPTIONS_FIELDS, DTYPE_FACTS))
_OPTIONS_BYTES, _DTYPE_BYTES = OPTIONS_FIELDS.itemsize, DTYPE_FACTS.itemsize
_TYPE, _BODY, _ITEMS = 1, 2, 3  # words of a Python object. A list's body is its length.
_REDUCE_SCATTER, _GATHER, _SCATTER = Kind.REDUCE_SCATTER.value, Kind.GATHER.value, Kind.SCATTER.value
_ALL_GATHER, _BROADCAST, _SPLIT = Kind.ALL_GATHER.value, Kind.BROADCAST.value, Pattern.SPLIT.value
_ALL_TO_ALL = Kind.ALL_TO_ALL.value
_UNFIT = -1  # in place of a dtype


def direct(torch_address: int, lane_address: int, kind: int, options: int, output: int, input: int) -> int:
    """Make a blocking call on plain contiguous CPU tensors, or lists of them. Declines anything else."""
    torch, lane = _torch_at(torch_address), lane_at(lane_address)
    fields = _options_at(torch.options + kind * _OPTIONS_BYTES)
    if words_at(options)[_TYPE] != fields.type:
        return DECLINED
    struct = words_at(options)[_BODY]
    op = _byte(struct + fields.op) if fields.op >= 0 else 0
    root = words_at(struct + fields.root)[0] if fields.root >= 0 else 0
    if _byte(struct + fields.asynchronous) or not 0 <= root < lane.size:
        return DECLINED

    target, target_bytes, dtype = _read_side(torch, lane, RECEIVED, output)
    source, source_bytes, source_dtype = (target, target_bytes, dtype)
    if input != output or target == LISTED:
        source, source_bytes, source_dtype = _read_side(torch, lane, SENT, input)
    if kind == _GATHER and lane.rank != root:
        target, target_bytes, dtype = 0, 0, source_dtype
    elif kind == _SCATTER and lane.rank != root:
        source, source_bytes, source_dtype = 0, 0, dtype
    elif target != LISTED and source != LISTED:
        receiving, sending = patterns(kind)
        rooted = _GATHER <= kind <= _SCATTER  # the root's side must be a list
        if rooted or target_bytes * _parts(lane, sending) != source_bytes * _parts(lane, receiving):
            return DECLINED
    if dtype == _UNFIT or dtype != source_dtype:
        return DECLINED
    facts = _dtype_at(torch.dtypes + dtype * _DTYPE_BYTES)
    if kind <= _REDUCE_SCATTER and not facts.ops >> op & 1:
        return DECLINED
    region = 0
    if kind == _ALL_GATHER and target_bytes >= IN_PLACE_BYTES:
        region = ask_python(torch.region_of, output)
    if not region and source_bytes >= IN_PLACE_BYTES:
        region = ask_python(torch.region_of, input)
    if target == LISTED and kind in (_ALL_GATHER, _GATHER, _ALL_TO_ALL):
        for peer in range(lane.size):
            _increment_version(torch, words_at(words_at(output)[_ITEMS])[peer])
    elif target != LISTED and kind in (_ALL_GATHER, _REDUCE_SCATTER):
        _increment_version(torch, output)
    word = word_of(kind, op, facts.index, root)
    return collective(lane_address, 1, word, target, target_bytes, source, source_bytes, region)


def direct_send(torch_address: int, mail_address: int, tensor: int, peer: int, tag: int) -> bool:
    """Send all of a plain tensor, or do nothing."""
    address, nbytes, word = _read_message(_torch_at(torch_address), tensor)
    if nbytes == 0 or not fits(mail_address, peer, nbytes):
        return False
    push(mail_address, peer, tag, word, address, nbytes, UNSTARTED)
    return True


def direct_recv(torch_address: int, mail_address: int, tensor: int, peer: int, tag: int, spin_ns: int) -> int:
    """Start to receive into a plain tensor. Returns the bytes moved, as `pull` does, or WHOLE."""
    address, nbytes, word = _read_message(_torch_at(torch_address), tensor)
    if not 0 < nbytes <= mail_at(mail_address).capacity:  # a longer one would hold up the caller's own sends
        return UNSTARTED
    moved = pull(mail_address, peer, tag, word, address, nbytes, UNSTARTED, spin_ns)
    return WHOLE if moved == nbytes else moved


@helper
def _read_message(torch: Any, tensor: int) -> tuple[int, int, int]:
    """The address, size and word. The size is 0 if the tensor is unfit."""
    address, nbytes, dtype = _read_tensor(torch, tensor)
    return address, nbytes, word_of(_BROADCAST, 0, _dtype_at(torch.dtypes + max(0, dtype) * _DTYPE_BYTES).index, 0)


@helper
def _byte(address: int) -> int:
    return words_at(address & -8)[0] >> (address & 7) * 8 & 0xFF


@helper
def _parts(lane: Any, pattern: int) -> int:
    return lane.size if pattern == _SPLIT else 1


@helper
def _read_side(torch: Any, lane: Any, side: int, parts: int) -> tuple[int, int, int]:
    """The address, size and dtype of a tensor, or of a list of them, whose spans then go in the lane's table."""
    if words_at(parts)[_TYPE] != torch.list_type or words_at(parts)[_BODY] != lane.size:
        return _read_tensor(torch, parts)
    total, common = 0, _UNFIT
    for peer in range(lane.size):
        span = span_of(lane, lane.rank, side, peer)
        span.address, span.nbytes, dtype = _read_tensor(torch, words_at(words_at(parts)[_ITEMS])[peer])
        total += span.nbytes
        common = dtype if peer == 0 or dtype == common else _UNFIT
    return LISTED, total, common


@helper
def _read_tensor(torch: Any, tensor: int) -> tuple[int, int, int]:
    handle = tensor + _BODY * 8
    if words_at(tensor)[_TYPE] != torch.tensor_type or _get(torch.get_device_type, handle) != 0:  # the CPU
        return 0, 0, _UNFIT
    if _get(torch.get_layout, handle) != 0 or not _get(torch.is_contiguous, handle):  # strided
        return 0, 0, _UNFIT
    dtype, address = _get(torch.get_dtype, handle), _get(torch.get_data_ptr, handle)
    itemsize = _dtype_at(torch.dtypes + dtype * _DTYPE_BYTES).itemsize  # 0 for dtypes that are left out
    nbytes = _get(torch.get_numel, handle) * itemsize
    has_storage = address > _get(torch.get_storage_offset, handle) * itemsize
    if not has_storage or nbytes == 0 or call_c(torch.is_neg, (handle,)) & 1:
        return 0, 0, _UNFIT
    return address, nbytes, dtype


@helper
def _increment_version(torch: Any, tensor: int) -> None:
    """An inference tensor has no counter, and torch would throw a C++ exception that nothing here can catch."""
    if words_at(words_at(tensor)[_BODY])[torch.version_counter]:
        call_c(torch.bump_version, (tensor + _BODY * 8,))


@helper
def _get(function: int, handle: int) -> int:
    answer = scratch()
    words_at(answer)[0] = 0
    call_c(function, (handle, answer))
    return words_at(answer)[0]
