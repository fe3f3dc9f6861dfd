"""When buckets are reduced: each as soon as its gradients are complete, in one order that all ranks share.

A *reduction window* is a pass that completes gradients. Those that come outside a window only accumulate, and `finish`
reduces whatever any rank still holds, so a wrong guess at completeness costs time and never changes the result.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from rankwise import _compat
from rankwise.distributed.group import Group
from rankwise.errors import UnsupportedError
from rankwise.parallel.data.autograd import GradientSink, StreamOrder, in_backward, run_post_accumulate_hooks
from rankwise.parallel.data.gradients import FlatGradients, Gradient, StagingBuffers, write
from rankwise.parallel.data.lockstep import Lockstep, NextOp
from rankwise.parallel.data.visible import VisibleGradients
from rankwise.parallel.data.weights import FlatWeights, allocate_buffers


class Reducer:
    """Gradients arrive by `receive`, from autograd, or by `buffer_for`, from layers that write into the bucket."""

    def __init__(
        self, weights: Sequence[FlatWeights], groups: Sequence[Group], lockstep: Lockstep, zero: int, average: bool
    ) -> None:
        self._group, self._lockstep = groups[0], lockstep
        buckets = [flat.bucket for flat in weights]
        self._staging = None
        if zero < 2:
            wholes = allocate_buffers(buckets, groups, lambda bucket: bucket.kind.master_dtype)
        else:  # a bucket that no other rank reduces is written in place
            wholes = [torch.empty_like(flat.master) if flat.group.size == 1 else None for flat in weights]
            self._staging = StagingBuffers([flat.bucket for flat in weights if flat.group.size > 1], self._group)
        self.flats = [FlatGradients(flat, whole, average) for flat, whole in zip(weights, wholes, strict=True)]
        flats = self.flats  # not `self`, which would make a reference cycle
        lockstep.join_reduction = lambda index: flats[index].join_reduction()
        self.gradients = [gradient for flat in self.flats for gradient in flat.gradients]
        self.visible = VisibleGradients(self.gradients, is_sliced=zero > 0)
        self.on_gradient: Callable[[], None] | None = None
        self.on_step: Callable[[Optimizer], None] | None = None  # any optimizer is about to update the parameters
        self.unfinished = False
        self._streams = StreamOrder(self._group.device)
        self._in_flight: deque[FlatGradients] = deque()
        self._due: deque[FlatGradients] = deque()
        self._awaited: dict[FlatGradients, set[Gradient]] = {}
        self._deferred: Gradient | None = None
        self._never_used: set[Gradient] | None = None
        self._is_between_blocks_only = False
        self._sinks = [GradientSink(gradient, self) for gradient in self.gradients]

    def reduce_only_between(self, blocks: Sequence[nn.Module], parameters: Iterable[Tensor]) -> None:
        """For ranks that exchange tokens inside `blocks`, and so must all start a reduction at the same place.

        Otherwise one could wait for a bucket that its peer, which lacks a gradient, holds until after the exchange.
        """
        self._is_between_blocks_only = bool(blocks)
        places = {id(parameter): place for place, parameter in enumerate(parameters)}
        firsts = {flat: min(places[id(each.info.parameter)] for each in flat.gradients) for flat in self.flats}

        def reduce_after(last: int, _gradient: Tensor) -> None:
            while self._due and firsts[self._due[0]] > last:
                self._awaited[self._due[0]].clear()
                self._start_reduction(self._due.popleft())

        @_compat.disable_dynamo
        def watch(last: int, _block: nn.Module, _args: object, output: object) -> None:
            if hidden := [tensor for tensor in _compat.tensors_in(output)[:1] if tensor.requires_grad]:
                hidden[0].register_hook(partial(reduce_after, last))

        for block in blocks:
            last = max((places[id(parameter)] for parameter in block.parameters()), default=len(places))
            block.register_forward_hook(partial(watch, last))

    def open_window(self, flats: Iterable[FlatGradients]) -> None:
        self._before_write()
        self._due = deque(flats)
        # Parameters that no step has used are not awaited, or an unused head would delay every later bucket.
        self._awaited = {flat: set(flat.gradients) - (self._never_used or set()) for flat in self._due}

    def close_window(self) -> None:
        while self._due:
            self._start_reduction(self._due.popleft())
        self.abandon_window()

    def abandon_window(self) -> None:
        self._due.clear()
        self._awaited, self._deferred = {}, None

    def _wait_for_all(self) -> None:
        while self._in_flight:
            self._wait_for_oldest()

    def finish(self) -> None:
        """Collective: reduce what is left on any rank, and leave each gradient where the optimizer looks for it."""
        self._before_write()
        self._wait_for_all()
        left = [flat.unreduced or any(g.early is not None for g in flat.gradients) for flat in self.flats]
        late = [gradient.late is not None for gradient in self.gradients]
        anywhere = iter(self._lockstep.sum_flags([*left, *late, *(gradient.used for gradient in self.gradients)]))
        for flat in [flat for flat in self.flats if next(anywhere)]:
            self._start_reduction(flat, announce=False)
        self._wait_for_all()
        for gradient in [gradient for gradient in self.gradients if next(anywhere)]:
            gradient.flat.reduce_late(gradient)
        for gradient in self.gradients:
            gradient.used = bool(next(anywhere))
        candidates = self.gradients if self._never_used is None else self._never_used
        self._never_used = {gradient for gradient in candidates if not gradient.used}
        self.unfinished = False
        self.visible.show()
        run_post_accumulate_hooks(gradient.info.parameter for gradient in self.gradients if gradient.used)

    def clear(self, gradients: Iterable[Gradient], set_to_none: bool) -> None:
        self.abandon_window()
        self._wait_for_all()
        self.visible.absorb_edits()
        for gradient in gradients:
            (gradient.clear if set_to_none else gradient.zero)()
        self.visible.show()

    def recover(self) -> None:
        """After a pass that raised: keep only the gradients that a user can still see."""
        self.clear([gradient for gradient in self.gradients if gradient.info.parameter.grad is None], True)

    def _before_write(self) -> None:
        self._streams.follow()
        self.visible.absorb_edits()
        self.unfinished = True

    def buffer_for(self, gradient: Gradient) -> tuple[Tensor, bool]:
        """Where a layer should write its weight's gradient, and whether that is uninitialised."""
        if not in_backward():
            self._note_deferred(gradient)
        elif self.on_gradient:
            self.on_gradient()
        self._before_write()
        return self._destination(gradient)

    def _note_deferred(self, gradient: Gradient) -> None:
        """No hook says that a deferred write has ended, but the start of the next one does."""
        if gradient.flat not in self._awaited:
            return
        previous, self._deferred = self._deferred, gradient
        if previous is None:
            for awaited in self._awaited.values():
                awaited -= {other for other in awaited if not other.is_deferred and other is not gradient}
        elif previous is not gradient:
            self._complete(previous)

    def receive(self, gradient: Gradient, value: Tensor | None) -> None:
        """Autograd has all of a parameter's gradient from this pass; None if layers wrote it themselves."""
        if value is not None and torch.is_grad_enabled():
            raise UnsupportedError(
                "backward(create_graph=True) cannot leave a differentiable .grad, since gradients go into buckets. "
                "Use torch.autograd.grad(..., create_graph=True), and call a plain backward() on the final loss."
            )
        if self.on_gradient:
            self.on_gradient()
        self._before_write()
        if value is not None and self._staging and gradient.flat not in self._awaited:
            # The norms and biases of a split backward must not tie up a buffer each until its weight pass.
            gradient.early = gradient.new_buffer() if gradient.early is None else gradient.early
            gradient.early.add_(value.detach())
            gradient.used = True
        elif value is not None:
            write(*self._destination(gradient), value.detach())
        if gradient.flat in self._awaited and not gradient.is_deferred:
            self._complete(gradient)

    def _destination(self, gradient: Gradient) -> tuple[Tensor, bool]:
        if gradient.flat in self._awaited and gradient not in self._awaited[gradient.flat]:
            # As from a weight in two reentrant checkpoints. Kept apart even if its bucket is not yet reduced, or the
            # bits would depend on the bucket size.
            gradient.late = gradient.new_buffer() if gradient.late is None else gradient.late
            gradient.used = True
            return gradient.late, False
        self._make_writable(gradient.flat)
        return gradient.destination()

    def _complete(self, gradient: Gradient) -> None:
        self._awaited[gradient.flat].discard(gradient)
        if self._is_between_blocks_only and in_backward():
            return
        while self._due and not self._awaited[self._due[0]]:
            self._start_reduction(self._due.popleft())

    def _make_writable(self, flat: FlatGradients) -> None:
        while flat in self._in_flight:
            self._wait_for_oldest()
        if flat.whole is None and self._staging:
            while (whole := self._staging.acquire(flat.bucket)) is None and self._in_flight:
                self._wait_for_oldest()
            flat.whole = flat.sliced.new_empty(flat.bucket.numel) if whole is None else whole

    @torch.no_grad()
    def _start_reduction(self, flat: FlatGradients, announce: bool = True) -> None:
        is_joined = True
        if announce and self._lockstep.gather:
            is_joined = bool(self._lockstep.sync(NextOp.REDUCE, self.flats.index(flat)))
        self._streams.follow()
        self._make_writable(flat)
        flat.start_reduction(communicate=is_joined)
        self._in_flight.append(flat)

    def _wait_for_oldest(self) -> None:
        flat = self._in_flight.popleft()
        flat.finish_reduction()
        if self._staging and not flat.keeps_whole:
            self._staging.release(flat.bucket)
            flat.whole = None
