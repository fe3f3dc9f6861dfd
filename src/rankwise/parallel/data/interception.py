"""How the ZeRO-3 gatherer learns that weights are needed: by a module's forward, a lookup, or a saved tensor."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from rankwise import _compat
from rankwise.errors import UnsupportedError
from rankwise.ops import patch
from rankwise.ops.patch import Forward, Level
from rankwise.parallel.data.autograd import in_backward
from rankwise.parallel.data.gatherer import Gatherer, GatherUnit


def intercept(model: nn.Module, blocks: Sequence[nn.Module], gatherer: Gatherer) -> None:
    unit_of = {id(info.parameter): unit for unit in gatherer.units for flat in unit.flats for info in flat.infos}
    in_blocks = {inner for block in blocks for inner in block.modules()}
    entries = dict(zip(blocks, gatherer.units[1:], strict=True))
    for module in model.modules():
        if any(id(parameter) in unit_of for parameter in module.parameters(recurse=False)):
            _compat.set_own_parameters(module, WatchedParameters(_compat.own_parameters(module), gatherer, unit_of))
        if module in entries:
            surround(module, "forward", partial(_running, gatherer, entries[module]))
        elif module not in in_blocks and any(id(parameter) in unit_of for parameter in module.parameters()):
            # With `generate` as one pass, ranks may stop at different lengths.
            for method in ("forward", "generate"):
                surround(module, method, partial(_running, gatherer, gatherer.units[0]))


def surround(module: nn.Module, name: str, context: Callable[[], AbstractContextManager[object]]) -> None:
    """Run the method `name`, if the module has one, inside `context()`. Hooks would miss direct calls to it."""
    if callable(method := getattr(module, name, None)) and not isinstance(method, nn.Module):
        patch.wrap(module, Level.ZERO, partial(_call_inside, context), name)


@partial(_compat.disable_dynamo, recursive=False)
def _call_inside(
    context: Callable[[], AbstractContextManager[object]], inner: Forward, /, *args: Any, **kwargs: Any
) -> Any:
    with _Uncompiled(context):
        return inner(*args, **kwargs)


class _Uncompiled:
    """Keeps torch.compile and torch.func out of a context's own code, which reshapes parameters and waits for peers."""

    def __init__(self, context: Callable[[], AbstractContextManager[object]]) -> None:
        self._make = context

    @_compat.disable_dynamo
    def __enter__(self) -> None:
        self._context = self._make()
        with _compat.disable_functorch():
            self._context.__enter__()

    @_compat.disable_dynamo
    def __exit__(self, *exception: Any) -> bool | None:
        with _compat.disable_functorch():
            return self._context.__exit__(*exception)


class WatchedParameters(dict[str, nn.Parameter | None]):
    """A module's parameters, for code that takes a block's weight without calling the block."""

    def __init__(self, parameters: dict[str, Any], gatherer: Gatherer, unit_of: dict[int, GatherUnit]) -> None:
        super().__init__(parameters)
        self._gatherer, self._unit_of = gatherer, unit_of

    def __getitem__(self, name: str) -> nn.Parameter | None:
        return self._touched(super().__getitem__(name))

    def items(self) -> Any:
        """`parameters()` calls this, as when a forward adds a penalty on all weights."""
        for parameter in () if in_backward() else self.values():
            self._touched(parameter)
        return super().items()

    def _touched(self, parameter: nn.Parameter | None) -> nn.Parameter | None:
        if (unit := self._unit_of.get(id(parameter))) is not None:
            self._gatherer.touch(unit)
        return parameter

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise UnsupportedError(
            "A model at zero=3 cannot be copied or pickled: it holds only this rank's slices. "
            "Call state_dict() on every rank, and load that into a new model."
        )


@contextmanager
def _running(gatherer: Gatherer, unit: GatherUnit) -> Iterator[None]:
    with gatherer.running(unit), _saved_tensors_hooks(gatherer):
        yield


def _saved_tensors_hooks(gatherer: Gatherer) -> AbstractContextManager[object]:
    if gatherer.outlives_forward or not torch.is_grad_enabled():
        return nullcontext()
    if not _compat.saved_tensors_hooks_enabled():
        raise UnsupportedError(
            "torch.func.grad, vjp, jacrev and hessian do not work at zero=3, which must gather weights again during "
            "backward. Use torch.autograd.grad, or zero=2."
        )
    outer = _compat.top_saved_tensors_hooks(False)
    if outer and isinstance(outer[0], _PackHook) and outer[0].gatherer is gatherer:
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(_PackHook(gatherer, outer), lambda unpack: unpack())


class _PackHook:
    """Saves a gathered weight as its unit and view, to gather it again. Other tensors go to the outer hooks."""

    def __init__(self, gatherer: Gatherer, outer: tuple[Callable[..., Any], Callable[..., Tensor]] | None) -> None:
        self.gatherer, self._outer = gatherer, outer

    def __call__(self, tensor: Tensor) -> Callable[[], Tensor]:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if is_plain and (location := self.gatherer.locate(tensor)):
            geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
            owner = tensor if _compat.view_base(tensor) is None else _compat.view_base(tensor)
            # Any other owner would keep the gathered block in memory.
            parameter = owner if isinstance(owner, nn.Parameter) else None
            return partial(self._fetch, location, geometry, parameter, _compat.version(tensor))
        if self._outer is None:
            return partial(_unchanged, tensor.detach(), _compat.version(tensor))
        pack, unpack = self._outer
        # A parameter will be a slice again by then, but its alias stays whole.
        return partial(unpack, pack(tensor.detach() if isinstance(tensor, nn.Parameter) else tensor))

    def _fetch(self, location: tuple[GatherUnit, int], geometry: Any, parameter: Tensor | None, version: int) -> Tensor:
        whole = self.gatherer.fetch(*location)
        if parameter is not None:
            _unchanged(parameter, version)
        return whole.as_strided(*geometry)


def _unchanged(tensor: Tensor, version: int) -> Tensor:
    """Autograd's own check, which it leaves to whoever sets hooks."""
    if _compat.version(tensor) != version:
        raise RuntimeError(
            f"One of the variables needed for gradient computation, of shape {list(tensor.shape)}, has been modified "
            "by an inplace operation."
        )
    return tensor
