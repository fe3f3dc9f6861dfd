"""Private names of other libraries are reached through `_compat`. Ruff's SLF001 covers most attribute access."""

import ast
import re
from pathlib import Path

import rankwise

SOURCE = Path(rankwise.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")


def private_uses(code):
    """Private imports from other packages, and strings that name a private attribute which is not the file's own."""
    tree = ast.parse(code)
    own = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                if path[0] != "rankwise" and any(map(PRIVATE.fullmatch, path)):
                    yield ".".join(path)
        elif isinstance(node, ast.Attribute) and PRIVATE.fullmatch(node.attr):
            is_own = getattr(node.value, "id", "") == "self"
            if not is_own and (node.attr.endswith("_") or isinstance(node.ctx, ast.Store)):
                yield node.attr
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr", "setattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and PRIVATE.fullmatch(name) and name not in own:
                yield name


def test_each_kind_of_private_use_is_found():
    code = "import torch._dynamo\nfrom torch import _C\nfrom rankwise import _compat\nhasattr(model, '_orig_mod')"
    assert list(private_uses(code)) == ["torch._dynamo", "torch._C", "_orig_mod"]
    assert list(private_uses("model._hooks = self._own = torch._mul_")) == ["_hooks", "_mul_"]


def test_only_compat_uses_private_names():
    files = [file for file in SOURCE.rglob("*.py") if file.name != "_compat.py"]
    found = {str(file.relative_to(SOURCE)): list(private_uses(file.read_text())) for file in files}
    assert {file: names for file, names in found.items() if names} == {}
