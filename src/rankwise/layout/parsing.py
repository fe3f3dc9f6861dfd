"""Layouts from dotted arguments and from TOML, JSON and YAML files."""

import json
import re
import reprlib
import tomllib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from rankwise.errors import InputError

T = TypeVar("T")
MAX_FILE_BYTES = 64 << 10


class _Pairs(list[tuple[Any, Any]]):
    """A mapping as it was written. JSON and YAML readers would silently keep only the last of a repeated name."""


def parse(arguments: Sequence[str], build: Callable[..., T]) -> T:
    """`build(**tree)` for `name=size` words, separated by spaces or commas, or for the path of one file."""
    if len(arguments) == 1 and Path(arguments[0]).suffix.lower() in _READERS:
        return _read(Path(arguments[0]), build)
    words = " ".join(arguments).replace(",", " ").split()
    return _nested(map(_assignment, words), build)


def _read(path: Path, build: Callable[..., T]) -> T:
    """A .toml, .json, .yaml or .yml file that maps names to sizes or to further mappings."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_FILE_BYTES + 1)
        if len(text) > MAX_FILE_BYTES:
            raise InputError(f"A layout file may have at most {MAX_FILE_BYTES >> 10} KiB.")
        tree = _tree(text, path.suffix.lower()) if text.strip() else {}
        if not isinstance(tree, _Pairs | dict):
            raise InputError(f"Expected names with sizes, such as data = 2, but found {reprlib.repr(tree)}.")
        return _nested(_flattened(tree, prefix=""), build)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or refers to itself.") from None
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _tree(text: str, suffix: str) -> Any:
    try:
        return _READERS[suffix](text)
    except ValueError as error:
        # Quoting the line shows what the eye misses, such as a tab or a no-break space.
        place = re.search(r"line (\d+)", str(error))
        lines = text.split("\n")[int(place[1]) - 1 :] if place else []
        line = f" That line is {lines[0][:80]!r}." if lines else ""
        raise InputError(f"not valid {suffix[1:].upper()}: {error}.{line}") from None


def _assignment(word: str) -> tuple[str, Any]:
    path, equals, size = word.partition("=")
    if not equals:
        raise InputError(f"{word!r} is neither name=size, such as data=2, nor a single .toml, .json or .yaml file.")
    return path, int(size) if re.fullmatch(r"-?\d{1,30}", size) else size


def _flattened(tree: _Pairs | dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    seen = []
    for name, value in tree.items() if isinstance(tree, dict) else tree:
        if name in seen:
            raise InputError(f"The name '{name}' is repeated. Give each node its own name.")
        seen.append(name)
        if isinstance(value, _Pairs | dict) and value:
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _nested(leaves: Iterable[tuple[str, Any]], build: Callable[..., T]) -> T:
    tree: dict[str, Any] = {}
    for path, size in leaves:
        *parents, leaf = path.split(".")
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise InputError(
                    f"The name '{parent}' is repeated: it has a size, and children in {path}. Give one or the other."
                )
        if leaf in branch:
            raise InputError(f"The name '{leaf}' is repeated in {path}={size}. Give each node once.")
        branch[leaf] = size
        # Checked as it grows, so that YAML aliases cannot expand without limit.
        build(**tree)
    return build(**tree)


def _read_yaml(text: str) -> Any:
    import yaml

    class Loader(yaml.SafeLoader):
        pass

    def pairs(loader: Any, node: Any) -> _Pairs:
        # Names stay as they were written: YAML would read `on` or `no` as a boolean.
        return _Pairs((key.value, loader.construct_object(value)) for key, value in node.value)

    Loader.add_constructor("tag:yaml.org,2002:map", pairs)
    try:
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        raise ValueError(f"{error.problem} at line {error.problem_mark.line + 1}") from None  # type: ignore[union-attr]
    except yaml.YAMLError as error:
        raise ValueError(str(error).partition("\n")[0]) from None


_read_json = partial(json.loads, object_pairs_hook=_Pairs)
_READERS: dict[str, Any] = {".toml": tomllib.loads, ".json": _read_json, ".yaml": _read_yaml, ".yml": _read_yaml}
