"""Tokenises each distinct word once. Text repeats its words, and a look-up costs far less than the tokenizer does.

A word ends before a space that follows anything but white space, and where ASCII letters or digits give way to another
kind of ASCII character.
"""

import json
import unicodedata
from array import array
from collections.abc import Callable
from itertools import pairwise
from string import ascii_letters, digits
from typing import Any

import numpy as np
import pyarrow

# The patterns of Qwen 2 and Llama 3. Like GPT-2's, they end a match with every word, and look no further.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|NUMBER| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPLITS_AT_WORDS = [
    {"type": "Split", "pattern": {"Regex": _PATTERN.replace("NUMBER", number)}, "behavior": "Isolated", "invert": False}
    for number in (r"\p{N}", r"\p{N}{1,3}")
]
_WHITE_SPACE = [*filter(str.isspace, map(chr, range(0x3001))), "\u180e"]
_MOST_CHARACTERS_KEPT = 1 << 22


def splits_at_words(engine: Any) -> bool:
    """Whether this tokenizer's rules prove that each word's tokens are its own, as in most byte-level BPEs."""
    steps = engine.normalizer, engine.pre_tokenizer
    normalizer, splitter = (None if step is None else json.loads(step.__getstate__()) for step in steps)
    *earlier, last = (splitter or {}).get("pretokenizers") or [splitter or {"type": None}]
    return (
        normalizer in (None, {"type": "NFC"})
        and last["type"] == "ByteLevel"
        and not last["add_prefix_space"]
        and all(step in _SPLITS_AT_WORDS or step["type"] == "Digits" for step in earlier)
        and (last["use_regex"] or any(step in _SPLITS_AT_WORDS for step in earlier))
        and not getattr(engine.model, "dropout", True)
        and not any(token.rstrip or token.single_word for token in engine.get_added_tokens_decoder().values())
    )


class WordCache:
    """`encode` is asked only for words that are new. Several threads may share one cache."""

    def __init__(self, engine: Any, encode: Callable[[list[str]], list[list[int]]]) -> None:
        self._encode = encode
        self._known: dict[str, bytes] = {}
        self._characters = 0
        self._ends_word = _word_ends(engine).T.flatten()  # by two bytes, read as one little-endian number

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        data, text_bounds = _joined([text.encode() for text in texts])
        is_bound = np.zeros(len(data) + 1, bool)
        is_bound[1:-1] = self._ends_word.take(np.ndarray(len(data) - 1, "<u2", data, strides=(1,)))
        is_bound[text_bounds] = True
        bounds = np.flatnonzero(is_bound)

        words = _arrow(pyarrow.large_string(), data, bounds).dictionary_encode()
        distinct = _arrow(pyarrow.large_binary(), *_joined(self._look_up(words.dictionary.to_pylist())))
        _, token_bounds, tokens = distinct.take(words.indices).buffers()
        cuts = np.frombuffer(token_bounds, np.int64)[bounds.searchsorted(text_bounds)] // 4
        ids = np.frombuffer(tokens, np.uint32, cuts[-1])
        return [ids[start:stop] for start, stop in pairwise(cuts.tolist())]

    def _look_up(self, words: list[str]) -> list[bytes]:
        if self._characters > _MOST_CHARACTERS_KEPT:
            self._known, self._characters = {}, 0
        known = self._known  # Another thread may start a new one meanwhile.
        new = [word for word in words if word not in known]
        known.update(zip(new, [array("I", ids).tobytes() for ids in self._encode(new)], strict=True))
        self._characters += sum(map(len, new))
        return list(map(known.__getitem__, words))


def _word_ends(engine: Any) -> np.ndarray:
    """For each two bytes of UTF-8, whether a word ends between them."""
    ends = np.zeros((256, 256), bool)
    ends[:, ord(" ")] = True
    ends[[space.encode()[-1] for space in _WHITE_SPACE]] = False
    for kind in (list(ascii_letters.encode()), list(digits.encode())):
        ends[kind, :128] = True
        ends[np.ix_(kind, kind)] = False
    for token in engine.get_added_tokens_decoder().values():  # Never cut one such as <|endoftext|>.
        for pair in pairwise(unicodedata.normalize("NFC", token.content).encode()):
            ends[pair] = False
    return ends


def _joined(parts: list[bytes]) -> tuple[bytes, np.ndarray]:
    """The parts end to end, and their bounds."""
    return b"".join(parts), np.cumsum([0, *map(len, parts)], dtype=np.int64)


def _arrow(kind: Any, data: bytes, bounds: np.ndarray) -> Any:
    return pyarrow.Array.from_buffers(kind, len(bounds) - 1, [None, pyarrow.py_buffer(bounds), pyarrow.py_buffer(data)])
