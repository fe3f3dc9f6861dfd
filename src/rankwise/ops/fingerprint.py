"""A 64-bit fingerprint of a tensor's bits, for noticing accidental differences. It is not cryptographic.

Each word is XORed with a key made from its position, and the squares are summed modulo 2**64. The key shows a
permutation. The square shows scaling and negation, which a plain sum misses: doubling 512 floats adds 2**32 to it.
"""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from rankwise.ops.jit import compile_kernel

_KEY_STEP = 0x9E3779B1  # odd, so keys repeat only after 2**32 words
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_CHUNK = 1 << 24  # bounds the temporaries on an accelerator


def fingerprint(values: Tensor, start: int = 0) -> Tensor:
    """A 0-dim int64 on the device of `values`, which are the elements of a flattened tensor from `start` on.

    The fingerprints of a tensor's slices add up to that of the whole, modulo 2**64, and do not depend on the device.
    """
    width = min(values.itemsize, 4)
    words, first = _words(values, width), start * (values.itemsize // width)
    return torch.tensor(_on_cpu(words, first), device="cpu") if words.is_cpu else _with_torch(words, first)


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """A number for each tensor at the speed of memory, to be compared only with a later one of the same memory.

    On an accelerator a fingerprint takes several passes, so this is a plain sum there, which misses permutations.
    """
    if tensors[0].is_cpu:
        return torch.tensor([_on_cpu(_words(tensor, _widest(tensor, 4)), 0) for tensor in tensors], device="cpu")
    return torch.stack([_words(tensor, _widest(tensor, 8)).sum() for tensor in tensors])


def _words(values: Tensor, width: int) -> Tensor:
    flat = values.detach().resolve_conj().contiguous()
    return flat.as_strided((flat.numel(),), (1,)).view(_WORDS[width])  # a lone element may have any stride


def _widest(tensor: Tensor, most: int) -> int:
    """The widest word, up to `most` bytes, that divides the tensor's size and its offset."""
    bits = most | tensor.nbytes | int(tensor.storage_offset()) * tensor.itemsize
    return bits & -bits


def _with_torch(words: Tensor, first: int) -> Tensor:
    total = words.new_zeros((), dtype=torch.int64)
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK].long() & (1 << 8 * words.itemsize) - 1
        keys = (torch.arange(len(chunk), device=words.device) + (first + start + 1)) * _KEY_STEP
        total += (chunk ^ (keys & 0xFFFFFFFF)).square_().sum()
    return total


def _on_cpu(words: Tensor, first: int) -> int:
    return _kernel(words.itemsize)(words.numpy().view(f"u{words.itemsize}"), first)


@cache
def _kernel(width: int) -> Callable[[np.ndarray, int], int]:
    import numba

    return compile_kernel(_sum_keyed_squares, types=(numba.from_dtype(np.dtype(f"u{width}"))[::1], numba.int64))


def _sum_keyed_squares(words: np.ndarray, first: int) -> np.int64:
    total, key = np.uint64(0), np.uint32(first * _KEY_STEP)
    for index in range(len(words)):
        key = np.uint32(key + np.uint32(_KEY_STEP))
        keyed = np.uint64(np.uint32(words[index] ^ key))
        total += keyed * keyed
    return np.int64(total)
