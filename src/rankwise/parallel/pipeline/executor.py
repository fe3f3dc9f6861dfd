"""Runs one rank's actions of any schedule."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from rankwise.ops.wgrad_store import WeightGradStore
from rankwise.parallel.pipeline.p2p import P2P
from rankwise.parallel.pipeline.partition import Stage
from rankwise.parallel.pipeline.replay import RecordedOutputs
from rankwise.schedules import Action

RunStage = Callable[[Stage, int, RecordedOutputs], Tensor | RecordedOutputs]
"""Runs a stage on a microbatch, from the record that it received to the next record or the loss."""
ReductionScope = Callable[[list[str], list[str]], AbstractContextManager[Any]]
"""Surrounds a pass that completes gradients, given the stage's parameters and those that get no more this step."""
ActionContext = Callable[[Action], AbstractContextManager[Any]]


class Executor:
    """One step on one rank."""

    def __init__(
        self,
        stages: Sequence[Stage],
        actions: Sequence[Action],
        p2p: P2P,
        run_stage: RunStage,
        reducing_gradients: ReductionScope,
    ) -> None:
        self._stages, self._actions, self._p2p = stages, actions, p2p
        self._run_stage, self._reducing_gradients = run_stage, reducing_gradients
        # The inputs and outputs of each forward. Holding edges lets the outputs be freed once they are sent.
        # Keyed, as `_stores` is, by `action[1:]`: the stage and the microbatch.
        self._graphs: dict[tuple[int, int], tuple[list[Tensor], list[GradientEdge]]] = {}
        self._stores = {action[1:]: WeightGradStore() for action in actions if action.kind == "W"}
        self._passes_left = Counter(action.stage for action in actions if action.kind == "B")
        self._losses: list[Tensor] = []

    def run(self, context: ActionContext) -> list[Tensor]:
        """Run each action inside `context`, once its input has arrived. Return the last stage's losses, if any."""
        handlers: dict[str, Callable[..., None]] = {
            "F": self._forward,
            "B": self._backward,
            "W": self._weight_gradients,
        }
        try:
            for action in self._actions:
                received = self._receive(action)
                with context(action):
                    handlers[action.kind](action, received)
                del received
            self._p2p.finish()
        finally:
            for store in self._stores.values():
                store.clear()
        return self._losses

    def _receive(self, action: Action) -> Any:
        source = action.stage + (-1 if action.kind == "F" else 1)
        if action.kind == "W" or not 0 <= source < len(self._stages):
            return []
        return self._p2p.recv(action._replace(stage=source))

    def _forward(self, action: Action, record: RecordedOutputs) -> None:
        stage = self._stages[action.stage]
        with self._stores.get(action[1:], nullcontext()):
            result = self._run_stage(stage, action.microbatch, record)
        if isinstance(result, Tensor):
            self._losses.append(result.detach())
            outputs = [result] if result.requires_grad else []
        else:
            self._p2p.send(action, result)
            outputs = _differentiable(result)
        if torch.is_grad_enabled():
            inputs, _ = self._graphs[action[1:]] = _differentiable(record), list(map(get_gradient_edge, outputs))
            for leaf in inputs:  # the stage ran on copies, so these need only collect gradients
                leaf.data = leaf.new_empty(()).expand(leaf.shape)

    def _backward(self, action: Action, gradients: list[Tensor | None]) -> None:
        (inputs, outputs), store = self._graphs.pop(action[1:]), self._stores.get(action[1:])
        with self._finishing_gradients(action.stage) if store is None else nullcontext():
            if self._stages[action.stage].is_last:
                gradients = [torch.ones_like(self._losses[-1]) for _ in outputs]
            pairs = [(edge, grad) for edge, grad in zip(outputs, gradients, strict=True) if grad is not None]
            if pairs:
                torch.autograd.backward([edge for edge, _ in pairs], [grad for _, grad in pairs])
            if action.stage:
                self._p2p.send(action, [tensor.grad for tensor in inputs])
        if store is not None:
            store.flush()

    def _weight_gradients(self, action: Action, _received: Any) -> None:
        with self._finishing_gradients(action.stage):
            self._stores[action[1:]].pop()

    def _finishing_gradients(self, stage: int) -> AbstractContextManager[Any]:
        """Surrounds a microbatch's W, or its B where the schedule has no W."""
        self._passes_left[stage] -= 1
        names, final = list(self._stages[stage].parameters), []
        if not self._passes_left[stage]:
            unfinished = {name for other in +self._passes_left for name in self._stages[other].parameters}
            final = [name for name in names if name not in unfinished]
        return self._reducing_gradients(names, final)


def _differentiable(record: RecordedOutputs) -> list[Tensor]:
    return [tensor for call in record for tensor in call.tensors if isinstance(tensor, Tensor) and tensor.requires_grad]
