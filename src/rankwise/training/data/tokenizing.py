"""Turns documents of any length into one stream of tokens, on all cores and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash

from rankwise.training.data.documents import Document

_PIECE_CHARACTERS = 1 << 14
_CONTEXT_CHARACTERS = 128
_BATCH_CHARACTERS = 1 << 20

Encode = Callable[[list[str]], Sequence[Any]]


class Piece(NamedTuple):
    """Some of a document. `text` begins with the end of the piece before, whose `repeated` tokens are dropped."""

    text: str
    repeated: int
    first: bool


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

    def stream(self, documents: Iterable[Document]) -> Iterator[np.ndarray]:
        # Left unset, the tokenizers library warns in every rank that is forked afterwards.
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
        encode = self._quickest_encode()
        pieces = (piece for document in documents for piece in self._pieces(document))
        running: deque[Future[np.ndarray]] = deque()
        with ThreadPoolExecutor(2) as pool:  # Reading and packing overlap the tokenizer's own threads.
            for number, batch in enumerate(_batched(pieces)):
                running.append(pool.submit(self._encode_batch, encode, batch, opens_stream=number == 0))
                if len(running) > 2:
                    yield running.popleft().result()
            yield from (future.result() for future in running)

    def _quickest_encode(self) -> Encode:
        from rankwise.training.data.words import WordCache, splits_at_words  # A cached corpus needs no pyarrow.

        if self._engine is not None and splits_at_words(self._engine):
            return WordCache(self._engine, self._encode).encode
        return self._encode

    def _encode_batch(self, encode: Encode, pieces: list[Piece], opens_stream: bool) -> np.ndarray:
        before_document, parts = np.array(self._between + self._opening, self.dtype), []
        for piece, ids in zip(pieces, encode([piece.text for piece in pieces]), strict=True):
            parts += [before_document, ids] if piece.first else [ids[piece.repeated :]]
        return np.concatenate(parts, dtype=self.dtype, casting="unsafe")[len(self._between) if opens_stream else 0 :]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        if self._engine is None:
            return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._engine.encode_batch_fast(texts, add_special_tokens=False)]

    def _pieces(self, document: Document) -> Iterator[Piece]:
        text, repeated, first = "", 0, True
        for part in document:
            text += part
            start = 0
            while len(text) - start > _PIECE_CHARACTERS + _CONTEXT_CHARACTERS:
                cut, context_tokens = self._find_cut(text, start + _PIECE_CHARACTERS)
                yield Piece(text[start:cut], repeated, first)
                start, repeated, first = cut - _CONTEXT_CHARACTERS, context_tokens, False
            text = text[start:]
        if text:
            yield Piece(text, repeated, first)

    def _find_cut(self, text: str, latest: int) -> tuple[int, int]:
        """A place where what follows does not change the tokens before it, and how many tokens its context has."""
        space = text.rfind(" ", latest - _CONTEXT_CHARACTERS, latest)
        latest = latest if space < 0 else space
        for cut in range(latest, latest - _CONTEXT_CHARACTERS, -1):
            context = text[cut - _CONTEXT_CHARACTERS : cut]
            alone, continued = self._encode([context, context + text[cut : cut + _CONTEXT_CHARACTERS]])
            if continued[: len(alone)] == alone:
                break
        return cut, len(alone)


def _batched(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        characters += len(piece.text)
        if characters >= _BATCH_CHARACTERS:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
