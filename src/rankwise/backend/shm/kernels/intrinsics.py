"""What kernels need and Numba lacks: raw memory, atomics, system calls, and a way back into Python."""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from rankwise.backend.shm.kernels import records
from rankwise.ops.jit import OPTIONS

helper: Callable[[Callable], Any] = register_jitable(**OPTIONS)

I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)
_INT = types.int64


def pointer(builder: ir.IRBuilder, address: ir.Value, pointee: ir.Type = I64) -> ir.Value:
    return builder.inttoptr(address, pointee.as_pointer())


def _caster(target: types.Type) -> Any:
    @intrinsic
    def cast(_typing: Any, address: Any) -> Any:
        return target(_INT), lambda context, builder, _, args: builder.inttoptr(args[0], context.get_value_type(target))

    return cast


def record_caster(dtype: np.dtype) -> Any:
    return _caster(numba.from_dtype(dtype))


words_at = _caster(types.CPointer(_INT))
lane_at = record_caster(records.LANE)
header_at = record_caster(records.HEADER)
span_at = record_caster(records.SPAN)
region_at = record_caster(records.REGION)
mail_at = record_caster(records.MAIL)
crates_at = record_caster(records.CRATES)
envelope_at = record_caster(records.ENVELOPE)

this_thread = types.ExternalFunction("pthread_self", _INT())
this_core = types.ExternalFunction("sched_getcpu", types.int32())
give_way = types.ExternalFunction("sched_yield", types.int32())
syscall = types.ExternalFunction("syscall", _INT(*[_INT] * 7))
_clock_gettime = types.ExternalFunction("clock_gettime", types.int32(types.int32, _INT))


@intrinsic
def load(_typing: Any, address: Any) -> Any:
    """Atomics are sequentially consistent: a flag orders the data before it, and no wake-up is lost."""
    return _INT(_INT), lambda _, builder, __, args: builder.load_atomic(pointer(builder, args[0]), "seq_cst", 8)


def _read_modify_write(operation: str) -> Any:
    @intrinsic
    def update(_typing: Any, address: Any, value: Any) -> Any:
        def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
            return builder.atomic_rmw(operation, pointer(builder, args[0]), args[1], "seq_cst")

        return _INT(_INT, _INT), emit

    return update


store = _read_modify_write("xchg")
add = _read_modify_write("add")


def _instruction(name: str) -> Any:
    @intrinsic
    def run(_typing: Any) -> Any:
        def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, _args: Any) -> None:
            builder.call(cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.VoidType(), []), name), [])

        return types.void(), emit

    return run


pause = _instruction("llvm.x86.sse2.pause")
finish_streaming = _instruction("llvm.x86.sse.sfence")  # streamed stores keep no order with a flag without it


def store_streaming(builder: ir.IRBuilder, value: ir.Value, place: ir.Value) -> None:
    """Write whole cache lines straight to memory."""
    builder.store(value, place, align=64).set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


@intrinsic
def scratch(_typing: Any) -> Any:
    """The address of two words on the caller's stack."""
    return _INT(), lambda _, builder, __, ___: builder.ptrtoint(cgutils.alloca_once(builder, I64, 2), I64)


@helper
def now_ns() -> int:
    time = scratch()
    _clock_gettime(1, time)  # CLOCK_MONOTONIC
    return words_at(time)[0] * 1_000_000_000 + words_at(time)[1]


@intrinsic
def call_c(_typing: Any, function: Any, arguments: Any) -> Any:
    """Call the C function at an address with a tuple of integers. Returns the register that holds its result."""

    def emit(_context: Any, builder: ir.IRBuilder, _signature: Any, args: Any) -> ir.Value:
        values = cgutils.unpack_tuple(builder, args[1])
        return builder.call(pointer(builder, args[0], ir.FunctionType(I64, [I64] * len(values))), values)

    return _INT(_INT, types.UniTuple(_INT, len(arguments))), emit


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


# Both call the Python object with that `id`, holding the GIL. An exception that it raises ends the kernel.
call_python = _python_caller(False)  # with an integer
ask_python = _python_caller(True)  # with the object that has the second `id`, for an integer
