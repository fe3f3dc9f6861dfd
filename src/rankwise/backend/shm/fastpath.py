"""The commonest calls, made at once: blocking collectives, sends and receives of plain CPU tensors within one host.

Asking torch for a tensor's facts and a call's options costs Python 1.5 µs, three times as long as a small collective.
So a kernel reads them, tensors through torch's C functions and options from their structs. What it declines, bad
arguments included, takes the general path. It takes only:

- a `torch.Tensor` itself, since a subclass may only wrap its data;
- on the CPU, strided, contiguous, not empty, and with its storage allocated;
- with no negative bit, and of a real dtype, which rules out a conjugate bit;
- for a collective, an idle and healthy group, and an input that does not overlap the output;
- for a message, no earlier send to that peer, or no other receive, still pending.
"""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch._C import _distributed_c10d as c10d

from rankwise.backend.calls import Parts
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.shm.kernels import records
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.backend.shm.kernels.opcodes import DTYPES, FLOATS, INTEGERS, Kind, Op, can_reduce
from rankwise.backend.shm.kernels.records import DECLINED
from rankwise.backend.shm.transport import SharedMemoryTransport, region_of
from rankwise.backend.transport import Transport
from rankwise.backend.work import Work

Shortcut = Callable[[int, Any, Parts, Parts], bool]  # (kind, options, output, input) -> whether the call was made
MessageShortcut = Callable[[torch.Tensor, int, int], Work | None]  # (tensor, peer, tag) -> its work, if it was made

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
_TENSOR_WORDS = 16  # a TensorImpl has more than these


def make_shortcut(transport: Transport, sequencer: Sequencer) -> Shortcut:
    if not isinstance(transport, SharedMemoryTransport) or not (tables := torch_tables()):
        return lambda *_: False
    kernel, facts, lane = load_kernels().direct, tables[0].ctypes.data, transport.first_lane
    watchdog = transport.watchdog
    queue, acquire, release = sequencer.queue, sequencer.turn.acquire, sequencer.turn.release

    def run(kind: int, options: Any, output: Parts, input: Parts) -> bool:
        try:
            if not acquire(False) or queue or watchdog.failure:
                return False
            status = kernel(facts, lane, kind, id(options), id(output), id(input))
            return not status or (status != DECLINED and transport.follow_up(status))
        except BaseException as error:
            transport.give_up(kind, error)
            raise
        finally:
            try:  # noqa: SIM105 (`suppress` would take longer than all the rest)
                release()
            except RuntimeError:  # another thread has the turn
                pass

    return run


def make_message_shortcuts(transport: Transport) -> tuple[MessageShortcut, MessageShortcut]:
    """For sends and for receives."""
    if not isinstance(transport, SharedMemoryTransport) or not (tables := torch_tables()):
        return lambda *_: None, lambda *_: None
    facts = tables[0].ctypes.data
    return partial(transport.mailbox.send_at_once, facts), partial(transport.mailbox.recv_at_once, facts)


@cache
def torch_tables() -> tuple[np.ndarray, ...]:
    """What the kernel must know of this build of torch, found by trial. Empty if it is not laid out as expected."""
    facts = np.zeros(1, records.TORCH)
    options, dtypes = np.zeros(len(Kind), records.OPTIONS_FIELDS), np.zeros(128, records.DTYPE_FACTS)
    library = ctypes.CDLL(torch._C.__file__)
    try:
        symbols = {name: f"aoti_torch_{name}" for name in _GETTERS} | dict(is_neg=_IS_NEG, bump_version=_BUMP_VERSION)
        for name, symbol in symbols.items():
            facts[name] = ctypes.cast(library[symbol], ctypes.c_void_p).value
        for kind, maker in _OPTIONS.items():
            options[kind] = (
                id(maker),
                _find_field(maker(), "asyncOp", [False, True]),
                _find_field(maker(), "reduceOp", [c10d.ReduceOp.MAX, c10d.ReduceOp.BXOR]),
                _find_field(maker(), "rootRank", [77, 5]),
            )
        for name in (*FLOATS, *INTEGERS, "bool"):
            tensor, code = torch.empty(0, dtype=getattr(torch, name), device="cpu"), ctypes.c_int32()
            if _body(tensor).value != tensor._cdata:
                return ()
            library.aoti_torch_get_dtype(ctypes.byref(_body(tensor)), ctypes.byref(code))
            dtypes[code.value] = (DTYPES.index(name), tensor.itemsize, sum(can_reduce(name, op) << op for op in Op))
        facts["version_counter"] = _find_version_counter()
    except (AttributeError, LookupError):
        return ()
    facts["tensor_type"], facts["list_type"], facts["region_of"] = id(torch.Tensor), id(list), id(region_of)
    facts["options"], facts["dtypes"] = options.ctypes.data, dtypes.ctypes.data
    return facts, options, dtypes


def _body(instance: object) -> ctypes.c_int64:
    """The first word after Python's header, where torch keeps the address of the C++ object."""
    return ctypes.c_int64.from_address(id(instance) + object.__basicsize__)


def _find_version_counter() -> int:
    """The word of a TensorImpl that `detach()` shares, `.data` does not, and an inference tensor leaves null."""
    with torch.inference_mode(False):
        base = torch.empty(1, device="cpu")
        tensors = [base, base.detach(), base.data]
    with torch.inference_mode():
        tensors.append(torch.empty(1, device="cpu"))
    words = [(ctypes.c_int64 * _TENSOR_WORDS).from_address(tensor._cdata) for tensor in tensors]
    found = [
        index
        for index, (own, detached, data, inference) in enumerate(zip(*words, strict=True))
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
