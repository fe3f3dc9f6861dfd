"""The dotted names of modules and parameters. The root's name is empty."""

from collections.abc import Iterator
from fnmatch import fnmatchcase

from torch import nn

from rankwise import _compat


def join(*names: str) -> str:
    return ".".join(name for name in names if name)


def ancestors(name: str) -> Iterator[str]:
    while name:
        name = name.rpartition(".")[0]
        yield name


def is_within(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def matches(module: nn.Module, pattern: str) -> list[str]:
    """The names of the modules and parameters under `module` that `pattern` matches."""
    if not pattern:
        return [""]
    first, _, tail = pattern.partition(".")
    found = [name for name, value in _compat.own_parameters(module).items() if value is not None and not tail]
    found = [name for name in found if fnmatchcase(name, first)]
    for name in _compat.own_modules(module) if "*" in first else [first]:
        if (child := _compat.own_modules(module).get(name)) is not None and fnmatchcase(name, first):
            found.extend(join(name, inner) for inner in matches(child, tail))
    return found
