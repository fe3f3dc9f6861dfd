"""Our hooks into autograd: taking over a parameter's gradient, and learning when backward ends."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rankwise.data_parallel.gradients import Gradient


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

    def __init__(
        self,
        gradient: Gradient,
        lend: Callable[[Gradient], tuple[Tensor, bool]],
        receive: Callable[[Gradient, Tensor | None], None],
    ) -> None:
        parameter: Any = gradient.member.parameter
        if (previous := getattr(parameter, "grad_sink", None)) is not None:
            previous.release()
        # Autograd holds this node weakly, and would make a new one without our hook.
        self._accumulator = torch.autograd.graph.get_gradient_edge(parameter).node
        route = parameter.grad_sink = _Route(gradient, lend, receive)
        handle = self._accumulator.register_prehook(route.receive)
        route.release = weakref.finalize(self, _release, handle, vars(parameter))


def _release(handle: Any, attributes: dict[str, Any]) -> None:
    handle.remove()
    attributes.pop("grad_sink", None)
    attributes.pop("main_grad", None)


class _Route:
    """Holds everything weakly: the garbage collector cannot see a cycle that runs through an autograd node."""

    release: Callable[[], object]

    def __init__(self, gradient: Gradient, lend: Any, receive: Any) -> None:
        self._gradient = weakref.ref(gradient)
        self._lend: Any = weakref.WeakMethod(lend)
        self._receive: Any = weakref.WeakMethod(receive)

    def __call__(self) -> tuple[Tensor, bool]:
        return self._lend()(self._gradient())

    def receive(self, values: tuple[Tensor | None]) -> tuple[None]:
        self._receive()(self._gradient(), values[0])
        return (None,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled parameter is an ordinary one


class StreamOrder:
    """Orders our work on an accelerator, which autograd may hand us on any stream that forward used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def follow(self) -> None:
        if self._last is not None and (current := torch.accelerator.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last = current
