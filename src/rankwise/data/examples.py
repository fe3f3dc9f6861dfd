"""Turns records into examples: arrays of tokens, each with flags for "is trained" and "starts an example"."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from datetime import date
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from rankwise.data.chat import ChatTemplate
from rankwise.data.rows import Chat, Completion, Instruction, Record, Text, Tokens, encodable, located
from rankwise.data.tokenizing import MAX_UNCUT_CHARACTERS, Chunk, Chunker, Encoder, map_batches
from rankwise.errors import InputError

TRAINED, START = np.uint32(1 << 31), np.uint32(1 << 30)
TOKEN = START - np.uint32(1)
PADDING = TRAINED | START | TOKEN


class _Rendered(NamedTuple):
    """A text of which only some is trained. The spans are found last, and only as far as the example is kept."""

    text: str
    spans: Callable[[], Iterable[tuple[int, int]]]
    place: str
    is_plain: bool = False
    """Whether no template has put the begin and end tokens in."""


class _Ready(NamedTuple):
    tokens: Tokens

    @property
    def text(self) -> list[int]:
        return self.tokens.ids


_END_OF_TEXT = Chunk("", 0, False)


class Examples:
    """`counts` has the `examples`, and those that were `cut`, `split` or `untrained`, of all that were read so far."""

    def __init__(self, tokenizer: Any, vocabulary: int, longest: int | None, today: date) -> None:
        self.encoder, self._template = Encoder(tokenizer), ChatTemplate(tokenizer, today)
        self._tokenizer, self._vocabulary, self._longest = tokenizer, vocabulary, longest
        self._begin = self.encoder.prefix
        self._end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.counts: Counter[str] = Counter()

    @property
    def settings(self) -> list[Any]:
        """All that decides the examples, beside the records."""
        special = repr(self._tokenizer.special_tokens_map)
        return [self.encoder.fingerprint, special, self._template.sources, self._vocabulary, self._longest]

    def of(self, records: Iterable[tuple[str, Record]]) -> Iterator[np.ndarray]:
        """Those with something to train. A long text is split into several, and anything else that is long is cut."""
        self.counts = Counter()
        text: list[int] = []
        parts = 0
        for item, encoding in chain.from_iterable(map_batches(self._encode, self._items(records))):
            if isinstance(item, _Ready):
                yield from self._ready(item.tokens)
            elif isinstance(item, _Rendered):
                yield from self._kept(*self._marked(item, encoding))
            elif item is not _END_OF_TEXT:
                text += self._begin + encoding if item.first else encoding[item.overlap :]
                longest, begin = self._longest or MAX_UNCUT_CHARACTERS, len(self._begin)
                starts = range(begin, len(text) - longest + begin, longest - begin)
                for start in starts:
                    yield from self._part(self._begin + text[start : start + longest - begin])
                del text[begin : begin + len(starts) * starts.step]
                parts += len(starts)
            else:
                is_empty = not text
                if len(text) == self._longest and self._end:
                    yield from self._part(text)
                    text, parts = self._begin.copy(), parts + 1
                rest = [] if is_empty else list(self._part(text + self._end))
                self.counts.update(examples=1, split=int(parts > 0), untrained=int(not (parts or rest)))
                yield from rest
                text, parts = [], 0

    def _items(self, records: Iterable[tuple[str, Record]]) -> Iterator[Chunk | _Rendered | _Ready]:
        chunker = Chunker(self._tokenizer, self.encoder.encode)
        for place, record in records:
            if isinstance(record, Text):
                yield from chunker.chunks(record.parts)
                yield _END_OF_TEXT
                continue
            with located(place):
                item = self._checked(record) if isinstance(record, Tokens) else self._render(place, record)
            yield item

    def _checked(self, tokens: Tokens) -> _Ready:
        for token in (min(tokens.ids, default=0), max(tokens.ids, default=0)):
            if not 0 <= token < self._vocabulary:
                raise InputError(f"it has the token {token}, and the model's are 0 to {self._vocabulary - 1}.")
        return _Ready(tokens)

    def _render(self, place: str, record: Chat | Completion) -> _Rendered:
        if not self._tokenizer.is_fast:
            raise InputError("the model's tokenizer gives no character offsets, so it can train only on whole texts.")
        if isinstance(record, Instruction) and not self._template.sources:
            *prompt, reply = (encodable(message["content"]) for message in record.messages)
            record = Completion("".join(f"{part}\n\n" for part in prompt), reply)
        if isinstance(record, Completion):
            text = record.prompt + record.completion
            rendered = _Rendered(text, partial(list, [(len(record.prompt), len(text))]), place, is_plain=True)
        elif record.messages:
            text, added = self._template.render(record)
            rendered = _Rendered(text + added, partial(self._template.spans, record, text, added), place)
        else:
            rendered = _Rendered("", list, place)
        if len(rendered.text) > MAX_UNCUT_CHARACTERS:
            raise InputError(f"it has {len(rendered.text):,} characters, and the limit is {MAX_UNCUT_CHARACTERS:,}.")
        return rendered

    def _encode(self, items: list[Any]) -> list[tuple[Any, Any]]:
        """Each item, with a chunk's tokens or a rendered text's encoding, which has offsets."""
        chunks, rendered = ([item.text for item in items if isinstance(item, kind)] for kind in (Chunk, _Rendered))
        results = {
            Chunk: iter(self.encoder.encode(chunks) if chunks else ()),
            _Rendered: iter(self.encoder.encode_with_offsets(rendered) if rendered else ()),
        }
        return [(item, next(results[type(item)]) if type(item) in results else None) for item in items]

    def _marked(self, item: _Rendered, encoding: Any) -> tuple[list[int], np.ndarray]:
        """A token is trained if any of its characters is."""
        ids = encoding.ids
        starts, ends = np.array(encoding.offsets, np.int64).reshape(-1, 2).T
        trained = np.zeros(len(ids), bool)
        with located(item.place):
            for start, stop in item.spans():
                if start < stop:
                    trained |= (ends > start) & ((starts < stop) | (ends == stop))
                if self._longest and len(ids) > self._longest and stop > starts[self._longest]:
                    break
        if not item.is_plain:
            return ids, trained
        begin = [] if ids[:1] == self._begin else self._begin
        end = self._end if trained.any() and ids[-1:] != self._end else []
        return begin + ids + end, np.concatenate([np.zeros(len(begin), bool), trained, np.ones(len(end), bool)])

    def _ready(self, tokens: Tokens) -> Iterator[np.ndarray]:
        if tokens.trained is not None or not self._longest or len(tokens.ids) <= self._longest:
            yield from self._kept(tokens.ids, np.array(tokens.trained or [True] * len(tokens.ids), bool))
            return
        self.counts.update(examples=1, split=1)
        for start in range(0, len(tokens.ids), self._longest):
            yield from self._part(tokens.ids[start : start + self._longest])

    def _kept(self, ids: list[int], trained: np.ndarray) -> Iterator[np.ndarray]:
        kept = list(self._part(ids[: self._longest], trained[: self._longest]))
        is_cut = self._longest is not None and len(ids) > self._longest
        self.counts.update(examples=1, cut=int(is_cut), untrained=int(not kept))
        yield from kept

    def _part(self, ids: list[int], trained: np.ndarray | None = None) -> Iterator[np.ndarray]:
        """The example, unless it has nothing to train. Nothing predicts its first token."""
        if len(ids) > 1 and (trained is None or trained[1:].any()):
            example = np.array(ids, np.uint32)
            example[1:] |= TRAINED if trained is None else trained[1:] * TRAINED
            example[0] |= START
            yield example
