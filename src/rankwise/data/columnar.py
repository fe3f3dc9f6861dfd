"""Reads the rows of Parquet and Arrow files, a few at a time."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
from pyarrow.parquet import ParquetFile

from rankwise.errors import InputError

_BATCH_ROWS, _UNPACKED_BYTES = 256, 1 << 28
_MAX_RATIO = 100
_VALUE_BYTES = 8
_FRAME_MAGICS = 0xFD2FB528, 0x184D2204  # zstd and LZ4


def read_table(path: Path, kind: str, fields: Collection[str]) -> Iterator[dict[str, Any]]:
    """Only `fields` are read. Other columns are in each row too, as None."""
    try:
        for names, batch in _parquet(path, fields) if kind == "parquet" else _arrow(path):
            wanted = [name for name in names if name in fields]
            columns = [iter(batch.column(name)) for name in wanted]
            for _ in range(batch.num_rows):
                values = (_without_nulls(next(column).as_py()) for column in columns)
                yield dict.fromkeys(names) | dict(zip(wanted, values, strict=True))
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
        raise InputError(f"Cannot read {path} as {kind.capitalize()}: {error}") from None


def _without_nulls(value: Any) -> Any:
    """A column gives every struct the fields of all, which a chat template would print as null arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return [_without_nulls(each) for each in value]
    return value


def _parquet(path: Path, fields: Collection[str]) -> Iterator[tuple[list[str], Any]]:
    with ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
        schema = file.schema_arrow
        wanted = [name for name in schema.names if name in fields]
        prefixes = tuple(f"{name}." for name in wanted)
        leaves = [index for index, leaf in enumerate(file.schema) if f"{leaf.path}.".startswith(prefixes)]
        are_dictionaries = all(pyarrow.types.is_dictionary(schema.field(name).type) for name in wanted)
        for group in range(file.num_row_groups):
            chunks = [file.metadata.row_group(group).column(leaf) for leaf in leaves]
            # A page is unpacked whole, and may be all of its chunk.
            size = sum(chunk.total_uncompressed_size for chunk in chunks)
            listed = sum(chunk.num_values - file.metadata.row_group(group).num_rows for chunk in chunks)
            stored = sum(chunk.total_compressed_size for chunk in chunks)
            _refuse_expansion(path, "row group", stored, max(size, listed * _VALUE_BYTES))
            # Any row may be as long as its whole column chunk, since repeated values are stored once.
            count = _BATCH_ROWS if are_dictionaries else min(max(_UNPACKED_BYTES // max(size, 1), 1), _BATCH_ROWS)
            for batch in file.iter_batches(count, [group], wanted, use_threads=False):
                yield schema.names, batch


def _arrow(path: Path) -> Iterator[tuple[list[str], Any]]:
    with pyarrow.OSFile(str(path)) as file:
        start = 8 if file.read(6) == b"ARROW1" else 0  # The file format wraps the stream format.
        file.seek(start)
        for message in pyarrow.ipc.MessageReader.open_stream(file):
            if message.body:
                _refuse_expansion(path, "record batch", message.body.size, _unpacked_size(message.body))
        file.seek(start)
        for batch in pyarrow.ipc.open_stream(file):
            batch.validate(full=True)
            yield batch.schema.names, batch


def _unpacked_size(body: Any) -> int:
    """pyarrow unpacks a batch whole and tells no size first. Each packed buffer is its size, and then a frame."""
    words = np.frombuffer(body, np.uint64, body.size // 8)
    return sum(size for size in words[:-1][np.isin(words[1:] & 0xFFFFFFFF, _FRAME_MAGICS)].tolist() if size < 1 << 48)


def _refuse_expansion(path: Path, part: str, stored: int, size: int) -> None:
    if size > max(_UNPACKED_BYTES, _MAX_RATIO * stored):
        raise InputError(
            f"{path} has a {part} that expands from {stored:,} to {size:,} bytes. The limit is {_MAX_RATIO} times, "
            f"or {_UNPACKED_BYTES:,} bytes. Save it with fewer rows in each {part}."
        )
