"""The row-wise kernels, as LLVM vector code. They compute in fp32 and round each result once.

All are compiled as one function, which loads faster than eight. Its table has three words for each argument, which are
read by the parameter's annotation: `Rows` for a tensor, `Value` for a float, and `ir.Value` for an integer.
"""

import inspect
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass

from llvmlite import ir
from numba.core import cgutils

from rankwise.ops.intrinsics import I64, llvm_function, pointer
from rankwise.ops.rowwise import Kernel
from rankwise.ops.simd import Code, Integer, Value


@dataclass(frozen=True)
class Rows:
    address: ir.Value
    itemsize: ir.Value
    stride: ir.Value

    def load(self, code: Code, row: Integer, index: Integer = 0) -> Value:
        return code.load(code.at(self.address, row, self.stride), index, self.itemsize)

    def store(self, vector: Value, row: Integer, index: Integer = 0) -> None:
        vector.code.store(vector, vector.code.at(self.address, row, self.stride), index, self.itemsize)


@dataclass(frozen=True)
class Task:
    """`count` rows from `first` on, of `width` elements. `wide` emits whole vectors, and `single` one lane."""

    wide: Code
    single: Code
    number: ir.Value
    first: ir.Value
    count: ir.Value
    width: ir.Value

    def rows(self) -> Iterator[ir.Value]:
        with cgutils.for_range(self.wide.builder, self.count) as loop:
            yield self.wide.builder.add(self.first, loop.index)

    def columns(self) -> Iterator[tuple[Code, ir.Value]]:
        return self.wide.each(self.width)

    def if_given(self, tensor: Rows) -> AbstractContextManager:
        return self.wide.builder.if_then(self.wide.builder.icmp_signed("!=", tensor.address, I64(0)))

    def mean(self, total: Value) -> Value:
        return total / self.wide.builder.sitofp(self.width, ir.FloatType())


def rms_norm(task: Task, out: Rows, inverse_rms: Rows, x: Rows, weight: Rows, eps: Value) -> None:
    for row in task.rows():
        squares = task.wide.reduce(task.width, lambda code, at, row=row: x.load(code, row, at).square())
        inverse = 1 / (task.mean(squares) + eps).sqrt()
        inverse_rms.store(inverse, row)
        for code, at in task.columns():
            out.store(x.load(code, row, at) * inverse * weight.load(code, 0, at), row, at)


def rms_norm_backward(
    task: Task, x_grad: Rows, weight_grads: Rows, grad: Rows, x: Rows, weight: Rows, inverse_rms: Rows
) -> None:
    """Each task adds to its own row of `weight_grads`."""
    for row in task.rows():
        inverse = inverse_rms.load(task.single, row)

        def term(code: Code, at: ir.Value, row: ir.Value = row, inverse: Value = inverse) -> Value:
            product = x.load(code, row, at) * inverse * grad.load(code, row, at)
            with task.if_given(weight_grads):
                weight_grads.store(weight_grads.load(code, task.number, at) + product, task.number, at)
            return product * weight.load(code, 0, at)

        along = task.mean(task.wide.reduce(task.width, term)) * inverse
        for code, at in task.columns():
            scaled = grad.load(code, row, at) * weight.load(code, 0, at)
            x_grad.store((scaled - x.load(code, row, at) * along) * inverse, row, at)


def _sigmoid(x: Value, linear: Value, cubic: Value) -> Value:
    return 1 / (1 + (0 - x * (x * cubic * x + linear)).exp())


def activation(task: Task, out: Rows, gate: Rows, up: Rows, linear: Value, cubic: Value) -> None:
    for row in task.rows():
        for code, at in task.columns():
            x = gate.load(code, row, at)
            out.store(x * _sigmoid(x, linear, cubic) * _load_or_one(task, code, up, row, at), row, at)


def activation_backward(
    task: Task, gate_grad: Rows, up_grad: Rows, grad: Rows, gate: Rows, up: Rows, linear: Value, cubic: Value
) -> None:
    for row in task.rows():
        for code, at in task.columns():
            x, upstream = gate.load(code, row, at), grad.load(code, row, at)
            sigmoid = _sigmoid(x, linear, cubic)
            value = x * sigmoid
            slope = sigmoid + value * (1 - sigmoid) * (x * (3 * cubic) * x + linear)
            gate_grad.store(upstream * _load_or_one(task, code, up, row, at) * slope, row, at)
            with task.if_given(up_grad):
                up_grad.store(upstream * value, row, at)


