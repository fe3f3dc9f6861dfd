"""What our kernels need and Numba lacks: raw pointers, atomics, vector instructions, and calls to C and Python.

Kernels pass addresses as 64-bit integers. `jit.py` hashes this file into the cache key of every kernel.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from rankwise.ops.jit import OPTIONS

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INT = types.int64

jitable: Callable[[Callable], Any] = register_jitable(**OPTIONS)  # marks a Python function that kernels may call


def llvm_function(emit: Callable[..., ir.Value | None]) -> Any:
    """Make `emit(builder, *integers)`, which writes LLVM IR, a function of those integers that kernels may call."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, arguments: Any) -> ir.Value:
        return emit(builder, *cgutils.unpack_tuple(builder, arguments[0])) or I64(0)

    def typed(_typing: Any, *integers: Any) -> Any:
        return _INT(types.StarArgUniTuple(_INT, len(integers))), generate

    return intrinsic(typed)


# For code that writes LLVM IR.


def pointer(builder: ir.IRBuilder, address: ir.Value, pointee: ir.Type = I64) -> ir.Value:
    return builder.inttoptr(address, pointee.as_pointer())


def call_llvm(builder: ir.IRBuilder, name: str, *arguments: ir.Value, result: ir.Type | None = None) -> ir.Value:
    kind = ir.FunctionType(result or ir.VoidType(), [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def splat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int) -> ir.Value:
    vector = builder.insert_element(ir.VectorType(scalar.type, lanes)(ir.Undefined), scalar, I32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(I32, lanes)([0] * lanes))


def store_nontemporal(builder: ir.IRBuilder, value: ir.Value, place: ir.Value) -> None:
    """Write whole cache lines straight to memory. Only `sfence` orders them with later stores."""
    builder.store(value, place, align=64).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


# For kernels.


def pointer_cast(dtype: np.dtype) -> Any:
    """A function from an address to the record of that dtype there, or to the array if the dtype is a scalar."""
    target = numba.from_dtype(dtype) if dtype.fields else types.CPointer(numba.from_dtype(dtype))

    @intrinsic
    def cast(_typing: Any, address: Any) -> Any:
        return target(_INT), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(target))

    return cast


integers_at, floats_at = pointer_cast(np.dtype(np.int64)), pointer_cast(np.dtype(np.float32))


@intrinsic(prefer_literal=True)
def on_stack(_typing: Any, nbytes: Any) -> Any:
    """The address of so many bytes on the caller's stack. A cache line or more starts on a cache line."""

    def generate(_context: Any, builder: ir.IRBuilder, _signature: Any, _arguments: Any) -> ir.Value:
        space = cgutils.alloca_once(builder, I8, nbytes.literal_value)
        space.align = 64 if nbytes.literal_value >= 64 else 8
        return builder.ptrtoint(space, I64)

    return _INT(nbytes), generate


# Atomics are sequentially consistent: a flag orders the data written before it, and no wake-up is lost.
atomic_load = llvm_function(lambda builder, at: builder.load_atomic(pointer(builder, at), "seq_cst", 8))
atomic_store = llvm_function(lambda builder, at, new: builder.atomic_rmw("xchg", pointer(builder, at), new, "seq_cst"))
atomic_add = llvm_function(lambda builder, at, term: builder.atomic_rmw("add", pointer(builder, at), term, "seq_cst"))


@llvm_function
def pause(builder: ir.IRBuilder) -> None:
    call_llvm(builder, "llvm.x86.sse2.pause")


@llvm_function
def sfence(builder: ir.IRBuilder) -> None:
    call_llvm(builder, "llvm.x86.sse.sfence")


@llvm_function
def call_c(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> ir.Value:
    """Call the C function at an address. Returns the whole register that holds its result."""
    return builder.call(pointer(builder, function, ir.FunctionType(I64, [I64] * len(arguments))), arguments)


def _python_caller(passes_object: bool) -> Any:
    @intrinsic
    def call(_typing: Any, identity: Any, argument: Any) -> Any:
        def emit(context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
            python = context.get_python_api(builder)
            held = python.gil_ensure()
            passed = builder.inttoptr(args[1], python.pyobj) if passes_object else python.long_from_longlong(args[1])
            result = python.call_function_objargs(builder.inttoptr(args[0], python.pyobj), [passed])
            if not passes_object:
                python.decref(passed)
            with builder.if_then(cgutils.is_null(builder, result), likely=False):
                python.gil_release(held)
                context.call_conv.return_exc(builder)
            answer = python.long_as_longlong(result) if passes_object else I64(0)
            python.decref(result)
            python.gil_release(held)
            return answer

        return _INT(_INT, _INT), emit

    return call


# Both take the GIL and call the Python object with the first `id`. An exception that it raises ends the kernel.
call_python = _python_caller(False)  # passes an integer
query_python = _python_caller(True)  # passes the object with the second `id`, and returns the integer result
