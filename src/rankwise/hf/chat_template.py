"""Gives a tokenizer the chat template that a user names."""

from pathlib import Path
from typing import Any

from rankwise.errors import InputError
from rankwise.hf.loading import open_tokenizer

_MAX_TEMPLATE_BYTES = 1 << 20


def set_chat_template(tokenizer: Any, name: str) -> None:
    """`name` is a Jinja file, or a model whose template to take. The tokenizer saves it with itself."""
    path = Path(name)
    if not path.is_file() and path.suffix not in (".jinja", ".j2"):
        if not (template := open_tokenizer(name).chat_template):
            raise InputError(f"{name} has no chat template. Name a model that has one, or a Jinja file.")
        tokenizer.chat_template = template
        return
    try:
        if path.stat().st_size > _MAX_TEMPLATE_BYTES:
            raise InputError(f"The chat template {name} is larger than the limit of {_MAX_TEMPLATE_BYTES:,} bytes.")
        tokenizer.chat_template = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read the chat template {name}: {getattr(error, 'strerror', 'not UTF-8')}.") from None
    if "{{" not in tokenizer.chat_template or path.suffix == ".json":
        raise InputError(f"{name} is not a Jinja chat template. Give the template's own file, or a model's folder.")
