"""Our hooks into autograd: taking over a parameter's gradient, and learning when backward ends."""

import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rankwise.parallel.data.gradients import Gradient

if TYPE_CHECKING:
    from rankwise.parallel.data.reducer import Reducer


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class AfterBackward:
    """Runs `callback` when the outermost backward ends. Only the engine holds this, so it dies with that backward."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        torch.autograd.Variable._execution_engine.queue_callback(self)

    def __call__(self) -> None:
        if (node := torch._C._current_autograd_node()) is None:
            self._callback()
        else:  # reentrant checkpointing has run this backward inside a node of another
            self._handle = node.register_hook(self._queue_in_outer)

    def _queue_in_outer(self, *_: object) -> None:
        self._handle.remove()
        torch.autograd.Variable._execution_engine.queue_callback(self)


class Sink:
    """Sends all of a parameter's gradient to a reducer for as long as that lives, instead of to `.grad`."""

    def __init__(self, gradient: Gradient, reducer: "Reducer") -> None:
        parameter: Any = gradient.member.parameter
        if (previous := getattr(parameter, "grad_sink", None)) is not None:
            previous.release()
        # Autograd holds this node weakly, and would make a new one without our hook.
        self._accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        route = parameter.grad_sink = _Route(gradient, reducer)
        handle = self._accumulator.register_prehook(route.receive)
        route.release = weakref.finalize(self, _release, handle, vars(parameter))


def reducer_of(parameter: Tensor) -> "Reducer | None":
    route = getattr(parameter, "grad_sink", None)
    return route.reducer() if isinstance(route, _Route) else None


def _release(handle: Any, attributes: dict[str, Any]) -> None:
    handle.remove()
    attributes.pop("grad_sink", None)
    attributes.pop("main_grad", None)


class _Route:
    """Holds everything weakly: the garbage collector cannot see a cycle that runs through an autograd node."""

    release: Callable[[], object]

    def __init__(self, gradient: Gradient, reducer: "Reducer") -> None:
        self._gradient: Any = weakref.ref(gradient)
        self.reducer: Any = weakref.ref(reducer)

    def __call__(self) -> tuple[Tensor, bool]:
        return self.reducer().lend(self._gradient())

    def receive(self, values: tuple[Tensor | None]) -> tuple[None]:
        gradient = self._gradient()
        _postpone_hooks(gradient.member.parameter)
        self.reducer().receive(gradient, values[0])
        return (None,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled parameter is an ordinary one


class _Postponed:
    """Stands for a post-accumulate hook, which autograd would run before the gradient is in `.grad`."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self.hook = hook

    def __call__(self, parameter: Tensor) -> None:
        if reducer_of(parameter) is None:  # the wrapper is gone
            self.hook(parameter)


def _postpone_hooks(parameter: Tensor) -> None:
    with torch._C.DisableTorchFunctionSubclass():  # skips the cost of zero=3's edit guards
        hooks = parameter._post_accumulate_grad_hooks
    if hooks:
        hooks.update({key: _Postponed(hook) for key, hook in hooks.items() if not isinstance(hook, _Postponed)})


@torch.no_grad()
def run_post_accumulate_hooks(parameters: Iterable[Tensor]) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        calls = [(hook, p) for p in parameters for hook in (p._post_accumulate_grad_hooks or {}).values()]
    for hook, parameter in calls:
        (hook.hook if isinstance(hook, _Postponed) else hook)(parameter)


class StreamOrder:
    """Orders our work on an accelerator, which autograd may hand us on any stream that forward used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def follow(self) -> None:
        if self._last is not None and (current := torch.accelerator.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last = current
