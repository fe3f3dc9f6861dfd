"""Our hooks into torch: taking over a parameter's gradient, learning when backward ends, and seeing optimizer steps."""

import gc
import weakref
from collections.abc import Callable, Iterable
from functools import cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from rankwise import _compat
from rankwise.errors import UnsupportedError
from rankwise.parallel.data.gradients import Gradient

if TYPE_CHECKING:
    from rankwise.parallel.data.reducer import Reducer


def in_backward() -> bool:
    return _compat.current_graph_task_id() != -1


class AfterBackward:
    """Runs `callback` when the outermost backward ends. Only autograd holds this, so a failed backward frees it."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        _compat.queue_callback(self)

    def __call__(self) -> None:
        if (node := _compat.current_autograd_node()) is None:
            self._callback()
        else:  # reentrant checkpointing has run this backward inside a node of another
            self._handle = node.register_hook(self._queue_in_outer)

    def _queue_in_outer(self, *_: object) -> None:
        self._handle.remove()
        _compat.queue_callback(self)


class GradientSink:
    """Sends all of a parameter's gradient to a reducer for as long as that lives, instead of to `.grad`."""

    def __init__(self, gradient: Gradient, reducer: "Reducer") -> None:
        parameter: Any = gradient.info.parameter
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
    """A parameter's `grad_sink`. Its references are weak: the collector cannot see a cycle through an autograd node."""

    release: Callable[[], object]

    def __init__(self, gradient: Gradient, reducer: "Reducer") -> None:
        self._gradient: Any = weakref.ref(gradient)
        self.reducer: Any = weakref.ref(reducer)

    def __call__(self) -> tuple[Tensor, bool]:
        return self.reducer().buffer_for(self._gradient())

    def receive(self, values: tuple[Tensor | None]) -> tuple[None]:
        gradient = self._gradient()
        _postpone_hooks(gradient.info.parameter)
        self.reducer().receive(gradient, values[0])
        return (None,)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickled parameter is an ordinary one


class _Postponed:
    """Wraps a post-accumulate hook, which autograd would run before the gradient is in `.grad`."""

    def __init__(self, hook: Callable[[Tensor], None]) -> None:
        self.hook = hook

    def __call__(self, parameter: Tensor) -> None:
        if reducer_of(parameter) is None:  # the wrapper is gone
            self.hook(parameter)


def _postpone_hooks(parameter: Tensor) -> None:
    with _compat.disable_torch_function():  # skips the cost of zero=3's edit guards
        hooks = _compat.post_accumulate_hooks(parameter)
    if hooks:
        hooks.update({key: _Postponed(hook) for key, hook in hooks.items() if not isinstance(hook, _Postponed)})


@torch.no_grad()
def run_post_accumulate_hooks(parameters: Iterable[Tensor]) -> None:
    with _compat.disable_torch_function():
        calls = [(hook, p) for p in parameters for hook in (_compat.post_accumulate_hooks(p) or {}).values()]
    for hook, parameter in calls:
        (hook.hook if isinstance(hook, _Postponed) else hook)(parameter)


class StreamOrder:
    """Orders our work on an accelerator, where autograd calls us on whichever stream forward used."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._last = None if device.type == "cpu" else torch.accelerator.current_stream(device)

    def follow(self) -> None:
        if self._last is not None and (current := torch.accelerator.current_stream(self._device)) != self._last:
            current.wait_stream(self._last)
            self._last = current


DDP_REFUSAL = (
    "DistributedDataParallel cannot be combined with rankwise.DataParallel or rankwise.parallelize, which reduce the "
    "gradients themselves. Use one of them: leave out DistributedDataParallel, and do not pass the model to "
    'accelerator.prepare(). For stock DDP on this backend, only call init_process_group("rankwise").'
)


@cache
def install_global_hooks() -> None:
    """For a DDP or an optimizer that a user builds on a wrapped model without telling us."""
    nn.modules.module.register_module_module_registration_hook(_refuse_ddp)
    register_optimizer_step_pre_hook(_before_step)


def _refuse_ddp(parent: nn.Module, _: str, child: nn.Module | None) -> None:
    """DDP would overwrite each gradient with the zeros that it saw during backward."""
    if isinstance(parent, DistributedDataParallel) and child is not None and any(map(reducer_of, child.parameters())):
        gc.collect()  # a wrapper that was dropped holds on to the parameters until it is collected
        if any(map(reducer_of, child.parameters())):
            raise UnsupportedError(DDP_REFUSAL)


@_compat.disable_dynamo
def _before_step(optimizer: Optimizer, *_: object) -> None:
    for reducer in dict.fromkeys(map(reducer_of, _compat.parameters_of(optimizer))):
        if reducer is not None and reducer.on_step:
            reducer.on_step(optimizer)
