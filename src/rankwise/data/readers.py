"""Reads text, and the rows of JSON, CSV, Parquet and Arrow files, a little at a time."""

import codecs
import csv
import gzip
import io
import json
import re
import reprlib
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from rankwise.data.files import format_in_name
from rankwise.errors import InputError

Row = tuple[str, dict[str, Any] | None]
"""Where it is, as "FILE, line N", and its fields. A blank line has none."""

MAX_LINE_CHARACTERS = 1 << 26
MAX_LINE_BRACKETS = 1 << 22  # each may become a Python list or dict
SMALL_FILE_BYTES, MAX_SMALL_FILE_CHARACTERS = 1 << 22, 1 << 28
_ROW_COST = 64  # in characters, so that empty rows count too
_PART_CHARACTERS = 1 << 16
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_JSON_RULE = 'Each row must be one JSON object, such as {"text": "..."}, on a line of its own or in one array.'
_UNIT_SEPARATOR = "\x1f"
_NOT_SPACE = re.compile(r"\S")


def format_of(path: Path) -> str:
    """By its name, or else by how the file begins."""
    if kind := format_in_name(path):
        return kind
    with _opened(path) as file:
        start = bytes(file.buffer.read(_PART_CHARACTERS)).removeprefix(codecs.BOM_UTF8)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith((b"ARROW1\0\0", b"\xff\xff\xff\xff")):
        return "arrow"
    line = start.lstrip().partition(b"\n")[0].rstrip()
    is_object = re.match(rb'\{\s*"[^"]*"\s*:', line) and (line.endswith(b"}") or len(line) > _PART_CHARACTERS // 2)
    return "json" if is_object or re.match(rb'\s*\[\s*\{\s*"[^"]*"\s*:', start) else "text"


def read_text(path: Path) -> Iterator[str]:
    """In parts, so that a file larger than memory can be read."""
    _refuse_expansion(path, _text(path))
    yield from _text(path)


def read_rows(path: Path, kind: str, fields: Collection[str]) -> Iterator[Row]:
    """Values other than those of `fields` may be left unread, as None."""
    if kind == "archive":
        raise InputError(
            f"{path} is named as an archive or a workbook. Unpack it, or save it as CSV: only gzip and zstd are read "
            "as they are."
        )
    rows = partial(_json, path) if kind == "json" else partial(_csv, path, fields)
    if kind in ("parquet", "arrow"):
        rows = partial(_table, path, kind, fields)
    _refuse_expansion(path, (row and [row[field] for field in row if field in fields] for _, row in rows()))
    yield from rows()


def _refuse_expansion(path: Path, values: Iterable[Any]) -> None:
    """Reading is far quicker than tokenising, which could take hours and fill the disk."""
    if path.stat().st_size >= SMALL_FILE_BYTES:
        return
    characters = 0
    for value in values:
        characters += _size(value) + _ROW_COST
        if characters > MAX_SMALL_FILE_CHARACTERS:
            raise InputError(
                f"{path} has {path.stat().st_size:,} bytes and expands to over {MAX_SMALL_FILE_CHARACTERS:,} "
                "characters, which real text does not. If that is meant, save it as uncompressed text or JSON Lines."
            )


def _size(value: Any) -> int:
    size, pending = 0, [value]
    while pending:
        value = pending.pop()
        size += len(value) if isinstance(value, str | list | dict) else 0
        pending += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return size


@contextmanager
def _opened(path: Path) -> Iterator[io.TextIOWrapper]:
    try:
        with path.open("rb") as raw:
            binary: Any = gzip.GzipFile(fileobj=raw) if raw.peek(4).startswith(_GZIP) else raw
            if raw.peek(4).startswith(_ZSTD):
                import pyarrow

                binary = pyarrow.CompressedInputStream(raw, "zstd")
            with io.TextIOWrapper(binary, encoding="utf-8-sig") as file:
                yield file
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def _text(path: Path) -> Iterator[str]:
    with _opened(path) as file:
        while part := file.read(_PART_CHARACTERS):
            if "\0" in part:
                raise InputError(f"{path} has NUL bytes, as binary and UTF-16 files do. Save it as UTF-8 text.")
            yield part


def _lines(path: Path) -> Iterator[tuple[str, str]]:
    with _opened(path) as file:
        for number, line in enumerate(iter(partial(file.readline, MAX_LINE_CHARACTERS), ""), start=1):
            place = f"{path}, line {number}"
            _require_short(place, line)
            yield place, line


def _require_short(place: str, text: str) -> None:
    if len(text) >= MAX_LINE_CHARACTERS:
        raise InputError(f"{place}: the row is longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
    if len(text) > MAX_LINE_BRACKETS and text.count("[") + text.count("{") > MAX_LINE_BRACKETS:
        raise InputError(f"{place}: the row has more than the limit of {MAX_LINE_BRACKETS:,} opening brackets.")


def _json(path: Path) -> Iterator[Row]:
    with _opened(path) as file:
        is_array = file.read(_PART_CHARACTERS).lstrip().startswith("[")
    yield from _json_array(path) if is_array else _json_lines(path)


def _json_lines(path: Path) -> Iterator[Row]:
    for place, line in _lines(path):
        try:
            row = None if line.isspace() else json.loads(line)
        except (ValueError, RecursionError) as error:
            raise _not_json(place, error, line) from None
        yield place, None if line.isspace() else _as_object(place, row)


def _json_array(path: Path) -> Iterator[Row]:
    """Decodes one element at a time from a buffer, which doubles while an element is incomplete."""
    decoder, text, at, line, expected = json.JSONDecoder(), "", 0, 1, "["
    with _opened(path) as file:
        while True:
            found = _NOT_SPACE.search(text, at)
            start = found.start() if found else len(text)
            at, line = start, line + text.count("\n", at, start)
            place = f"{path}, line {line}"
            if not found:
                if not (text := file.read(_PART_CHARACTERS)):
                    break
                at = 0
                yield place, None
            elif text[at] in expected:
                at, expected = at + 1, "" if text[at] == "]" else "]"
            elif expected != "]":
                raise _not_json(place, "expected a comma, or the array's end" if expected else "extra data", text[at:])
            else:
                try:
                    row, at = decoder.raw_decode(text, at)
                except (ValueError, RecursionError) as error:
                    # An error well before the buffer's end is no sign of an incomplete element, unless in a string.
                    stop = getattr(error, "pos", 0)
                    may_go_on = len(text) - stop < 16 or (text[stop] == '"' and "\n" not in text[stop:])
                    if not (may_go_on and (more := file.read(max(len(text) - at, _PART_CHARACTERS)))):
                        line += text.count("\n", at, stop)
                        raise _not_json(f"{path}, line {line}", error, text[max(at, stop - 20) :]) from None
                    text, at = text[at:] + more, 0
                    _require_short(place, text[: len(text) // 2 + 1])
                    continue
                line, expected = line + text.count("\n", start, at), ",]"
                yield place, _as_object(place, row)
    if expected:
        raise InputError(f"{place}: the file ends before its JSON array does. Copy or save it again.")


def _not_json(place: str, error: object, text: str) -> InputError:
    return InputError(
        f"{place}: not JSON ({getattr(error, 'msg', error)}): {reprlib.repr(text.rstrip())}. {_JSON_RULE}"
    )


def _as_object(place: str, row: Any) -> dict[str, Any]:
    if not isinstance(row, dict):
        raise InputError(f"{place}: found {reprlib.repr(row)}. {_JSON_RULE}")
    return row


def _csv(path: Path, fields: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    lines = (line for _, line in _lines(path))
    start, names, number = [], None, 1
    for line in lines:
        start.append(line)
        if line.strip() or len(start) > _PART_CHARACTERS:
            break
    # A header with none of these has one column, whose cells need no quotes.
    delimiter = max(_UNIT_SEPARATOR + ",;\t", key="".join(start).count)
    reader = csv.reader(chain(start, lines), delimiter=delimiter, strict=True)
    try:
        for cells in reader:
            place, number = f"{path}, line {number}", reader.line_num + 1
            if not any(map(str.strip, cells)):
                yield place, None
            elif names is None:
                names = [name if name in fields else name.lower() for name in map(str.strip, cells)]
            elif len(cells) == len(names):
                yield place, dict(zip(names, cells, strict=True))
            else:
                raise InputError(
                    f"{place}: it has {len(cells)} cells, and the header {reprlib.repr(names)} has {len(names)}. "
                    f"Put the column names on the first line, and quote cells that hold a separator."
                )
    except csv.Error as error:
        raise InputError(f"{path}, line {number}: not CSV ({error}). Quote the cell, and double its quotes.") from None


def _table(path: Path, kind: str, fields: Collection[str]) -> Iterator[Row]:
    from rankwise.data.columnar import read_table

    for number, row in enumerate(read_table(path, kind, fields), start=1):
        yield f"{path}, row {number}", row
