"""Opens a model's tokenizer, with the chat template that a user names and its processor's files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rankwise.errors import InputError
from rankwise.hf.loading import base_of, explaining_open, find_file

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
_MAX_TEMPLATE_BYTES = 1 << 20


def open_tokenizer(name: str | Path) -> Any:
    from transformers import AutoTokenizer

    if (base := base_of(name)) and not find_file(name, "tokenizer_config.json"):
        name = base
    with explaining_open(name, "tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    # With a config but no tokenizer files, transformers builds a tokenizer that knows only its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} has no tokenizer. Save one there with tokenizer.save_pretrained().")
    return tokenizer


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


@dataclass(frozen=True)
class StoredProcessor:
    """A tokenizer with its processor's files. They are copied, since opening a processor can need torchvision."""

    tokenizer: Any
    files: dict[str, bytes]

    def save_pretrained(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)
        for file_name, content in self.files.items():
            (folder / file_name).write_bytes(content)


def open_processor(name: str | Path, tokenizer: Any) -> StoredProcessor:
    """What to export beside the model `name`: `tokenizer`, and the settings for images, video and audio, if any."""
    found = {file_name: find_file(name, file_name) for file_name in PROCESSOR_FILES}
    return StoredProcessor(tokenizer, {file_name: file.read_bytes() for file_name, file in found.items() if file})
