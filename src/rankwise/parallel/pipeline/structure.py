"""A model as a pipeline sees it: the blocks, the modules before and after them, and which weights a rank keeps."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.errors import InputError, TrainingError, UnsupportedError
from rankwise.module_names import is_within, join
from rankwise.ops import patch
from rankwise.ops.layers import LayerKinds
from rankwise.ops.patch import Level
from rankwise.parallel.pipeline.serialization import TensorMeta
from rankwise.plan import Plan

Piece = tuple[str, ...]
"""The names of a block, or of some of its modules, that always run on one stage."""
FindPieces = Callable[[nn.Module, list[nn.Module]], list[list[Piece]] | None]
"""Given a model and its blocks, the pieces of each block; or None, to keep the blocks whole."""

PLACES = ("first", "last", "both", "every")
_LOOKUP_DISCOUNT = 64  # an embedding lookup costs about this many times less than a matmul of its size
_BLOCK_OVERHEAD = 1.1  # attention, norms and activations, which have few weights or none


class ModelStructure:
    """The parts of a model.

    Attributes:
        blocks: (name, module) in running order.
        ancestors: the modules from the root down to its list of blocks, whose own code every stage runs.
        outer: (name, module) for all else outside the blocks.
    """

    def __init__(self, model: nn.Module, plan: Plan) -> None:
        self.model, self.plan = model, plan
        self._modules = dict(model.named_modules(remove_duplicate=False))
        self._path = self._find_list(plan.blocks)
        members = _compat.own_modules(self._modules[self._path]).items()
        self.blocks = [(join(self._path, key), block) for key, block in members if block is not None]
        self.ancestors = [module for name, module in self._modules.items() if is_within(self._path, name)]
        self.outer = [
            (name, module)
            for name, module in self._modules.items()
            if not is_within(name, self._path) and not is_within(self._path, name)
        ]
        self._check_places()
        self._placed = [
            (module, parameter, self._place(full_name, default))
            for name, module, default in self._outside_blocks()
            for full_name, parameter in module.named_parameters(name, recurse=False, remove_duplicate=False)
        ]

    def _find_list(self, path: str | None) -> str:
        if path is None and isinstance(self.model, nn.Sequential):
            path = ""
        if path is None:
            raise UnsupportedError(
                f"A pipeline cuts a model between its blocks, and no list of blocks was found in "
                f"{type(self.model).__name__}. Name it, as in Plan(blocks='layers'), or use dp or tp."
            )
        if not isinstance(self._modules.get(path), nn.ModuleList | nn.Sequential | nn.ModuleDict):
            raise InputError(
                f"Plan(blocks={path!r}) must name a ModuleList, Sequential or ModuleDict of "
                f"{type(self.model).__name__}, and it does not."
            )
        return path

    def _outside_blocks(self) -> Iterator[tuple[str, nn.Module, str]]:
        """Each module outside the blocks, under each of its names, with the place that its position suggests."""
        guess = "first"
        for name, module in self._modules.items():
            if name == self._path:
                guess = "last"
            elif is_within(name, self._path):
                continue
            is_head = self.plan.head is not None and is_within(name, self.plan.head)
            # A parameter directly on one of the ancestors has no position that hints at where it is used.
            yield name, module, "every" if module in self.ancestors else "last" if is_head else guess

    def _place(self, name: str, default: str) -> str:
        named = [given for given in self.plan.pp if is_within(name, given)]
        return self.plan.pp[max(named, key=len)] if named else default

    def _check_places(self) -> None:
        known = self._modules.keys() | dict(self.model.named_parameters(remove_duplicate=False)).keys()
        for name, place in self.plan.pp.items():
            if name not in known or is_within(name, self._path):
                raise InputError(f"Plan.pp names {name!r}, which is not a module or parameter outside the blocks.")
            if place not in PLACES:
                raise InputError(f"Plan.pp puts {name!r} on {place!r}. Use one of {', '.join(PLACES)}.")

    def _uses(self, *places: str) -> list[tuple[nn.Module, nn.Parameter]]:
        return [(module, parameter) for module, parameter, place in self._placed if place in places]

    def outer_parameters(self, first: bool, last: bool) -> list[nn.Parameter]:
        """The parameters outside the blocks that a stage needs, by whether it is the first, the last or neither."""
        places = ["every", *["first", "both"] * first, *["last", "both"] * last]
        return [parameter for _, parameter in self._uses(*places)]

    def held_modules(self, paths: Iterable[str], first: bool, last: bool) -> dict[str, bool]:
        """The modules of a rank that runs those at `paths`, and whether it owns each one's buffers and extra state.

        Every rank has the modules outside the blocks. Only the last stage runs the ancestors' forwards to the end.
        """
        held = {
            name: last if self._place(name, default) in ("last", "every") else first
            for name, _, default in self._outside_blocks()
        }
        for path in paths:
            held |= {name: True for name, _ in self._modules[path].named_modules(prefix=path, remove_duplicate=False)}
        return held

    def work(self, kinds: LayerKinds, pieces: Sequence[Sequence[Piece]]) -> list[int]:
        """Estimated work for a token: before the blocks, in each piece of each block, and after the blocks."""
        members = ([self._modules[path] for path in piece] for block in pieces for piece in block)
        inside = [
            [(module, weight) for each in piece for module in each.modules() for weight in module.parameters(False)]
            for piece in members
        ]
        activity, has_backward, totals = dict(kinds.expert_fractions(self.model)), False, []
        for uses in (self._uses("first", "both"), *inside, self._uses("last", "both")):
            has_backward = has_backward or any(parameter.requires_grad for _, parameter in uses)
            totals.append(sum(_matmul_cost(*use, has_backward) * activity.get(use[0], 1) for use in uses))
        before, *blocks, after = totals
        return [math.ceil(total) for total in (before, *(block * _BLOCK_OVERHEAD for block in blocks), after)]


def _matmul_cost(module: nn.Module, parameter: nn.Parameter, has_backward: bool) -> float:
    """A matrix is multiplied in F, in B if it or anything before it is trained, and in W unless it is frozen."""
    cost = parameter.numel() * (1 + has_backward + parameter.requires_grad)
    return cost / _LOOKUP_DISCOUNT if isinstance(module, nn.Embedding) else cost


def drop_other_stages(
    structure: ModelStructure,
    paths: Iterable[str],
    blocks: Collection[nn.Module],
    names: Collection[str],
    device: torch.device,
) -> dict[Tensor, str]:
    """Free all but these blocks and parameters, keeping the modules. Return the name of each placeholder left.

    `paths` are the modules of all stages.
    """
    model = structure.model
    kept: set[Tensor] = {parameter for name, parameter in model.named_parameters() if name in names}
    kept.update(buffer for block in blocks for buffer in block.buffers())
    for module in [*structure.ancestors, *(module for _, module in structure.outer)]:
        kept.update(module.buffers(recurse=False))
    runs_here = {module for block in blocks for module in block.modules()}  # a block may also be a part of another
    for path in paths:
        if (module := model.get_submodule(path)) not in runs_here:
            patch.wrap(module, Level.OTHER_STAGE, partial(_refuse_call, path))
    placeholders = {}
    for path, module in model.named_modules():
        for table in (_compat.own_parameters(module), _compat.own_buffers(module)):
            for name, tensor in list(table.items()):
                if tensor is not None and tensor not in kept:
                    del table[name]
                    # The model's own code may still ask for a weight's shape, dtype or device.
                    placeholder = vars(module)[name] = TensorMeta((), tensor.dtype).fill(device).expand(tensor.shape)
                    placeholders[placeholder] = join(path, name)
    return placeholders


def _refuse_call(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise TrainingError(
        f"{name} lives on another pipeline rank, so the model cannot be called directly. "
        "Use the trainer's step or evaluate, or export the model."
    )
