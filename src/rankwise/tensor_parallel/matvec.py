"""The kernel behind `decoding.py`: a row-major matrix times a vector, summed in fp32."""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic, register_jitable

from rankwise.kernel_cache import OPTIONS


def multiply(matrix: int, itemsize: int, rows: int, width: int, vector: int, out: int) -> None:
    """The matrix is fp32 or bf16, by `itemsize`, and the vectors are fp32."""
    if itemsize == 4:
        _multiply(_at(matrix, np.float32), rows, width, _at(vector, np.float32), _at(out, np.float32))
    else:
        _multiply(_at(matrix, np.uint16), rows, width, _at(vector, np.float32), _at(out, np.float32))


@register_jitable(fastmath={"reassoc", "contract"}, **OPTIONS)
def _multiply(matrix: np.ndarray, rows: int, width: int, vector: np.ndarray, out: np.ndarray) -> None:
    # Four distant rows at a time keep four of the core's prefetch streams busy. The last row may be done again.
    quarter, last = (rows + 3) // 4, rows - 1
    for first in range(quarter):
        second = min(first + quarter, last)
        third = min(second + quarter, last)
        fourth = min(third + quarter, last)
        a = b = c = d = np.float32(0)
        for column in range(width):
            a += _widened(matrix[first * width + column]) * vector[column]
            b += _widened(matrix[second * width + column]) * vector[column]
            c += _widened(matrix[third * width + column]) * vector[column]
            d += _widened(matrix[fourth * width + column]) * vector[column]
        out[first], out[second], out[third], out[fourth] = a, b, c, d


@register_jitable(**OPTIONS)
def _widened(value: np.float32 | np.uint16) -> np.float32:
    if isinstance(value, np.float32):
        return value
    return np.uint32(np.uint32(value) << 16).view(np.float32)


@intrinsic
def _at(_typing: Any, address: Any, element: Any) -> Any:
    pointer = types.CPointer(element.instance_type)

    def emit(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer))

    return pointer(address, element), emit
