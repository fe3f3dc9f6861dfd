"""Which kind of device a run uses, and which one of that kind each rank takes."""

from typing import TYPE_CHECKING

from rankwise.errors import InputError

if TYPE_CHECKING:
    import torch


def choose_device(name: str | None = None) -> str:
    """The kind of device, "cpu" or "cuda" (which includes ROCm). With no name, the GPU where there is one."""
    import torch

    if name not in (None, "cpu", "cuda"):
        raise InputError(f"Unknown device {name!r}. Use cpu or cuda; CUDA_VISIBLE_DEVICES chooses among GPUs.")
    if name == "cpu":
        return name
    if torch.cuda.is_available():
        return "cuda"
    if name == "cuda":
        raise InputError(f"The device is cuda, but torch {torch.__version__} finds no GPU here. Use --device cpu.")
    return "cpu"


def claim_device(kind: str, local_rank: int) -> "torch.device":
    """Make this rank's device the current one. Ranks share GPUs in turn where they outnumber them."""
    import torch

    if kind == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device