def _load_or_one(task: Task, code: Code, tensor: Rows, row: ir.Value, at: ir.Value) -> Value:
    result = cgutils.alloca_once_value(code.builder, code.splat(1).ir)
    with task.if_given(tensor):
        code.builder.store(tensor.load(code, row, at).ir, result)
    return Value(code, code.builder.load(result))


def rotary(
    task: Task, out: Rows, x: Rows, cos: Rows, sin: Rows, period: ir.Value, half: ir.Value, is_backward: Value
) -> None:
    """A row is one token's heads, of two halves each. The rows of `cos` and `sin` repeat with `period`."""
    builder = task.wide.builder
    for row in task.rows():
        position = builder.urem(row, period)
        with cgutils.for_range_slice(builder, I64(0), task.width, builder.add(half, half)) as (head, _):
            for code, low in task.wide.each(half):
                high, is_reversed = builder.add(low, half), code.splat(is_backward) > 0
                first, second = builder.add(head, low), builder.add(head, high)
                a, b = x.load(code, row, first), x.load(code, row, second)
                sin_low, sin_high = sin.load(code, position, low), sin.load(code, position, high)
                to_first = sin_high.where(is_reversed, 0 - sin_low)
                to_second = (0 - sin_low).where(is_reversed, sin_high)
                out.store(a * cos.load(code, position, low) + b * to_first, row, first)
                out.store(b * cos.load(code, position, high) + a * to_second, row, second)


def softmax_statistics(task: Task, maxima: Rows, sums: Rows, x: Rows) -> None:
    """Each row's maximum, and its sum of `exp(x - maximum)`."""
    for row in task.rows():
        top = task.wide.reduce(task.width, lambda code, at, row=row: x.load(code, row, at), is_maximum=True)
        total = task.wide.reduce(task.width, lambda code, at, row=row, top=top: (x.load(code, row, at) - top).exp())
        maxima.store(top, row)
        sums.store(total, row)


def scaled_exp(task: Task, out: Rows, x: Rows, shifts: Rows, scales: Rows) -> None:
    for row in task.rows():
        shift, scale = shifts.load(task.single, row), scales.load(task.single, row)
        for code, at in task.columns():
            out.store((x.load(code, row, at) - shift).exp() * scale, row, at)


def adamw(
    task: Task,
    master: Rows,
    rounded: Rows,
    grad: Rows,
    mean: Rows,
    variance: Rows,
    grad_scale: Value,
    mean_rate: Value,
    variance_rate: Value,
    variance_correction: Value,
    eps: Value,
    kept: Value,
    step_size: Value,
) -> None:
    """The tensors are flat, so a task's rows are one run of elements."""
    row = task.first
    for code, at in task.wide.each(task.count):
        gradient, first, second = (each.load(code, row, at) for each in (grad, mean, variance))
        gradient *= grad_scale
        first += (gradient - first) * mean_rate
        second += (gradient.square() - second) * variance_rate
        mean.store(first, row, at)
        variance.store(second, row, at)
        change = first * step_size / (second.sqrt() * variance_correction + eps)
        with task.if_given(rounded):  # where it is not the rounded master, the user has written to it
            exact, seen = master.load(code, row, at), rounded.load(code, row, at)
            master.store(exact.where(exact.rounded_to_bfloat16().compare("==", seen), seen), row, at)
        weight = master.load(code, row, at) * kept - change
        master.store(weight, row, at)
        with task.if_given(rounded):
            rounded.store(weight, row, at)


def dispatch(table: int, number: int, first: int, count: int) -> None:
    _dispatch(table, number, first, count)


@llvm_function
def _dispatch(builder: ir.IRBuilder, table: ir.Value, number: ir.Value, first: ir.Value, count: ir.Value) -> None:
    wide, single = Code(builder), Code(builder, 1)

    def word(index: int, kind: ir.Type = I64) -> ir.Value:
        return builder.load(pointer(builder, wide.at(table, index, 8), kind))

    def argument(index: int, annotation: type) -> object:
        if annotation is Rows:
            return Rows(word(index), word(index + 1), word(index + 2))
        if annotation is Value:
            return single.splat(builder.fptrunc(word(index, ir.DoubleType()), ir.FloatType()))
        return word(index)

    for kernel in Kernel:
        emit = globals()[kernel.name.lower()]
        _, *parameters = inspect.signature(emit).parameters.values()
        with builder.if_then(builder.icmp_signed("==", word(0), I64(kernel.value))):
            arguments = [argument(2 + 3 * at, parameter.annotation) for at, parameter in enumerate(parameters)]
            emit(Task(wide, single, number, first, count, word(1)), *arguments)
