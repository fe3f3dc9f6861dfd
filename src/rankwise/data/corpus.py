"""A corpus as one file of tokens, made once in the user's cache."""

import fcntl
import hashlib
import json
import os
import random
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rankwise.data.examples import PADDING, TOKEN, TRAINED, Examples
from rankwise.data.files import format_of_ending
from rankwise.data.packing import Packer
from rankwise.data.readers import format_of
from rankwise.data.rows import Text, read_records
from rankwise.data.tokenizing import Chunker, ChunkerVersion1, Encoder
from rankwise.errors import InputError

_FORMAT_VERSION = 2
_ALWAYS_CHECKED_BYTES = 1 << 30
_DAYS_KEPT_UNUSED = 30
_PREFIX = "rankwise-corpus-"


@dataclass(frozen=True)
class Corpus:
    folder: Path
    dtype: str
    tokens: int
    largest_token: int
    digest: str
    """Of the tokens, so it is the same wherever the files lie."""
    counts: dict[str, int] = field(default_factory=dict)
    """Of `Examples`, with the `longest` one's length, and the `tokens` and `trained` tokens that are not held out.

    Empty for a stream of plain text.
    """

    @property
    def file(self) -> Path:
        return self.folder / f"{self.digest}.tokens"

    @property
    def description(self) -> str:
        """What a run's checkpoint records of its data."""
        return f"({self.counts.get('tokens', self.tokens):,} tokens, checksum {self.digest[:12]})"


def open_corpus(
    files: Sequence[Path], text_field: str, tokenizer: Any, progress: Callable[[int], None], resumes: str | None = None
) -> Corpus:
    """The files' text as one stream of tokens. `progress` is told how many each part adds, unless they are cached.

    `resumes` is the `description` that a saved run holds. If that run began on version 1's tokens, it keeps them.
    """
    open_version = partial(_open_version, files, text_field, Encoder(tokenizer), progress)

    def version_1_if_resumed() -> Corpus | None:
        with suppress(InputError):
            if resumes is not None and (earlier := open_version(1)).description == resumes:
                return earlier
        return None

    try:
        corpus = open_version(_FORMAT_VERSION)
    except InputError:
        if earlier := version_1_if_resumed():
            return earlier
        raise
    return corpus if corpus.description == resumes else version_1_if_resumed() or corpus


def _open_version(
    files: Sequence[Path], text_field: str, encoder: Encoder, progress: Callable[[int], None], version: int
) -> Corpus:
    find_format, chunker = (format_of_ending, ChunkerVersion1) if version == 1 else (format_of, Chunker)
    documents = (each.parts for _, each in read_records(files, text_field, find_format) if isinstance(each, Text))
    write = partial(_write, encoder.dtype, encoder.stream(documents, chunker), Counter(), progress)
    return _open(files, version, [text_field, encoder.fingerprint], write)


def open_examples(
    files: Sequence[Path],
    text_field: str | None,
    examples: Examples,
    length: int | None,
    held_out: float,
    progress: Callable[[int], None],
) -> Corpus:
    """The files' examples, packed into rows of `length` or else end to end. The last rows are the `held_rows`."""
    counts: Counter[str] = Counter()

    def parts() -> Iterator[np.ndarray]:
        training, held = (Packer(length), Packer(length)) if length else (None, None)
        with tempfile.TemporaryFile(dir=_cache_folder()) as spool:
            chosen = zip(examples.of(read_records(files, text_field)), _held_out(held_out), strict=False)
            for example, is_held in chosen:
                counts["longest"] = max(counts["longest"], len(example))
                if held and is_held:
                    counts.update(held=1)
                    spool.writelines(row.data for row in held.add(example))
                else:
                    counts.update(tokens=len(example), trained=int(np.count_nonzero(example >= TRAINED)))
                    yield from training.add(example) if training else [example]
            counts.update({"tokens": 0, **examples.counts})
            if length and training and held:
                yield from training.flush()
                spool.writelines(row.data for row in held.flush())
                spool.seek(0)
                while row := spool.read(length * PADDING.itemsize):
                    counts.update(held_rows=1)
                    yield np.frombuffer(row, PADDING.dtype)

    write = partial(_write, PADDING.dtype, parts(), counts, progress)
    return _open(files, _FORMAT_VERSION, [text_field, length, held_out, *examples.settings], write)


