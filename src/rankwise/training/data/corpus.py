"""A corpus as one file of tokens, made once in the user's cache."""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from rankwise.errors import InputError
from rankwise.training.data.documents import read_documents
from rankwise.training.data.tokenizing import Encoder

_FORMAT_VERSION = 1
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

    @property
    def file(self) -> Path:
        return self.folder / f"{self.digest}.tokens"


def open_corpus(files: Sequence[Path], field: str, tokenizer: Any, progress: Callable[[int], None]) -> Corpus:
    """The files' tokens, from the cache if nothing has changed. `progress` is told how many each part adds."""
    encoder = Encoder(tokenizer)
    # The folder does not depend on the files' contents, so that an edited corpus replaces its earlier tokens.
    identity = [_FORMAT_VERSION, [str(file.resolve()) for file in files], field, encoder.fingerprint]
    cache = _cache_folder()
    folder = cache / f"{_PREFIX}{xxhash.xxh3_128_hexdigest(json.dumps(identity).encode())}"
    stamps = [[stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns] for stat in map(os.stat, files)]
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Of a launcher's ranks, one does the work and the others wait.
            os.utime(folder)
            if corpus := _cached(folder, stamps):
                return corpus
            _forget_unused(cache)
            documents = (document for file in files for document in read_documents(file, field))
            return _write(folder, stamps, encoder.dtype, encoder.stream(documents), progress)
    except OSError as error:
        raise InputError(
            f"Cannot keep tokens in {cache}: {error.strerror}. Set RANKWISE_TOKENS to a writable folder with room."
        ) from None


def _cache_folder() -> Path:
    if chosen := os.environ.get("RANKWISE_TOKENS"):
        return Path(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rankwise-tokens")


def _cached(folder: Path, stamps: list[list[int]]) -> Corpus | None:
    with suppress(OSError, ValueError):
        about = json.loads((folder / "about.json").read_bytes())
        fresh = about.pop("stamps") == stamps
        corpus = Corpus(folder, **about)
        if fresh and corpus.file.stat().st_size == corpus.tokens * np.dtype(corpus.dtype).itemsize:
            return corpus
    return None


def _write(
    folder: Path, stamps: list[list[int]], dtype: np.dtype, parts: Iterator[np.ndarray], progress: Callable[[int], None]
) -> Corpus:
    for stale in folder.glob("*.tokens"):
        stale.unlink()
    draft, digest, count, largest = folder / "unfinished.tokens", xxhash.xxh3_128(), 0, 0
    try:
        with draft.open("wb") as file:
            for part in parts:
                file.write(part.data)
                digest.update(part.data)
                count, largest = count + len(part), int(part.max(initial=largest))
                progress(len(part))
            file.flush()
            os.fsync(file.fileno())
        about: dict[str, Any] = dict(dtype=dtype.name, tokens=count, largest_token=largest, digest=digest.hexdigest())
        corpus = Corpus(folder, **about)
        draft.rename(corpus.file)
    finally:
        draft.unlink(missing_ok=True)
    (folder / "about.json").write_text(json.dumps(about | {"stamps": stamps}))
    return corpus


def _forget_unused(cache: Path) -> None:
    for folder in cache.glob(_PREFIX + "[0-9a-f]" * 32):  # Only our own: the user may have chosen a folder in use.
        with suppress(OSError):  # Another run may be doing the same.
            if time.time() - folder.stat().st_mtime > _DAYS_KEPT_UNUSED * 24 * 3600:
                shutil.rmtree(folder)
