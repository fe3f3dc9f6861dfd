"""The decoding kernel: a row-major matrix times a few vectors, summed in fp32."""

import numpy as np
from numba.extending import register_jitable

from rankwise.ops.intrinsics import floats_at, jitable, pointer_cast
from rankwise.ops.jit import OPTIONS

_bfloat16_bits_at = pointer_cast(np.dtype(np.uint16))


def multiply(
    matrix: int, itemsize: int, rows: int, width: int, count: int, vectors: int, out: int, stride: int
) -> None:
    """The matrix is fp32 or bf16, by `itemsize`. The `count` fp32 vectors are dense, and results `stride` apart."""
    if itemsize == 4:
        _multiply(floats_at(matrix), rows, width, count, floats_at(vectors), floats_at(out), stride)
    else:
        _multiply(_bfloat16_bits_at(matrix), rows, width, count, floats_at(vectors), floats_at(out), stride)


@register_jitable(fastmath={"reassoc", "contract"}, **OPTIONS)
def _multiply(
    matrix: np.ndarray, rows: int, width: int, count: int, vectors: np.ndarray, out: np.ndarray, stride: int
) -> None:
    # Four distant rows at a time keep four of the core's prefetch streams busy. The last row may be done again.
    quarter, last = (rows + 3) // 4, rows - 1
    for first in range(quarter):
        second = min(first + quarter, last)
        third = min(second + quarter, last)
        fourth = min(third + quarter, last)
        for vector in range(count):
            a = b = c = d = np.float32(0)
            for column in range(width):
                value = vectors[vector * width + column]
                a += _widened(matrix[first * width + column]) * value
                b += _widened(matrix[second * width + column]) * value
                c += _widened(matrix[third * width + column]) * value
                d += _widened(matrix[fourth * width + column]) * value
            start = vector * stride
            out[start + first], out[start + second], out[start + third], out[start + fourth] = a, b, c, d


@jitable
def _widened(value: np.float32 | np.uint16) -> np.float32:
    if isinstance(value, np.float32):
        return value
    return np.uint32(np.uint32(value) << 16).view(np.float32)
