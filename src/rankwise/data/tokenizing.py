"""Turns documents of any length into one stream of tokens, on all cores and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from rankwise.data.chunking import Chunk, Chunker
from rankwise.data.documents import Document

_BATCH_CHARACTERS = 1 << 20
_CHUNK_COST = 32  # in characters, so that a batch of tiny documents stays small too


class Encoder:
    """Gives each document the tokens that the tokenizer would give it whole, with end-of-text between documents."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # transformers' wrapper builds offsets and masks that nothing here needs.
        self._backend = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        begin, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._prefix = [begin] if begin is not None and tokenizer.encode("a")[:1] == [begin] else []
        self._separator = [] if end is None or [end] == self._prefix else [end]
        self.dtype = np.dtype(np.uint16 if len(tokenizer) <= 1 << 16 else np.uint32)

    @property
    def fingerprint(self) -> str:
        """Differs between tokenizers that could give different tokens."""
        rules = (
            repr(self._tokenizer) + repr(self._tokenizer.get_vocab())
            if self._backend is None
            else self._backend.to_str()
        )
        return xxhash.xxh3_128_hexdigest(f"{self._prefix} {self._separator} {rules}".encode())

    def stream(self, documents: Iterable[Document], chunker: type[Chunker] = Chunker) -> Iterator[np.ndarray]:
        # Left unset, the tokenizers library warns in every rank that is forked afterwards.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
        split = chunker(self._tokenizer, self._encode).chunks
        chunks = (chunk for document in documents for chunk in split(document))
        running: deque[Future[np.ndarray]] = deque()
        with ThreadPoolExecutor(2) as pool:  # Reading and packing overlap the tokenizer's own threads.
            for number, batch in enumerate(_batched(chunks)):
                running.append(pool.submit(self._encode_batch, batch, opens_stream=number == 0))
                if len(running) > 2:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _encode_batch(self, chunks: list[Chunk], opens_stream: bool) -> np.ndarray:
        tokens: list[int] = []
        for chunk, ids in zip(chunks, self._encode([chunk.text for chunk in chunks]), strict=True):
            tokens += self._separator + self._prefix + ids if chunk.first else ids[chunk.overlap :]
        return np.array(tokens, self.dtype)[len(self._separator) if opens_stream else 0 :]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def _batched(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch, characters = [], 0
    for chunk in chunks:
        batch.append(chunk)
        characters += len(chunk.text) + _CHUNK_COST
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