def _held_out(fraction: float) -> Iterator[bool]:
    """One example at random from each 1 / `fraction`, beginning with the first, whatever the run's seed."""
    generator, index, taken, due = random.Random(0), 0, 0, 0.0
    while True:
        if is_held := fraction > 0 and index >= int(due):
            taken += 1
            due = min((taken + generator.random()) / fraction, 1e18)
        yield is_held
        index += 1


def _open(
    files: Sequence[Path], version: int, settings: list[Any], write: Callable[[Path, list[list[int]]], Corpus]
) -> Corpus:
    # The folder does not depend on the files' contents, so that an edited corpus replaces its earlier tokens.
    identity = [version, [str(file.resolve()) for file in files], *settings]
    cache = _cache_folder()
    folder = cache / f"{_PREFIX}{xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())}"
    file_stats = [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in map(os.stat, files)]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Of a launcher's ranks, one does the work and the others wait.
            os.utime(folder)
            if corpus := _cached(folder, file_stats):
                return corpus
            _evict_unused(cache)
            return write(folder, file_stats)
    except OSError as error:
        raise InputError(
            f"Cannot keep tokens in {cache}: {error.strerror}. Set RANKWISE_TOKENS to a writable folder with room."
        ) from None


def _cache_folder() -> Path:
    if chosen := os.environ.get("RANKWISE_TOKENS"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankwise-tokens")


def _cached(folder: Path, file_stats: list[list[int]]) -> Corpus | None:
    with suppress(OSError, ValueError, TypeError, KeyError, AttributeError):
        about = json.loads((folder / "about.json").read_bytes())
        fresh = about.pop("stamps") == file_stats
        corpus = Corpus(folder, **about)
        if fresh and _is_intact(corpus):
            return corpus
    return None


def _is_intact(corpus: Corpus) -> bool:
    stat = corpus.file.stat()
    if stat.st_size != corpus.tokens * np.dtype(corpus.dtype).itemsize:
        return False
    # Reading a huge file would delay every start, so it is read only if something has touched it.
    if stat.st_size > _ALWAYS_CHECKED_BYTES and stat.st_ctime_ns <= (corpus.folder / "about.json").stat().st_mtime_ns:
        return True
    with corpus.file.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest() == corpus.digest


def _write(
    dtype: np.dtype,
    parts: Iterator[np.ndarray],
    counts: Counter[str],
    progress: Callable[[int], None],
    folder: Path,
    file_stats: list[list[int]],
) -> Corpus:
    """`counts` is complete once `parts` is exhausted."""
    for stale in folder.glob("*.tokens"):
        stale.unlink()
    draft, digest, count, largest = folder / "unfinished.tokens", xxhash.xxh3_128(), 0, 0
    try:
        with draft.open("wb") as file:
            for part in parts:
                file.write(part.data)
                digest.update(part.data)
                count, largest = count + len(part), int((part & TOKEN).max(initial=largest, where=part != PADDING))
                progress(len(part))
            file.flush()
            os.fsync(file.fileno())
        about: dict[str, Any] = dict(dtype=dtype.name, tokens=count, largest_token=largest, digest=digest.hexdigest())
        about["counts"] = dict(counts)
        corpus = Corpus(folder, **about)
        draft.rename(corpus.file)
    finally:
        draft.unlink(missing_ok=True)
    (folder / "about.json").write_text(json.dumps(about | {"stamps": file_stats}))
    return corpus


def _evict_unused(cache: Path) -> None:
    for folder in cache.glob(_PREFIX + "[0-9a-f]" * 32):  # Only our own: the user may have chosen a folder in use.
        with suppress(OSError):  # Another run may be doing the same.
            if time.time() - folder.stat().st_mtime > _DAYS_KEPT_UNUSED * 24 * 3600:
                shutil.rmtree(folder)
