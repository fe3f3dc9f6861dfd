"""Follows a user's `backward()` calls, and tells a `ZeroEngine` where each begins and ends."""

import weakref
from collections.abc import Sequence

from torch import Tensor
from torch.optim import Optimizer

from rankwise import _compat
from rankwise.errors import TrainingError
from rankwise.ops.wgrad_store import WeightGradStore, active_store, refuse_pending
from rankwise.parallel.data.autograd import AfterBackward, in_backward
from rankwise.parallel.data.buffers import BufferBroadcast
from rankwise.parallel.data.engine import ZeroEngine
from rankwise.parallel.data.lockstep import NextOp


class BackwardHooks:
    """Reduces from autograd hooks, where a `Trainer` calls the engine itself. `syncs` is False in no_sync()."""

    def __init__(self, engine: ZeroEngine, buffers: BufferBroadcast | None) -> None:
        self._engine, self._broadcast_buffers = engine, buffers
        self.syncs = True
        self._backward: weakref.ref[AfterBackward] | None = None
        self._has_gradients = self._reduction_owed = False
        self._stores: weakref.WeakSet[WeightGradStore] = weakref.WeakSet()
        self._unreduced: list[tuple[Tensor, int]] = []  # what `.grad` shows after no_sync(), with its version
        self._checked: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        engine.reducer.on_gradient, engine.reducer.on_step = self._on_gradient, self._on_step
        if engine.gatherer:
            engine.gatherer.on_backward = self._on_backward

    @_compat.disable_dynamo
    def watch(self, outputs: Sequence[Tensor]) -> None:
        """After a forward. A rank whose backward reaches no parameter must still take part in the reduction."""
        if (store := active_store()) is not None:
            self._stores.add(store)
        for output in outputs:
            if output.grad_fn is not None and self._engine.group.size > 1:
                output.register_hook(self._on_output_gradient)

    def _on_output_gradient(self, _: Tensor) -> None:
        if _compat.is_plain_backward():  # a plain backward(), not autograd.grad()
            self._on_gradient()

    def _on_backward(self) -> None:
        if self._backward is not None:
            if self._backward() is not None:
                return
            self._engine.reducer.recover()  # the last backward raised
        self._backward = weakref.ref(AfterBackward(self._end_backward))
        self._has_gradients = False

    def _on_gradient(self) -> None:
        self._on_backward()
        if self._has_gradients:
            return
        self._has_gradients = True
        engine = self._engine
        if engine.zero >= 2:
            engine.lockstep.sync(NextOp.BACKWARD if self.syncs else NextOp.ACCUMULATE)
        if self._reduces() and not self._stores:
            engine.reducer.open_window(engine.reducer.flats)

    def _reduces(self) -> bool:
        return self.syncs or self._engine.zero >= 2

    def _end_backward(self) -> None:
        self._backward = None
        self._engine.reducer.close_window()
        if self._engine.gatherer:
            self._engine.gatherer.close()
        if self._has_gradients:
            self._reduction_owed |= self._reduces()
            for store in self._stores if self._is_deferred() else ():
                store.put(self._end_gradients)  # last in this microbatch's batch
            self._end_gradients()

    def _end_gradients(self) -> None:
        reducer = self._engine.reducer
        if self._reduction_owed and not self._is_deferred():
            self._finish()
        else:
            reducer.visible.refresh()
            if self._engine.group.size > 1 and not self._engine.zero:
                self._unreduced = [
                    (g.exposed_grad, _compat.version(g.exposed_grad))
                    for g in reducer.gradients
                    if g.exposed_grad is not None
                ]

    def _on_step(self, optimizer: Optimizer) -> None:
        """A plain optimizer knows nothing of `no_sync()`, so reduce what the last backward left."""
        if optimizer not in self._checked:
            self._engine.refuse_new_parameters(optimizer)
            self._checked.add(optimizer)
        if self._engine.zero or not self._engine.reducer.unfinished or in_backward():
            return
        if any(_compat.version(gradient) != version for gradient, version in self._unreduced):
            raise TrainingError(
                "The gradients were changed, as by clip_grad_norm_, before they were averaged over the ranks: the "
                "last backward ran inside no_sync(). Run the last backward of each step outside it."
            )
        refuse_pending(gradient.info.parameter for gradient in self._engine.reducer.gradients)
        self._finish()

    def _finish(self) -> None:
        self._reduction_owed, self._unreduced = False, []
        # DDP waits for the next forward, which hangs if only one rank then evaluates.
        if self._broadcast_buffers:
            self._broadcast_buffers()
        self._engine.reducer.finish()

    def _is_deferred(self) -> bool:
        return bool(self._stores) and any(gradient.is_deferred for gradient in self._engine.reducer.gradients)
