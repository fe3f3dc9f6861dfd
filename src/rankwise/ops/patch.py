"""The one way to replace or wrap a module's call, in place, keeping its class, parameter names and hooks.

A patch is a function `wrapper(inner, *args, **kwargs)` at a `Level`. A module's patches nest by level, whatever the
order in which they were applied. They are composed into plain `partial` objects, which `torch.compile` traces and
which `copy.deepcopy` binds to the copy, so a wrapper should be a `partial` of a top-level function, not a closure.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum, auto
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from torch import nn

from rankwise import _compat
from rankwise.errors import UnsupportedError

Forward = Callable[..., Any]
Wrapper = Callable[..., Any]

_STACKS = "_rankwise_patches"


class Level(IntEnum):
    """From the innermost to the outermost. Hooks run outside these, and `intercepted` outside the hooks."""

    KERNEL = auto()
    """Computes what the class's forward does, faster."""
    ATTENTION = auto()
    """Has transformers call our attention operator."""
    PACKING = auto()
    """Follows a row's documents: their shared prefixes, and their own lengths."""
    EP_DISPATCH = auto()
    """Sends tokens to the ranks that hold their experts."""
    TP_PARAMETERS = auto()
    """Marks the parameters whose gradients tensor parallelism must reduce."""
    TP_COLLECTIVES = auto()
    """Communicates a split layer's input and output."""
    TP_UNSPLIT = auto()
    """Bypasses the two levels below while a plan is checked."""
    RECOMPUTE = auto()
    """Activation checkpointing, which must repeat the collectives below it."""
    CONTEXT = auto()
    """Cuts or gathers a module's tokens. It is outside RECOMPUTE, which then keeps only this rank's."""
    OTHER_STAGE = auto()
    """Refuses to run a block that another pipeline rank holds."""
    ZERO = auto()
    """Gathers sharded weights. It is outside RECOMPUTE so that backward, not the repeated forward, gathers again."""
    FUSED_LOSS = auto()
    """Defers the head's matmul to the loss."""
    GRAPH = auto()
    """Replays what a block did for an earlier token."""


class _Patch(NamedTuple):
    wrapper: Wrapper
    call: Forward
    """`wrapper` around everything below it."""


class _Stack(NamedTuple):
    """One method's patches, innermost first. Never changed in place, so a snapshot of `vars(module)` restores it."""

    base: Forward
    is_instance_attribute: bool
    patches: dict[Level, _Patch]

    def below(self, level: int) -> Forward:
        return next((patch.call for at, patch in reversed(self.patches.items()) if at < level), self.base)

    @property
    def top(self) -> Forward:
        return self.below(max(Level) + 1)


def wrap(module: nn.Module, level: Level, wrapper: Wrapper, method: str = "forward") -> None:
    """Patch a method. A level holds one patch, so this replaces any earlier one there."""
    stacks = vars(module).get(_STACKS, {})
    stack = _live_stack(module, method)
    if stack is None:
        if method in stacks and max(stacks[method].patches) > level:
            raise UnsupportedError(
                f"{type(module).__name__}.{method} was replaced after rankwise had wrapped it, so it cannot be "
                "wrapped again. Replace it first, or build the model anew."
            )
        stack = _Stack(getattr(module, method), method in vars(module), {})
    patches = {at: patch for at, patch in stack.patches.items() if at < level}
    outer = [(at, patch.wrapper) for at, patch in stack.patches.items() if at > level]
    call = stack.below(level)
    for at, each in [(level, wrapper), *outer]:
        # `__wrapped__` keeps the signature, from which callers choose the arguments to pass.
        call = update_wrapper(partial(each, call), call, ("__name__", "__doc__"), ())
        patches[at] = _Patch(each, call)
    vars(module).update({method: call, _STACKS: stacks | {method: stack._replace(patches=patches)}})


