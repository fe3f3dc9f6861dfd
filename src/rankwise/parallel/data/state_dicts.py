"""`state_dict` and `load_state_dict` with whole tensors, where a rank holds only slices."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.backend.process_group import check_cuda_calls
from rankwise.distributed.group import Group
from rankwise.errors import TrainingError
from rankwise.parallel.data.interception import surround
from rankwise.parallel.data.weights import FlatWeights, ParamInfo
from rankwise.scoped import assigned

TIMEOUT_SECONDS = 10.0


class FullStateDict:
    """Swaps a module's parameters for whole CPU copies for the length of one call."""

    def __init__(self, flats: Sequence[FlatWeights], group: Group, reshard: Callable[[], None]) -> None:
        self._flats, self._group, self._reshard = flats, group, reshard
        self._in_call = False

    def patch(self, model: nn.Module) -> None:
        for module in model.modules():
            surround(module, "state_dict", partial(self.reading, module))
            surround(module, "load_state_dict", partial(self.writing, module))

    @contextmanager
    def reading(self, module: nn.Module, masters: bool = False) -> Iterator[None]:
        """Collective, but a rank that is left alone raises instead of hanging."""
        wanted = [] if self._in_call else self._infos_in(module)
        copies = {}
        if wanted and self._group.size > 1 and not self._group.try_barrier(TIMEOUT_SECONDS):
            raise TrainingError(
                f"Rank {self._group.world_ranks[self._group.rank]} asked for the whole weights, but the other ranks, "
                f"which hold the rest, did not within {TIMEOUT_SECONDS:g} s. Call state_dict() on every rank (after "
                "a barrier, if some may be late), then save the result on one."
            )
        for flat, infos in wanted:
            whole = sliced = flat.master if masters else flat.sliced
            if len(sliced) < flat.bucket.numel:
                with torch.inference_mode(False):
                    whole = sliced.new_empty(flat.bucket.numel)
                    flat.group.wait(flat.group.all_gather(whole, sliced))
            copies.update({info: info.view(whole).to("cpu", copy=True) for info in infos})
        if wanted:
            check_cuda_calls()
        with self._swapped(module, copies):
            yield

    @contextmanager
    def writing(self, module: nn.Module) -> Iterator[None]:
        """Each rank keeps its own slice of what is written, so this needs no communication."""
        self._reshard()
        wanted = [] if self._in_call else self._infos_in(module)
        copies = {}
        for flat, infos in wanted:
            flat.absorb_edits()
            for info in infos:
                copies[info] = torch.empty(info.shape, dtype=flat.master.dtype, device="cpu")
                _held(info, copies[info]).copy_(flat.master[info.in_slice])
        with self._swapped(module, copies) as swapped:
            yield
            for info, table, key in swapped:
                info.slice.tensor.data.copy_(_held(info, table[key].detach()))
        for flat, _ in wanted:
            flat.round_master()

    def _infos_in(self, module: nn.Module) -> list[tuple[FlatWeights, list[ParamInfo]]]:
        inside = set(map(id, module.parameters()))
        found = [(flat, [info for info in flat.infos if id(info.parameter) in inside]) for flat in self._flats]
        return [(flat, infos) for flat, infos in found if infos]

    @contextmanager
    def _swapped(self, module: nn.Module, values: dict[ParamInfo, Tensor]) -> Iterator[list]:
        """Yields each place that was swapped: its `ParamInfo`, its module's table of parameters, and its key."""
        infos = {id(info.parameter): info for info in values}
        copies = {info: nn.Parameter(value, info.parameter.requires_grad) for info, value in values.items()}
        tables = map(_compat.own_parameters, module.modules() if values else ())
        places = [(infos[id(held)], table, key) for table in tables for key, held in table.items() if id(held) in infos]
        with assigned([(vars(self), "_in_call", True), *((table, key, copies[info]) for info, table, key in places)]):
            yield places


def _held(info: ParamInfo, whole: Tensor) -> Tensor:
    return whole.reshape(-1)[info.slice.start : info.slice.stop]
