"""Reads text, JSON Lines and Parquet files a little at a time."""

import gzip
import json
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, TextIO

from rankwise.errors import InputError

# A document is its text in parts, so that one larger than memory can be read.
Document = Iterable[str]

MAX_LINE_CHARACTERS = 1 << 28
_PART_CHARACTERS = 1 << 16
_PARQUET_ROWS = 256
_JSON_LINES = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".arrow", ".xlsx")


def read_documents(path: Path, field: str) -> Iterator[Document]:
    """A text file is one document. In the other formats each row's `field` is one, unless it is empty or null."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _TABLES:
        raise InputError(f"{path} is a {suffix} table. Save its text as plain text, JSON Lines or Parquet.")
    if suffix in _JSON_LINES:
        yield from ([text] for text in _json_lines(path, field) if text)
    elif suffix in (".parquet", ".pq"):
        yield from ([text] for text in _parquet(path, field) if text)
    else:
        yield _text(path)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8 text, JSON Lines or Parquet.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _text(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        while part := file.read(_PART_CHARACTERS):
            if "\0" in part:
                raise InputError(f"{path} has NUL bytes, as binary and UTF-16 files do. Save it as UTF-8 text.")
            yield part


def _json_lines(path: Path, field: str) -> Iterator[str | None]:
    with _opened(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), start=1):
            try:
                yield None if line.isspace() else _text_of_line(line, field)
            except InputError as error:
                raise InputError(f"{path}, line {number}: {error}") from None


def _text_of_line(line: str, field: str) -> str | None:
    rule = f'Each line must be one JSON object, such as {{"{field}": "..."}}.'
    if len(line) == MAX_LINE_CHARACTERS:
        raise InputError(f"it is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. {rule}")
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not JSON ({getattr(error, 'msg', error)}): {reprlib.repr(line.rstrip())}. {rule}") from None
    if not isinstance(row, dict):
        raise InputError(f"found {reprlib.repr(row)}. {rule}")
    if field not in row:
        raise InputError(_missing(field, list(row)))
    text = row[field]
    if not isinstance(text, str | None):
        raise InputError(f"{field!r} is {reprlib.repr(text)}, not text. Choose a text field with --text-field.")
    try:
        (text or "").encode()
    except UnicodeEncodeError as error:
        raise InputError(f"{error.object[error.start]!r} is half of a surrogate pair. Remove it.") from None
    return text


def _parquet(path: Path, field: str) -> Iterator[str | None]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            if field not in file.schema_arrow.names:
                raise InputError(f"{path}: {_missing(field, file.schema_arrow.names)}")
            for rows in file.iter_batches(_PARQUET_ROWS, columns=[field], use_threads=False):
                texts = rows.column(0).to_pylist()
                if not all(isinstance(text, str | None) for text in texts):
                    kind = rows.column(0).type
                    raise InputError(f"{path}: {field!r} holds {kind}, not text. Choose another with --text-field.")
                yield from texts
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _missing(field: str, present: list[str]) -> str:
    return f"there is no field {field!r}, only {reprlib.repr(present)}. Choose one with --text-field."
