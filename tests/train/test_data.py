import gzip
import json
import random
from functools import partial

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from rankwise import InputError
from rankwise.data import columnar, readers, tokenizing
from rankwise.data.batches import permuted
from rankwise.data.corpus import open_corpus
from tests.train.command import sequences
from tests.train.texts import TEXT, small_tokenizer

DOCUMENTS = ["The first.\nOf two lines", "Zweite \u2028 größer", TEXT[:20_000]]


def corpus_of(path, tokenizer=None, progress=lambda _: None):
    return open_corpus([path], "text", tokenizer or small_tokenizer(), progress)


def tokens_of(path, tokenizer=None):
    corpus = corpus_of(path, tokenizer)
    return np.fromfile(corpus.file, corpus.dtype).tolist()


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_text_file_gets_the_tokens_of_its_whole_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tokenizing, "_CHUNK_CHARACTERS", 401)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 2000)
    text = TEXT + "没有空格的文字。" * 300 + "a</s>" * 300 + TEXT.replace(" ", "")
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert tokens_of(tmp_path / "a.txt", small_tokenizer(kind)) == small_tokenizer(kind).encode(text)


GROUPS_OF_DIGITS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
SPLITTERS = {
    "gpt2": pre_tokenizers.ByteLevel(add_prefix_space=True),
    "llama3": pre_tokenizers.Split(Regex(GROUPS_OF_DIGITS), "isolated"),
    "llama2": pre_tokenizers.Metaspace(prepend_scheme="first", split=False),
    "bert": pre_tokenizers.BertPreTokenizer(),
    "counting": pre_tokenizers.Split(Regex(r"[\s\S]{1,7}"), "isolated"),
}


def text_with_long_runs(seed):
    parts, generator = [*"=aA0 \n/'.没。é\u0301", "ab", " the", "'s", "<|a b|>", "12"], random.Random(seed)
    return "".join(generator.choice(parts) * generator.choice([1, 1, 1, 1, 2, 3, 131, 302]) for _ in range(600))


def trained_on_long_runs(splitter):
    engine = Tokenizer(models.BPE(unk_token="<unk>"))
    engine.normalizer, engine.pre_tokenizer = normalizers.NFC(), SPLITTERS[splitter]
    trainer = trainers.BpeTrainer(vocab_size=150, special_tokens=["<unk>"], show_progress=False)
    engine.train_from_iterator([text_with_long_runs(0)[:20_000]], trainer)
    engine.add_tokens([AddedToken("<|a b|>", lstrip=True, rstrip=True)])
    return PreTrainedTokenizerFast(tokenizer_object=engine)


@pytest.mark.parametrize("splitter", SPLITTERS)
def test_long_runs_get_the_tokenizers_own_tokens(tmp_path, monkeypatch, splitter):
    monkeypatch.setattr(tokenizing, "_CHUNK_CHARACTERS", 401)
    tokenizer, text = trained_on_long_runs(splitter), text_with_long_runs(1)
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert tokens_of(tmp_path / "a.txt", tokenizer) == tokenizer.encode(text)


@pytest.mark.parametrize("splitter", ["gpt2", "llama3", "llama2", "bert"])
def test_only_text_with_no_place_to_cut_is_refused(tmp_path, monkeypatch, splitter):
    monkeypatch.setattr(tokenizing, "_CHUNK_CHARACTERS", 401)
    monkeypatch.setattr(tokenizing, "MAX_UNCUT_CHARACTERS", 2000)
    tokenizer, text = trained_on_long_runs(splitter), "the ab 12. " * 500 + "没。" * 2000
    (tmp_path / "a.txt").write_text(text, encoding="utf-8")
    assert tokens_of(tmp_path / "a.txt", tokenizer) == tokenizer.encode(text)
    (tmp_path / "b.txt").write_text("a" * 5000)
    with pytest.raises(InputError, match="over 2,000 characters in a row"):
        corpus_of(tmp_path / "b.txt", tokenizer)


@pytest.mark.parametrize(
    ("name", "text", "saved"),
    [
        ("a.txt", ("=" * 301 + "\n") * 200, "(15,401 tokens, checksum 0fb088052ed4)"),
        ("a.jsonl.00001", '{"text": "ab"}\n', "(6 tokens, checksum 2b28a73dab13)"),
    ],
    ids=["long runs", "shard"],
)
def test_a_run_that_began_on_version_1_keeps_its_tokens(tmp_path, name, text, saved):
    """`saved` is what the release that had version 1 recorded."""
    engine = Tokenizer(models.BPE({"=": 0, "==": 1, "====": 2, "\n": 3, "a": 4, '"': 5}, [("=", "="), ("==", "==")]))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=engine)
    (tmp_path / name).write_text(text)
    resume = partial(open_corpus, [tmp_path / name], "text", tokenizer, lambda _: None)
    assert resume(saved).description == saved != resume(None).description
    assert resume("(1 tokens, checksum 0)") == resume(None)


