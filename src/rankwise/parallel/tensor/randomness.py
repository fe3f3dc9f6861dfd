"""Random numbers that are the same on every rank outside a split region, and each rank's own inside one."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.parallel.tensor.peers import Peers


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    accelerator = torch.get_device_module(device)
    return accelerator.default_generators[accelerator.current_device() if device.index is None else device.index]


def share_random_state(peers: Peers, device: torch.device) -> None:
    """Give every rank the first rank's generators: the CPU's and the device's."""
    if peers.size == 1:
        return
    for generator in dict.fromkeys([torch.default_generator, _generator(device)]):
        state = generator.get_state().to(device)
        dist.broadcast(state, group=peers.group, group_src=0)
        generator.set_state(state.cpu())


def diverge(rank: int, device: torch.device) -> Callable[[], object]:
    """Switch to this rank's own stream, and return the function that switches back.

    The seed is drawn from the shared stream, so activation checkpointing and a resumed run, which restore only that
    stream, repeat this one too.
    """
    seed = int(torch.randint(2**62, (), device="cpu"))
    generator = _generator(device)
    shared = generator.get_state()
    generator.manual_seed(seed + rank)
    return lambda: generator.set_state(shared)
