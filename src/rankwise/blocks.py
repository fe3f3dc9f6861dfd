"""Finds a model's blocks: what a pipeline divides, `recompute` checkpoints and ZeRO-3 gathers one at a time."""

from collections.abc import Callable, Iterator

from torch import nn


def find_block_list(model: nn.Module, priority: Callable[[str], int]) -> str | None:
    """`Plan.blocks`: the path of the ModuleList with the highest priority, and among those the most parameters.

    It is "" for an nn.Sequential, and None if the model has no list with parameters.
    """
    if isinstance(model, nn.Sequential):
        return ""
    sizes = {path: _numel(module) for path, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    return max(filter(sizes.get, sizes), key=lambda path: (priority(path), sizes[path]), default=None)


def find_all_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of any list that hold some of the model's parameters, but at most half.

    Without a plan, ZeRO-3 gathers these, so an encoder's blocks count as well as a decoder's.
    """
    return list(dict.fromkeys(_list_members(model, _numel(model) // 2)))


def _list_members(module: nn.Module, most: int) -> Iterator[nn.Module]:
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
    for child in module.children():
        if is_list and type(child).forward is not nn.Module.forward and 0 < _numel(child) <= most:
            yield child
        else:
            yield from _list_members(child, most)


def _numel(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
