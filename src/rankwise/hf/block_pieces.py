"""Finds where a pipeline may cut inside the blocks of a transformers model: after attention and each layer of the MLP.

Both stages run the cut block's own code around its modules, so that code must be cheap and repeatable. A traced pass
shows whether it is. That pass takes no memory for weights, and skips the linear layers' matmuls.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.distributed import rng
from rankwise.hf.blocks import run_on_zeros
from rankwise.hf.models import HF_LAYERS, is_causal_language_model
from rankwise.module_state import read_state
from rankwise.ops import patch
from rankwise.ops.patch import Forward
from rankwise.parallel.pipeline.structure import FindPieces, Piece
from rankwise.parallel.pipeline.tracing import tracing

_MIN_BLOCK_WEIGHTS = 500_000  # in a narrower block, copying the MLP's activations costs about what a cut gains


def piece_finder(tp: int, cp: int, recompute: bool, is_one_host: bool) -> FindPieces | None:
    """`find_pieces`, where an inner cut is safe and pays. `is_one_host`: all ranks are on one host's CPUs.

    tp, cp and recompute wrap whole blocks or MLPs, and a cut inside an MLP sends several times the hidden state.
    """
    return find_pieces if is_one_host and tp == cp == 1 and not recompute else None


def find_pieces(model: nn.Module, blocks: list[nn.Module]) -> list[list[Piece]] | None:
    """The pieces of each block in running order, or None if the model may be cut only between blocks."""
    if not (is_causal_language_model(model) and all(map(_is_stock, model.modules())) and _are_dense(blocks)):
        return None
    trace = _CallTrace(model)
    with rng.fork(), _unchanged(blocks):
        before = torch.get_rng_state()
        try:
            with tracing(trace.observe):
                run_on_zeros(model, trace.call)
        except Exception:  # it needs other inputs, or a module reads another's weight
            return None
        if not torch.equal(before, torch.get_rng_state()):  # masks are drawn by stage, so a cut would change them
            return None
    return [trace.pieces(block) for block in blocks]


@contextmanager
def _unchanged(blocks: list[nn.Module]) -> Iterator[None]:
    """Drop whatever the blocks cache meanwhile, since they would compute it from zeros."""
    modules = [module for block in blocks for module in block.modules()]
    saved = [(table, dict(table)) for module in modules for table in (vars(module), _compat.own_buffers(module))]
    try:
        yield
    finally:
        for table, earlier in saved:
            table.clear()
            table.update(earlier)


def _is_stock(module: nn.Module) -> bool:
    is_transformed = _compat.is_compiled(module) or getattr(module, "gradient_checkpointing", False)
    return patch.is_stock(module) and patch.has_stock_hooks(module) and not is_transformed


def _are_dense(blocks: list[nn.Module]) -> bool:
    """Whether the blocks are wide enough, share no weight, and have no matrix outside a plain linear layer."""
    modules = [module for block in blocks for _, module in block.named_modules(remove_duplicate=False)]
    weights = [(module, weight) for module in modules for weight in module.parameters(recurse=False)]
    return (
        len({weight for _, weight in weights}) == len(weights)
        and sum(weight.numel() for _, weight in weights) >= _MIN_BLOCK_WEIGHTS * len(blocks)
        and all(weight.dim() < 2 or HF_LAYERS.has_linear_forward(module) for module, weight in weights)
    )


def _has_own_state(module: nn.Module) -> bool:
    """Dropout counts, since it may be turned on later, and must then run on one stage only."""
    tensors = _compat.own_parameters(module) or _compat.own_buffers(module)
    return bool(tensors or read_state(module)) or isinstance(module, nn.Dropout)


class _CallTrace:
    """The modules that each module calls, and which modules compute more than elementwise operators themselves."""

    def __init__(self, model: nn.Module) -> None:
        self._names = {module: name for name, module in model.named_modules()}
        self._calls: dict[nn.Module, list[nn.Module]] = defaultdict(list)
        self._computing: set[nn.Module] = set()
        self._stack = [nn.Module()]
        self._owners: dict[Tensor, set[nn.Module]] = defaultdict(set)

    def call(self, module: nn.Module, _patched: Forward, /, *args: Any, **kwargs: Any) -> Any:
        if len(self._stack) == 1:  # only now are the zeros in place of the weights
            for owner in module.modules():
                for tensor in (*owner.parameters(recurse=False), *owner.buffers(recurse=False)):
                    self._owners[tensor].add(owner)
        self._calls[self._stack[-1]].append(module)
        self._stack.append(module)
        try:
            if HF_LAYERS.has_linear_forward(module):
                return args[0].new_zeros((*args[0].shape[:-1], HF_LAYERS.output_width(module)))
            return type(module).forward(module, *args, **kwargs)
        finally:
            self._stack.pop()

    def observe(self, operator: Any, inputs: list[Tensor], _outputs: list[Tensor]) -> None:
        running = self._stack[-1]
        for owners in (self._owners[tensor] for tensor in inputs if tensor in self._owners):
            if owners.isdisjoint(running.modules()):
                raise LookupError("a module reads another's weight")
            self._computing.add(running)
        if not (torch.Tag.pointwise in operator.tags or operator.is_view):
            self._computing.add(running)

    def _parts(self, module: nn.Module) -> list[nn.Module]:
        """The modules with state that `module` comes down to, if it only calls each once and combines their results."""
        # PEFT's layers stay whole, since their kernel does not call their children.
        if module in self._computing or _has_own_state(module) or type(module).__module__.startswith("peft."):
            return [module]
        called = [child for child in self._calls[module] if any(map(_has_own_state, child.modules()))]
        reached = [each for child in called for each in child.modules() if _has_own_state(each)]
        if sorted(map(id, reached)) != sorted(map(id, filter(_has_own_state, module.modules()))):
            return [module]
        return [part for child in called for part in self._parts(child)]

    def pieces(self, block: nn.Module) -> list[Piece]:
        """A piece ends with each part that has a matrix. Norms join the next piece, or else the last."""
        pieces: list[Piece] = []
        pending: Piece = ()
        for part in self._parts(block):
            pending += (self._names[part],)
            if any(weight.dim() > 1 for weight in part.parameters()):
                pieces, pending = [*pieces, pending], ()
        return [*pieces[:-1], pieces[-1] + pending] if len(pieces) > 1 else [(self._names[block],)]