def test_a_tokenizer_written_in_python_works(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT[:20_000], encoding="utf-8")
    wanted = ByT5Tokenizer().encode(TEXT[:20_000], add_special_tokens=False)
    assert tokens_of(tmp_path / "a.txt", ByT5Tokenizer()) == wanted


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_rows_are_joined_by_end_of_text_in_every_format(tmp_path, kind):
    tokenizer, rows = small_tokenizer(kind), [{"id": 1, "text": text} for text in ["", *DOCUMENTS, None]]
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    (tmp_path / "a.jsonl").write_bytes(lines.encode())
    (tmp_path / "a.JSONL.gz").write_bytes(gzip.compress(lines.encode()))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    wanted = [token for text in DOCUMENTS for token in [*tokenizer.encode(text), tokenizer.eos_token_id]][:-1]
    renamed = {
        "shard.jsonl-00000-of-00002": "a.jsonl",
        "docs.jsonl.00001": "a.jsonl",
        "docs.json.gz.00001": "a.JSONL.gz",
        "xaa": "a.jsonl",
        "b.parquet_3": "a.parquet",
        "part-0": "a.parquet",
    }
    for name, source in renamed.items():
        (tmp_path / name).write_bytes((tmp_path / source).read_bytes())
    for name in ("a.jsonl", "a.JSONL.gz", "a.parquet", *renamed):
        assert tokens_of(tmp_path / name, tokenizer) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "größer".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.txt.gz", gzip.compress(b"text")[:-9], "Cannot read"),
        ("a.csv", b'id,text\n1,"a\nb"\n2,hello, you', "line 4: it has 3 cells"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: not JSON"),
        ("a.jsonl", b'{"content": "a"}', r"no field 'text', only \['content'\]"),
        ("a.jsonl", b'{"text": ["a"]}', "not text"),
        ("a.json", b'[{"text": "a"},\n{"text": "a"}', "ends before its JSON array"),
        ("a.json", b'[{"text": "a"},\n\n"b"]', "line 3: found 'b'"),
        ("a.parquet", b"version https://git-lfs", "as Parquet"),
        ("a.jsonl.00002", b'xt": "a"}', "line 1: not JSON"),
        ("a.jsonl.xz", b"(", "Unpack it"),
        ("a.jsonl.gz", gzip.compress(b'{"text": "a", "x": [' + b"[]," * (1 << 22) + b"[]]}", 1), "opening brackets"),
    ],
    ids=range(13),
)
def test_bad_data_names_the_cause_and_leaves_no_tokens(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus_of(tmp_path / name)
    assert not list(tmp_path.rglob("*.tokens"))


@pytest.mark.parametrize("name", ["a.json.txt", "README", "a.c"])
def test_text_is_not_taken_for_json_lines(tmp_path, name):
    text = '{"text": "a"}' if name.endswith(".txt") else "{ a }\n"
    (tmp_path / name).write_text(text)
    assert tokens_of(tmp_path / name) == small_tokenizer().encode(text)


def test_a_small_file_that_expands_is_refused_before_any_tokenising(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_SMALL_FILE_CHARACTERS", 1 << 22)
    monkeypatch.setattr(columnar, "_UNPACKED_BYTES", 1 << 21)
    value = "ab c" * (1 << 18)
    repeated = pyarrow.DictionaryArray.from_arrays([0] * 4096, [value])
    write = partial(pyarrow.parquet.write_table, compression="zstd")
    write(pyarrow.table({"text": repeated}), tmp_path / "dictionary.parquet")
    write(pyarrow.table({"text": repeated}), tmp_path / "strings.parquet", store_schema=False)
    write(pyarrow.table({"text": [value * 3]}), tmp_path / "one-page.parquet")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(value.encode() * 5, 1))
    for name in ("dictionary.parquet", "strings.parquet", "one-page.parquet", "a.txt.gz"):
        with pytest.raises(InputError, match="expands"):
            corpus_of(tmp_path / name, progress=pytest.fail)
    assert pyarrow.default_memory_pool().max_memory() < 1 << 27


@pytest.mark.parametrize("damaged", ["*.tokens", "about.json"])
def test_a_damaged_cache_of_the_same_size_is_rebuilt(tmp_path, damaged):
    (tmp_path / "a.txt").write_text("one text")
    (file,) = corpus_of(tmp_path / "a.txt").folder.glob(damaged)
    file.write_bytes(b"1" * file.stat().st_size)
    assert tokens_of(tmp_path / "a.txt") == small_tokenizer().encode("one text")


def test_tokens_are_reused_until_the_file_or_the_tokenizer_changes(tmp_path):
    path, work = tmp_path / "a.txt", []
    path.write_text("one text")
    first = corpus_of(path)
    assert corpus_of(path, progress=work.append) == first
    assert not work
    path.write_text("another text")
    assert tokens_of(path) == small_tokenizer().encode("another text")
    assert not first.file.exists()
    assert tokens_of(path, small_tokenizer("pieces")) == small_tokenizer("pieces").encode("another text")


@pytest.mark.parametrize("count", [1, 2, 3, 16, 17, 1000])
def test_the_shuffle_is_a_permutation(count):
    assert sorted(permuted(index, count, "key") for index in range(count)) == list(range(count))


def test_order_depends_on_the_seed_and_epoch_but_not_on_ranks_or_batch(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT[:2000], encoding="utf-8")
    alone = sequences(tmp_path / "a.txt")
    both_epochs = alone.shuffled(0, 2 * alone.count, seed=0)["input_ids"]
    in_file = torch.tensor(tokens_of(tmp_path / "a.txt")[: alone.count * 16]).view(-1, 16).tolist()
    first, second = (epoch.tolist() for epoch in both_epochs.chunk(2))
    assert sorted(first) == sorted(second) == sorted(in_file)
    assert in_file != first != second
    assert alone.shuffled(0, alone.count, seed=1)["input_ids"].tolist() != first
    position = alone.count - 2
    shares = [sequences(tmp_path / "a.txt", rank, 3).shuffled(position, 6, seed=0)["input_ids"] for rank in range(3)]
    assert torch.equal(torch.cat(shares), both_epochs[position : position + 6])


def test_held_out_sequences_count_once(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT[:2000], encoding="utf-8")
    shares = [sequences(tmp_path / "a.txt", rank, 2) for rank in range(2)]
    batches = [batch for share in shares for batch in share.in_order(share.count * 2 - 2, most_batches=9)]
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == shares[0].count * 16
