"""`state_dict` and `load_state_dict` with whole tensors, where a rank holds only slices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from rankwise.distributed.group import Group
from rankwise.errors import TrainingError
from rankwise.parallel.data.interception import surround
from rankwise.parallel.data.weights import FlatWeights, ParamInfo

PATIENCE_SECONDS = 10.0


class WholeTensors:
    """Puts whole stand-ins, on the CPU, in place of a module's parameters for the length of one call."""

    def __init__(self, flats: Sequence[FlatWeights], group: Group, rest: Callable[[], None]) -> None:
        self._flats, self._group, self._rest = flats, group, rest
        self._busy = False

    def serve(self, model: nn.Module) -> None:
        for module in model.modules():
            surround(module, "state_dict", partial(self.reading, module))
            surround(module, "load_state_dict", partial(self.writing, module))

    @contextmanager
    def reading(self, module: nn.Module, masters: bool = False) -> Iterator[None]:
        """Collective, but a rank that is left alone raises instead of hanging."""
        wanted = [] if self._busy else self._members_in(module)
        stand_ins = {}
        if wanted and self._group.size > 1 and not self._group.try_barrier(PATIENCE_SECONDS):
            raise TrainingError(
                f"Rank {self._group.world_ranks[self._group.rank]} asked for the whole weights, but the other ranks, "
                f"which hold the rest, did not within {PATIENCE_SECONDS:g} s. Call state_dict() on every rank (after "
                "a barrier, if some may be late), then save the result on one."
            )
        for flat, members in wanted:
            whole = self._gather(flat, flat.master if masters else flat.own)
            stand_ins.update({member: member.view(whole).to("cpu", copy=True) for member in members})
        with self._standing_in(module, stand_ins):
            yield

    def _gather(self, flat: FlatWeights, own: Tensor) -> Tensor:
        if len(own) == flat.bucket.numel:
            return own
        with torch.inference_mode(False):
            whole = own.new_empty(flat.bucket.numel)
            flat.group.wait(flat.group.all_gather(whole, own))
        return whole

    @contextmanager
    def writing(self, module: nn.Module) -> Iterator[None]:
        """Each rank keeps its own slice of what is written, so this needs no communication."""
        self._rest()
        wanted = [] if self._busy else self._members_in(module)
        stand_ins = {}
        for flat, members in wanted:
            flat.absorb_edits()
            for member in members:
                stand_ins[member] = torch.empty(member.shape, dtype=flat.master.dtype, device="cpu")
                _held(member, stand_ins[member]).copy_(flat.master[member.in_own])
        with self._standing_in(module, stand_ins) as places:
            yield
            for member, owner, name in places:
                member.slice.tensor.data.copy_(_held(member, owner._parameters[name].detach()))
        for flat, _ in wanted:
            flat.round_master()

    def _members_in(self, module: nn.Module) -> list[tuple[FlatWeights, list[ParamInfo]]]:
        inside = set(map(id, module.parameters()))
        found = [(flat, [m for m in flat.members if id(m.parameter) in inside]) for flat in self._flats]
        return [(flat, members) for flat, members in found if members]

    @contextmanager
    def _standing_in(self, module: nn.Module, values: dict[ParamInfo, Tensor]) -> Iterator[list]:
        stand_ins = {
            id(m.parameter): (m, nn.Parameter(value, m.parameter.requires_grad)) for m, value in values.items()
        }
        places = []
        for owner in module.modules() if values else ():
            for name, parameter in list(owner._parameters.items()):
                if id(parameter) in stand_ins:
                    member, owner._parameters[name] = stand_ins[id(parameter)]
                    places.append((member, owner, name))
        was_busy, self._busy = self._busy, True
        try:
            yield places
        finally:
            self._busy = was_busy
            for member, owner, name in places:
                owner._parameters[name] = member.parameter


def _held(member: ParamInfo, whole: Tensor) -> Tensor:
    return whole.reshape(-1)[member.slice.start : member.slice.stop]
