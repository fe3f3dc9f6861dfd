import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from rankwise.training.data import words
from rankwise.training.data.words import WordCache, splits_at_words

PARTS = [
    *"ab Z'\n\r\t.1é没\u0301\u212a\u00a0\u2003\u3000\x1f\x85٣я😀|<",
    "'s",
    "'LL",
    "  ",
    "123",
    "<|end|>",
    "x-y",
    " the",
]
LLAMA_3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def byte_level(use_regex=True, add_prefix_space=False):
    return pre_tokenizers.ByteLevel(add_prefix_space=add_prefix_space, use_regex=use_regex)


def split_by(pattern):
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), byte_level(use_regex=False)])


def awkward_texts(count):
    generator = random.Random(0)
    return ["".join(generator.choices(PARTS, k=generator.randint(1, 60))) for _ in range(count)]


def engine_with(splitter, normalizer=None, added="x-y", dropout=None):
    engine = Tokenizer(models.BPE(dropout=dropout))
    engine.pre_tokenizer, engine.normalizer = splitter, normalizer
    engine.add_tokens([added, AddedToken("<|end|>", lstrip=True)])
    return engine


@pytest.mark.parametrize(
    "engine",
    [
        engine_with(byte_level()),
        engine_with(pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), byte_level()])),
        engine_with(split_by(LLAMA_3), normalizers.NFC()),
    ],
    ids=["gpt2", "smollm", "llama3"],
)
def test_words_get_the_tokens_of_the_whole_text(engine, monkeypatch):
    def encode(texts):
        return [encoding.ids for encoding in engine.encode_batch(texts)]

    monkeypatch.setattr(words, "_MOST_CHARACTERS_KEPT", 20_000)
    texts = awkward_texts(2000)
    engine.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=2000, show_progress=False))
    assert splits_at_words(engine)
    cache = WordCache(engine, encode)
    for batch in (texts[:500], texts[:1000], ["a"], texts):
        assert [ids.tolist() for ids in cache.encode(batch)] == encode(batch)


@pytest.mark.parametrize(
    "engine",
    [
        engine_with(None),
        engine_with(byte_level(use_regex=False)),
        engine_with(byte_level(add_prefix_space=True)),
        engine_with(split_by(r"\p{L}+(?:'s)?")),
        engine_with(byte_level(), normalizers.Strip()),
        engine_with(byte_level(), added=AddedToken("ab", rstrip=True)),
        engine_with(byte_level(), added=AddedToken("<b>", single_word=True)),
        engine_with(byte_level(), dropout=0.1),
    ],
)
def test_other_tokenizers_are_not_taken_apart(engine):
    assert not splits_at_words(engine)