@contextmanager
def wrapped(module: nn.Module, level: Level, wrapper: Wrapper) -> Iterator[None]:
    """Patch the forward for the length of a `with` block."""
    earlier = {key: vars(module)[key] for key in ("forward", _STACKS) if key in vars(module)}
    wrap(module, level, wrapper)
    try:
        yield
    finally:
        for key in ("forward", _STACKS):
            vars(module).pop(key, None)
        vars(module).update(earlier)


def set_kernel(module: nn.Module, kernel: Forward) -> None:
    """Run `kernel(module, *args, **kwargs)` in place of the class's forward, for as long as that is stock."""
    if is_stock(module):
        wrap(module, Level.KERNEL, partial(_run_kernel, kernel, type(module).forward, module))


def _run_kernel(kernel: Forward, stock: Forward, module: nn.Module, _: Forward, /, *args: Any, **kwargs: Any) -> Any:
    forward = type(module).forward
    return (kernel if forward is stock else forward)(module, *args, **kwargs)


def _live_stack(module: nn.Module, method: str = "forward") -> _Stack | None:
    """None if the method has no patches, or if other code has assigned to it since."""
    stack = vars(module).get(_STACKS, {}).get(method)
    return stack if stack is not None and vars(module).get(method) is stack.top else None


def levels(module: nn.Module) -> set[Level]:
    """The levels at which the forward has been patched."""
    stack = vars(module).get(_STACKS, {}).get("forward")
    return set(stack.patches) if stack else set()


def is_overridden(module: nn.Module) -> bool:
    """Whether other code assigned to the forward after we patched it. That code may or may not call our patches."""
    return bool(levels(module)) and _live_stack(module) is None


def is_stock(module: nn.Module) -> bool:
    """Whether, apart from our patches, the module runs a forward that torch, transformers, PEFT or we wrote."""
    stack = _live_stack(module)
    if stack.is_instance_attribute if stack else "forward" in vars(module):
        return False
    forward = getattr(type(module), "forward", None)
    # `functools.wraps` hides a monkey patch from `__module__`, and a stock decorator hides its target from the globals.
    origins = getattr(forward, "__module__", None), getattr(forward, "__globals__", {}).get("__name__")
    return all(map(_is_stock_package, origins))


def _is_stock_package(name: str | None) -> bool:
    return (name or "").partition(".")[0] in _compat.STOCK_PACKAGES


def is_stock_hook(hook: Callable[..., Any]) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return _is_stock_package(getattr(hook, "__module__", None))


def has_stock_hooks(module: nn.Module) -> bool:
    return all(map(is_stock_hook, _compat.module_hooks(module)))


def forward_below(module: nn.Module, level: Level) -> Forward:
    """The forward without the patches at `level` and outside it."""
    stack = _live_stack(module)
    return stack.below(level) if stack else module.forward


def unpatched_attributes(module: nn.Module) -> dict[str, Any]:
    """A copy of `vars(module)` without our patches. A method that was overridden since stays as it is."""
    attributes = dict(vars(module))
    for method in attributes.pop(_STACKS, {}):
        if stack := _live_stack(module, method):
            del attributes[method]
            attributes |= {method: stack.base} if stack.is_instance_attribute else {}
    return attributes


class StopForward(Exception):
    """Raise this inside `intercepted` to abandon the model's forward."""


@contextmanager
def intercepted(modules: Iterable[nn.Module], handler: Callable[..., Any]) -> Iterator[None]:
    """Send each call of these modules to `handler(module, call, *args, **kwargs)`, ahead of hooks and compilation."""
    # The slot that Module.compile fills is the one way to replace `__call__` without replacing the class.
    earlier = {module: _compat.compiled_call(module) for module in modules}
    for module, compiled in earlier.items():
        call = vars(module)[_compat.COMPILED_CALL] = partial(handler, module, compiled or _compat.eager_call(module))
        vars(call)["intercepts"] = compiled
    try:
        with suppress(StopForward):
            yield
    finally:
        for module, compiled in earlier.items():
            vars(module)[_compat.COMPILED_CALL] = compiled
