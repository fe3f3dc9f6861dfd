"""Reads text, JSON Lines and Parquet files a little at a time."""

import codecs
import gzip
import io
import json
import re
import reprlib
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from rankwise.errors import InputError

# A document is its text in parts, so that one larger than memory can be read.
Document = Iterable[str]

MAX_LINE_CHARACTERS = 1 << 26
MAX_LINE_BRACKETS = 1 << 22  # each may become a Python list or dict
SMALL_FILE_BYTES, MAX_SMALL_FILE_CHARACTERS = 1 << 22, 1 << 28
_ROW_COST = 64  # in characters, so that empty rows count too
_PART_CHARACTERS = 1 << 16
_PARQUET_ROWS, _PARQUET_BYTES = 256, 1 << 28
_MAX_PARQUET_RATIO = 100
_FORMATS = {
    **dict.fromkeys(("txt", "text", "md"), "text"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("csv", "tsv", "arrow", "xlsx"), "table"),
    **dict.fromkeys(("zst", "bz2", "xz", "zip", "tar", "tgz"), "archive"),
}


def format_of(path: Path) -> str:
    """By the last known ending, which a shard's number may follow. Without one, by how the file begins."""
    if known := [ending for ending in re.findall(r"\.([a-z]+2?)(?![a-z])", path.name.lower()) if ending in _FORMATS]:
        return _FORMATS[known[-1]]
    if not path.is_file():  # a pipe can be read only once
        return "text"
    with _opened(path) as file:
        start = bytes(file.buffer.read(_PART_CHARACTERS)).removeprefix(codecs.BOM_UTF8)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    line = start.lstrip().partition(b"\n")[0].rstrip()
    is_object = re.match(rb'\{\s*"[^"]*"\s*:', line) and (line.endswith(b"}") or len(line) > _PART_CHARACTERS // 2)
    return "jsonl" if is_object else "text"


def format_of_ending(path: Path) -> str:
    """As corpus version 1 chose it."""
    return _FORMATS.get(Path(path.name.lower().removesuffix(".gz")).suffix[1:], "text")


def read_documents(path: Path, field: str, kind: str) -> Iterator[Document]:
    """A text file is one document. In the other formats each row's `field` is one, unless it is empty or null."""
    if kind == "table":
        raise InputError(f"{path} is named as a table. Save its text as plain text, JSON Lines or Parquet.")
    if kind == "archive":
        raise InputError(f"{path} is named as an archive. Unpack it: only gzip is read as it is.")
    rows = partial(_json_lines if kind == "jsonl" else _parquet, path, field)
    if path.is_file() and path.stat().st_size < SMALL_FILE_BYTES:
        _refuse_expansion(path, _text(path) if kind == "text" else rows())
    if kind == "text":
        yield _text(path)
    else:
        yield from ([text] for text in rows() if text)


def _refuse_expansion(path: Path, texts: Iterable[str | None]) -> None:
    """Reading is far quicker than tokenising, which could take hours and fill the disk."""
    characters = 0
    for text in texts:
        characters += len(text or "") + _ROW_COST
        if characters > MAX_SMALL_FILE_CHARACTERS:
            raise InputError(
                f"{path} has {path.stat().st_size:,} bytes and expands to over {MAX_SMALL_FILE_CHARACTERS:,} "
                "characters, which real text does not. If that is meant, save it as uncompressed text or JSON Lines."
            )


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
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
    if len(line) > MAX_LINE_BRACKETS and line.count("[") + line.count("{") > MAX_LINE_BRACKETS:
        raise InputError(f"it has more than the limit of {MAX_LINE_BRACKETS:,} opening brackets. {rule}")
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
            kind = file.schema_arrow.field(field).type
            is_dictionary = pyarrow.types.is_dictionary(kind)
            if str(kind.value_type if is_dictionary else kind) not in ("string", "large_string", "string_view", "null"):
                raise InputError(f"{path}: {field!r} holds {kind}, not text. Choose another with --text-field.")
            column = next(index for index, each in enumerate(file.schema) if each.path == field)
            for group in range(file.num_row_groups):
                size = _unpacked_bytes(path, file.metadata.row_group(group).column(column))
                # Any row may be as long as its whole column chunk, since repeated values are stored once.
                count = _PARQUET_ROWS if is_dictionary else min(max(_PARQUET_BYTES // size, 1), _PARQUET_ROWS)
                for rows in file.iter_batches(count, [group], [field], use_threads=False):
                    yield from (text.as_py() for text in rows.column(0))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from None


def _unpacked_bytes(path: Path, chunk: Any) -> int:
    """A page is unpacked whole, and may be all of its chunk."""
    size, stored = chunk.total_uncompressed_size, chunk.total_compressed_size
    if size > max(_PARQUET_BYTES, _MAX_PARQUET_RATIO * stored):
        raise InputError(
            f"{path} has a row group that expands from {stored:,} to {size:,} bytes. The limit is "
            f"{_MAX_PARQUET_RATIO} times, or {_PARQUET_BYTES:,} bytes. Save it with smaller row groups."
        )
    return max(size, 1)


def _missing(field: str, present: list[str]) -> str:
    return f"there is no field {field!r}, only {reprlib.repr(present)}. Choose one with --text-field."
