"""Versions and variables that bear on collectives. One that differs between ranks is often the whole story."""

import os
import platform
from collections import defaultdict
from contextlib import suppress
from importlib import metadata

import torch

_PREFIXES = ("NCCL_", "GLOO_", "VLLM_HOST_IP", "TORCH_NCCL_", "RCCL_", "RANKWISE_")
_PACKAGES = {"deepspeed": "deepspeed", "mpi": "mpi4py", "vllm": "vllm", "pynccl": "vllm"}
UNSET = "(unset)"


def describe(device: torch.device, communicator: str | None) -> dict[str, str]:
    facts = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in filter(None, ("rankwise", _PACKAGES.get(communicator or ""))):
        with suppress(metadata.PackageNotFoundError):  # when run from a source tree
            facts[package] = metadata.version(package)
    if device.type == "cuda":
        facts["cuda"] = str(torch.version.cuda or torch.version.hip)
        facts["gpu"] = torch.cuda.get_device_name(device)
        if torch.distributed.is_nccl_available():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts | {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)}


def by_value(ranks: list[dict[str, str]]) -> dict[str, dict[str, list[int]]]:
    """For each name, the ranks that hold each of its values."""
    table: dict[str, dict[str, list[int]]] = {name: defaultdict(list) for facts in ranks for name in facts}
    for name, holders in table.items():
        for rank, facts in enumerate(ranks):
            holders[facts.get(name, UNSET)].append(rank)
    return table
