"""What a transport of CUDA tensors provides, and the two simplest transports."""

import torch
from torch import Tensor

from rankwise.backend.calls import Call, Parts, as_list
from rankwise.backend.cuda.bootstrap import Bootstrap
from rankwise.backend.cuda.device import Device
from rankwise.backend.primitives import copy_unless_in_place, untracked


class CudaTransport:
    name: str
    waits_for_peers = True  # on the host, so that an asynchronous call needs another thread

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        """Queue the call on the current stream. Its tensors are contiguous."""
        raise NotImplementedError

    def abort(self) -> None:
        """Stop what is queued, if that can be done. Callable from any thread."""

    def close(self) -> None:
        """Release everything. What was queued has finished."""


class SingleRank(CudaTransport):
    """For a group of one rank."""

    name = "device copies"
    waits_for_peers = False

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        (target,), (source,) = as_list(untracked(output)), as_list(untracked(input))
        copy_unless_in_place(target.view(-1), source.view(-1))


class ThroughHost(CudaTransport):
    """The last resort. It makes the host wait for the GPU."""

    name = "host memory"

    def __init__(self, device: Device, bootstrap: Bootstrap) -> None:
        self._device, self._bootstrap = device, bootstrap

    def collective(self, call: Call, output: Parts, input: Parts) -> None:
        host_input = _like_on_host(input)
        host_output = host_input if output is input else _like_on_host(output)
        _copy(host_input, input)
        self._device.current_stream().synchronize()
        self._bootstrap.collective(call, host_output, host_input)
        _copy(output, host_output)


def _like_on_host(parts: Parts) -> Parts:
    def like(part: Tensor) -> Tensor:
        return torch.empty(part.shape, dtype=part.dtype, device="cpu")

    return [like(part) for part in parts] if isinstance(parts, list) else like(parts)


def _copy(targets: Parts, sources: Parts) -> None:
    for target, source in zip(as_list(untracked(targets)), as_list(sources), strict=True):
        target.copy_(source)
