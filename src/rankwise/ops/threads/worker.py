"""What each thread runs: it takes the next task from a table until none is left."""

from llvmlite import ir

from rankwise.ops.intrinsics import I64, atomic_add, integers_at, llvm_function, pointer
from rankwise.ops.threads import MAX_ARGUMENTS


def take_tasks(table: int) -> None:
    """The table holds the kernel's address, the number of tasks, their length, a counter, and then the tasks."""
    header = integers_at(table)
    while True:
        task = atomic_add(table + 24, 1)
        if task >= header[1]:
            return
        _call(header[0], table + 8 * (4 + task * header[2]))


@llvm_function
def _call(builder: ir.IRBuilder, kernel: ir.Value, task: ir.Value) -> None:
    """A C function ignores the arguments beyond its own."""
    arguments = [builder.load(builder.gep(pointer(builder, task), [I64(at)])) for at in range(MAX_ARGUMENTS)]
    builder.call(pointer(builder, kernel, ir.FunctionType(ir.VoidType(), [I64] * MAX_ARGUMENTS)), arguments)
