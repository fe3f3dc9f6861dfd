"""The fast path for the commonest calls: blocking collectives, sends and receives of plain CPU tensors within one host.

Reading a tensor's metadata and a call's options costs Python 1.5 µs, three times as long as a small collective. So the
kernels in `kernels/torch_abi.py` read them. What they decline, bad arguments included, takes the general path. They
accept only:

- a `torch.Tensor` itself, since a subclass may only wrap its data;
- on the CPU, strided, contiguous, not empty, and with its storage allocated;
- with no negative bit, and of a real dtype, which rules out a conjugate bit;
- for a collective, an idle and healthy group, and an input that does not overlap the output;
- for a message, no earlier send to that peer, or no other receive, still pending.
"""

from collections.abc import Callable, Sized
from functools import partial
from typing import Any

import torch

from rankwise.backend.calls import Parts
from rankwise.backend.sequencer import Sequencer
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.backend.shm.kernels.records import DECLINED
from rankwise.backend.shm.transport import SharedMemoryTransport, region_of
from rankwise.backend.transport import Transport
from rankwise.backend.work import Work

FastPath = Callable[[int, Any, Parts, Parts], bool]  # (kind, options, output, input) -> whether the call was made
P2PFastPath = Callable[[torch.Tensor, int, int], Work | None]  # (tensor, peer, tag) -> its work, if it was made


def make_fast_paths(
    transport: Transport, sequencer: Sequencer, pending_cuda_headers: Sized
) -> tuple[FastPath, P2PFastPath, P2PFastPath]:
    """For collectives, for sends and for receives. Pending CUDA headers must be compared first."""
    if not isinstance(transport, SharedMemoryTransport) or not (abi := _abi_address()):
        return lambda *_: False, lambda *_: None, lambda *_: None
    kernel, channel = load_kernels().fast_collective, transport.channel_address
    watchdog = transport.watchdog
    queue, acquire, release = sequencer.queue, sequencer.lock.acquire, sequencer.lock.release

    def run(kind: int, options: Any, output: Parts, input: Parts) -> bool:
        try:
            if not acquire(False) or queue or pending_cuda_headers or watchdog.failure:
                return False
            status = kernel(abi, channel, kind, id(options), id(output), id(input))
            return not status or (status != DECLINED and transport.handle_status(status))
        except BaseException as error:
            transport.give_up(kind, error)
            raise
        finally:
            try:  # noqa: SIM105 (`suppress` would take longer than all the rest)
                release()
            except RuntimeError:  # another thread holds the lock
                pass

    return run, partial(transport.p2p.try_send, abi), partial(transport.p2p.try_recv, abi)


def _abi_address() -> int:
    from rankwise.backend.shm.kernels.torch_abi import probe_abi  # imports Numba

    arrays = probe_abi(region_of)  # its cache keeps them alive
    return arrays[0].ctypes.data if arrays else 0
