"""Keeps the buffers that training changes, such as running statistics, equal to the first rank's, as DDP does."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed.group import Group

_COALESCED_BYTES = 1 << 18

_Shape = tuple[torch.Size, torch.dtype] | None


class BufferBroadcast:
    """Calling it is collective, and free for a model without persistent buffers.

    Non-persistent ones are left alone: they are caches, such as rotary tables, that follow each rank's own input.
    """

    def __init__(self, model: nn.Module, group: Group) -> None:
        self._group = group
        self._places = [
            (module, name)
            for module in (model.modules() if group.size > 1 else ())
            for name, buffer in _compat.own_buffers(module).items()
            if name not in _compat.non_persistent_buffers(module) and (buffer is None or buffer.layout == torch.strided)
        ]
        self._agreed: list[_Shape] = []

    @property
    def has_new_shapes(self) -> bool:
        """Whether a forward here has replaced a buffer by one of another size, or filled one that was None."""
        return self._shapes() != self._agreed

    @torch.no_grad()
    def __call__(self, has_new_shapes: bool = True) -> None:
        """Pass False if that is so on every rank, which spares the hosts an exchange."""
        if not self._places:
            return
        if has_new_shapes:
            self._agreed = self._group.broadcast_object(self._shapes())
        small: dict[torch.dtype, list[Tensor]] = defaultdict(list)
        for buffer in self._shaped_like_the_first_ranks():
            if buffer.nbytes > _COALESCED_BYTES:
                self._group.broadcast(buffer)
            else:
                small[buffer.dtype].append(buffer)
        for buffers in small.values():
            self._group.broadcast_coalesced(buffers)

    def _shapes(self) -> list[_Shape]:
        held = (_compat.own_buffers(module).get(name) for module, name in self._places)
        return [None if buffer is None else (buffer.shape, buffer.dtype) for buffer in held]

    def _shaped_like_the_first_ranks(self) -> list[Tensor]:
        for (module, name), mine, wanted in zip(self._places, self._shapes(), self._agreed, strict=True):
            table = _compat.own_buffers(module)
            buffer = table.get(name)
            if mine != wanted:
                table[name] = wanted and torch.empty(wanted[0], dtype=wanted[1], device=self._group.device)
            elif buffer is not None and not buffer.is_contiguous():  # such as an expanded one, which cannot be written
                table[name] = buffer.contiguous()
        # Through `.data`, so that a graph that saved the buffer can still run backward.
        return [
            buffer.data
            for module, name in self._places
            if (buffer := _compat.own_buffers(module).get(name)) is not None
        ]
