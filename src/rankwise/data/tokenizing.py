"""Turns documents of any length into one stream of tokens, on all cores and in bounded memory."""

import os
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
import xxhash

from rankwise.data.cuts import Cutter, Piece
from rankwise.data.documents import Document

_BATCH_CHARACTERS = 1 << 20
_PIECE_COST = 32  # in characters, so that a batch of tiny documents stays small too


class Encoder:
    """Gives each document the tokens that the tokenizer would give it whole, with end-of-text between documents."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # transformers' wrapper builds offsets and masks that nothing here needs.
        self._engine = getattr(tokenizer, "backend_tokenizer", None)
        if self._engine is not None:
            self._engine.no_truncation()
            self._engine.no_padding()
        begin, end = tokenizer.bos_token_id, tokenizer.eos_token_id
        self._opening = [begin] if begin is not None and tokenizer.encode("a")[:1] == [begin] else []
        self._between = [] if end is None or [end] == self._opening else [end]
        self.dtype = np.dtype(np.uint16 if len(tokenizer) <= 1 << 16 else np.uint32)

    @property
    def fingerprint(self) -> str:
        """Differs between tokenizers that could give different tokens."""
        rules = (
            repr(self._tokenizer) + repr(self._tokenizer.get_vocab()) if self._engine is None else self._engine.to_str()
        )
        return xxhash.xxh3_128_hexdigest(f"{self._opening} {self._between} {rules}".encode())

    def stream(self, documents: Iterable[Document], cutter: type[Cutter] = Cutter) -> Iterator[np.ndarray]:
        # Left unset, the tokenizers library warns in every rank that is forked afterwards.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
        cut = cutter(self._tokenizer, self._encode).pieces
        pieces = (piece for document in documents for piece in cut(document))
        running: deque[Future[np.ndarray]] = deque()
        with ThreadPoolExecutor(2) as pool:  # Reading and packing overlap the tokenizer's own threads.
            for number, batch in enumerate(_batched(pieces)):
                running.append(pool.submit(self._encode_batch, batch, opens_stream=number == 0))
                if len(running) > 2:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _encode_batch(self, pieces: list[Piece], opens_stream: bool) -> np.ndarray:
        tokens: list[int] = []
        for piece, ids in zip(pieces, self._encode([piece.text for piece in pieces]), strict=True):
            tokens += self._between + self._opening + ids if piece.first else ids[piece.repeated :]
        return np.array(tokens, self.dtype)[len(self._between) if opens_stream else 0 :]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._engine is None:
            return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._engine.encode_batch_fast(texts, add_special_tokens=False)]


def _batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text) + _PIECE_COST
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
