"""Turns documents of any length into one stream of tokens, on all cores and in bounded memory."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from rankwise.batching import batched_by_size
from rankwise.errors import InputError

T = TypeVar("T")
# A document is its text in parts, so that one larger than memory can be read.
Document = Iterable[str]

MAX_UNCUT_CHARACTERS = 1 << 23
_CHUNK_CHARACTERS = 1 << 14
_CONTEXT_CHARACTERS = 128
_TRIES = 4
# Where the kind of character changes, so that no run, whose tokens depend on its whole length, goes on past the cut.
_WORD_END = re.compile(r"(?<=\S)(?=\s)|(?<=\S\n)(?=\S)|(?<=[^\W\d_])(?=[,.;:，。、；：])")  # noqa: RUF001
_BATCH_CHARACTERS = 1 << 20
_CHUNK_COST = 32  # in characters, so that a batch of tiny documents stays small too


class Chunk(NamedTuple):
    """Some of a document. `text` begins with the end of the chunk before, whose `overlap` tokens are dropped."""

    text: str
    overlap: int
    first: bool


class Chunker:
    """Cuts only where no token can span: the pre-tokenizer splits there, or no token has that pair of characters."""

    def __init__(self, tokenizer: Any, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._tokenizer, self._encode = tokenizer, encode
        self._backend = getattr(tokenizer, "backend_tokenizer", None)

    def chunks(self, document: Document) -> Iterator[Chunk]:
        text, overlap, first, limit = "", 0, True, _CHUNK_CHARACTERS
        for part in document:
            text += part
            start = 0
            while len(text) > limit + self._context:
                if found := self._find_cut(text, limit):
                    cut, context_tokens = found
                    yield Chunk(text[start:cut], overlap, first)
                    start, overlap, first = cut - self._context, context_tokens, False
                    limit = start + _CHUNK_CHARACTERS
                elif limit - start > MAX_UNCUT_CHARACTERS:
                    raise InputError(
                        f"The data has over {MAX_UNCUT_CHARACTERS:,} characters in a row that this tokenizer cannot "
                        f"take apart, from {text[start : start + 40]!r} on. Split them into several documents."
                    )
                else:
                    limit += _CHUNK_CHARACTERS
            text, limit = text[start:], limit - start
        if text:
            yield Chunk(text, overlap, first)

    @cached_property
    def _context(self) -> int:
        """How many characters on each side of a cut are examined: enough for any added token."""
        longest = max(map(len, self._tokenizer.get_added_vocab()), default=0)
        return min(max(_CONTEXT_CHARACTERS, longest + 2), _CHUNK_CHARACTERS // 3)

    def _find_cut(self, text: str, latest: int) -> tuple[int, int] | None:
        """A cut at or before `latest`, and how many tokens its context has."""
        earliest = latest - _CHUNK_CHARACTERS // 2
        cuts = [(match.start(), True) for match in islice(_WORD_END.finditer(text, earliest, latest), _TRIES)]
        if self._backend is not None and not any(map(str.isspace, text[latest - 1 : latest + 1])):
            cuts.append((latest, False))
        for cut, ends_word in cuts:
            # Two starts, so that a rule which counts characters, as for groups of three digits, shows itself.
            before, after = text[cut - self._context : cut], text[cut : cut + self._context]
            found = self._split(before, after, ends_word)
            if found and (shifted := self._split(before[1:], after, ends_word)) and found[1] == shifted[1]:
                return cut, found[0]
        return None

    def _split(self, before: str, after: str, ends_word: bool) -> tuple[int, Any] | None:
        """If no token can span the two: how many tokens `before` has, and what must not depend on where it starts."""
        word_starts = {}
        if self._backend is None:
            alone, ids = self._encode([before, before + after])
        else:
            alone = self._backend.encode(before, add_special_tokens=False).ids
            encoding = self._backend.encode(before + after, add_special_tokens=False)
            ids, words, offsets = encoding.ids, encoding.word_ids, encoding.offsets
            word_starts = {i: offsets[i][0] - len(before) for i in range(1, len(ids)) if words[i] != words[i - 1]}
        count = len(alone)
        if not 0 < count < len(ids) or ids[:count] != alone:
            return None
        if not (ends_word and count in word_starts) and self._may_merge(ids[count - 1], ids[count]):
            return None
        return count, (ids[count:], [start for start in word_starts.values() if start > -self._context // 2])

    def _may_merge(self, left: int, right: int) -> bool:
        if self._backend is not None and not _is_plain_bpe(self._backend.model):
            return True
        first, second = self._tokenizer.convert_ids_to_tokens([left, right])
        return first[-1:] + second[:1] in self._vocabulary

    @cached_property
    def _vocabulary(self) -> str:
        return "\0".join(self._tokenizer.get_vocab())


def _is_plain_bpe(model: Any) -> bool:
    """Whether a word's tokens come from merging neighbours, with no regard to where the word begins or ends."""
    return hasattr(model, "ignore_merges") and not (
        model.ignore_merges or model.continuing_subword_prefix or model.end_of_word_suffix
    )


