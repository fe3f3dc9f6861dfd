"""The names of sizes, dtypes and operators that the commands read and print. nccl-tests' spellings work too."""

import re
from collections.abc import Collection

import torch

from rankwise.errors import InputError

DTYPES = {
    name: getattr(torch, name)
    for name in ("bfloat16", "float16", "float32", "float64", "uint8", "int8", "int32", "int64")
}
OPS = ("sum", "prod", "min", "max", "avg")
_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "half": "float16",
    "fp32": "float32",
    "float": "float32",
    "fp64": "float64",
    "double": "float64",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
}
_UNITS = ("", "K", "M", "G", "T")


def choose(flag: str, text: str, choices: Collection[str]) -> list[str]:
    """Read a comma-separated list of `choices`, or `all`."""
    if text == "all":
        return list(choices)
    words = [word.strip().lower().replace("-", "_") for word in text.split(",")]
    chosen = [_ALIASES.get(word, word) for word in words]
    for word in chosen:
        if word not in choices:
            raise InputError(f"{flag} {word!r} is unknown. Use all, or any of {', '.join(choices)}, joined by commas.")
    return list(dict.fromkeys(chosen))


def parse_dtypes(flag: str, text: str) -> tuple[torch.dtype, ...]:
    return tuple(DTYPES[name] for name in choose(flag, text, DTYPES))


def parse_size(flag: str, text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d{1,18})?) ?([KMGT]?)(?:I?B)?", text.strip().upper())
    size = int(float(match[1]) * 1024 ** _UNITS.index(match[2])) if match else 0
    if size < 1:
        raise InputError(f"{flag} {text!r} is not a size. Give 1 byte or more, such as 4096, 8K, 1.5M or 2G.")
    return size


def size_name(size: float) -> str:
    power = min(len(_UNITS) - 1, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {_UNITS[power]}{'i' if power else ''}B"
