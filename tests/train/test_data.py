import gzip
import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import torch
from transformers import ByT5Tokenizer

from rankwise import InputError
from rankwise.training.data import tokenizing
from rankwise.training.data.batches import Sequences, permuted
from rankwise.training.data.corpus import open_corpus
from tests.train.texts import TEXT, small_tokenizer

DOCUMENTS = ["The first.\nOf two lines", "Zweite \u2028 größer", TEXT[:20_000]]


def corpus_of(path, tokenizer=None, progress=lambda _: None):
    return open_corpus([path], "text", tokenizer or small_tokenizer(), progress)


def tokens_of(path, tokenizer=None):
    corpus = corpus_of(path, tokenizer)
    return np.fromfile(corpus.file, corpus.dtype).tolist()


@pytest.mark.parametrize("kind", ["bytes", "pieces"])
def test_a_text_file_gets_the_tokens_of_its_whole_text(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(tokenizing, "_PIECE_CHARACTERS", 401)
    monkeypatch.setattr(tokenizing, "_BATCH_CHARACTERS", 2000)
    text = TEXT + "没有空格的文字。" * 300 + "a</s>" * 300 + TEXT.replace(" ", "")
    (tmp_path / "a.txt").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    assert tokens_of(tmp_path / "a.txt", small_tokenizer(kind)) == small_tokenizer(kind).encode(text)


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
    for name in ("a.jsonl", "a.JSONL.gz", "a.parquet"):
        assert tokens_of(tmp_path / name, tokenizer) == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "größer".encode("latin-1"), "not UTF-8"),
        ("a.txt", "text".encode("utf-16-le"), "UTF-16"),
        ("a.txt.gz", gzip.compress(b"text")[:-9], "Cannot read"),
        ("a.csv", b"text\nhello", "JSON Lines or Parquet"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: not JSON"),
        ("a.jsonl", b'{"content": "a"}', r"no field 'text', only \['content'\]"),
        ("a.jsonl", b'{"text": ["a"]}', "not text"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "surrogate"),
        ("a.json", b'[{"text": "a"}]', "one JSON object"),
        ("a.parquet", b"version https://git-lfs", "as Parquet"),
    ],
    ids=range(10),
)
def test_bad_data_names_the_cause_and_leaves_no_tokens(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        corpus_of(tmp_path / name)
    assert not list(tmp_path.rglob("*.tokens"))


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
    corpus = corpus_of(tmp_path / "a.txt")
    alone = Sequences(corpus, 16, rank=0, ranks=1)
    both_epochs = alone.shuffled(0, 2 * alone.count, seed=0)["input_ids"]
    in_file = torch.tensor(tokens_of(tmp_path / "a.txt")[: alone.count * 16]).view(-1, 16).tolist()
    first, second = (epoch.tolist() for epoch in both_epochs.chunk(2))
    assert sorted(first) == sorted(second) == sorted(in_file)
    assert in_file != first != second
    assert alone.shuffled(0, alone.count, seed=1)["input_ids"].tolist() != first
    position = alone.count - 2
    shares = [Sequences(corpus, 16, rank, 3).shuffled(position, 6, seed=0)["input_ids"] for rank in range(3)]
    assert torch.equal(torch.cat(shares), both_epochs[position : position + 6])


def test_held_out_sequences_count_once(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT[:2000], encoding="utf-8")
    shares = [Sequences(corpus_of(tmp_path / "a.txt"), 16, rank, 2) for rank in range(2)]
    batches = [batch for share in shares for batch in share.in_order(share.count * 2 - 2, most_batches=9)]
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == shares[0].count * 16