class ChunkerVersion1(Chunker):
    """The cuts of corpus version 1, for the runs that began on its tokens. A cut within a long run may add some."""

    _context = _CONTEXT_CHARACTERS

    def _find_cut(self, text: str, latest: int) -> tuple[int, int]:
        space = text.rfind(" ", latest - self._context, latest)
        latest = latest if space < 0 else space
        for cut in range(latest, latest - self._context, -1):
            context = text[cut - self._context : cut]
            alone, continued = self._encode([context, context + text[cut : cut + self._context]])
            if continued[: len(alone)] == alone:
                break
        return cut, len(alone)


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
        self.prefix = [begin] if begin is not None and tokenizer.encode("a")[:1] == [begin] else []
        self._separator = [] if end is None or [end] == self.prefix else [end]
        self.dtype = np.dtype(np.uint16 if len(tokenizer) <= 1 << 16 else np.uint32)

    @property
    def fingerprint(self) -> str:
        """Differs between tokenizers that could give different tokens."""
        rules = (
            repr(self._tokenizer) + repr(self._tokenizer.get_vocab())
            if self._backend is None
            else self._backend.to_str()
        )
        return xxhash.xxh3_128_hexdigest(f"{self.prefix} {self._separator} {rules}".encode())

    def stream(self, documents: Iterable[Document], chunker: type[Chunker] = Chunker) -> Iterator[np.ndarray]:
        split = chunker(self._tokenizer, self.encode).chunks
        chunks = (chunk for document in documents for chunk in split(document))
        for number, tokens in enumerate(map_batches(self._encode_batch, chunks)):
            yield tokens[0 if number else len(self._separator) :]

    def _encode_batch(self, chunks: list[Chunk]) -> np.ndarray:
        tokens: list[int] = []
        for chunk, ids in zip(chunks, self.encode([chunk.text for chunk in chunks]), strict=True):
            tokens += self._separator + self.prefix + ids if chunk.first else ids[chunk.overlap :]
        return np.array(tokens, self.dtype)

    def encode_with_offsets(self, texts: list[str]) -> list[Any]:
        return self._tokenizer.backend_tokenizer.encode_batch(texts, add_special_tokens=False)

    def encode(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def map_batches(encode: Callable[[list[Any]], T], items: Iterable[Any]) -> Iterator[T]:
    """`encode` of each batch of items, which have a `text`. It runs ahead, so that reading overlaps the tokenizer."""
    # Left unset, the tokenizers library warns in every rank that is forked afterwards.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "true")
    running: deque[Future[T]] = deque()
    with ThreadPoolExecutor(2) as pool:
        for batch in batched_by_size(items, lambda item: len(item.text) + _CHUNK_COST, _BATCH_CHARACTERS):
            running.append(pool.submit(encode, batch))
            if len(running) > 2:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
