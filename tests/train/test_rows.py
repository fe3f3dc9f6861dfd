"""Every kind of row, in every format, from files, folders, globs and the hub."""

import csv
import gzip
import json
import sys
from datetime import date
from pathlib import Path
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest

from rankwise import InputError
from rankwise.data import columnar, readers
from rankwise.data.examples import TOKEN, TRAINED, Examples
from rankwise.data.files import find_files
from rankwise.data.rows import read_records
from tests.train.templates import chat_tokenizer, turns

CHAT = "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nQ\n\nI<|im_end|>\n<|im_start|>assistant\n«A<|im_end|>»\n"
SHAREGPT = [{"from": "system", "value": "S"}, {"from": "human", "value": "Q\n\nI"}, {"from": "gpt", "value": "A"}]
PARTS = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in turns("Q\n\nI", "A", system="S")]


def shown(path, field=None, style="chatml", longest=None):
    """Each example's text, with its trained runs marked; and the counts."""
    tokenizer = chat_tokenizer(style)
    examples, texts = Examples(tokenizer, 300, longest, date.today()), []
    for example in examples.of(read_records([path], field)):
        marks = (("«{}»" if word >= TRAINED else "{}", tokenizer.decode([int(word & TOKEN)])) for word in example)
        texts.append("".join(mark.format(token) for mark, token in marks).replace("»«", ""))
    return texts, +examples.counts


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_arrow(path, table, new=pyarrow.ipc.new_stream, compression=None):
    with new(path, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table)


def test_rows_are_recognised_by_their_fields(tmp_path):
    a, b = chat_tokenizer().encode("ab", add_special_tokens=False)
    cases = [
        ({"messages": turns("Q\n\nI", "A", system="S"), "text": "other"}, CHAT),
        ({"messages": PARTS}, CHAT),
        ({"conversations": SHAREGPT}, CHAT),
        ({"prompt": turns("Q\n\nI", system="S"), "completion": [{"role": "assistant", "content": "A"}]}, CHAT),
        ({"instruction": "Q", "input": "I", "output": "A", "system": "S"}, CHAT),
        ({"prompt": "Q:", "completion": " Q:"}, "<s>Q:« Q:</s>»"),
        ({"text": "a\ud83d"}, "<s>«a\ufffd\ufffd\ufffd</s>»"),  # three bytes
        ({"prompt": "\udc00", "completion": "A"}, "<s>\ufffd\ufffd\ufffd«A</s>»"),
        ({"input_ids": [a, b, a]}, "a«ba»"),
        ({"input_ids": [a, b, a, a], "labels": [a, -100, a, a], "attention_mask": [1, 1, 1, 0]}, "ab«a»"),
    ]
    rows, wanted = zip(*cases, strict=True)
    assert shown(jsonl(tmp_path / "a.jsonl", rows))[0] == list(wanted)
    assert shown(jsonl(tmp_path / "a.jsonl", rows[4:5]), style=None)[0] == ["<s>S\n\nQ\n\nI\n\n«A</s>»"]
    assert shown(jsonl(tmp_path / "a.jsonl", [{"a": [{"b": "T"}]}]), "a.0.b")[0] == ["<s>«T</s>»"]


def test_a_csv_of_one_column_needs_no_quotes_and_a_header_may_have_capitals(tmp_path):
    (tmp_path / "a.csv").write_text('Text \na, b;\tc\n"d"\n')
    assert shown(tmp_path / "a.csv")[0] == ["<s>«a, b;\tc</s>»", "<s>«d</s>»"]


def test_long_texts_are_split_and_other_examples_are_cut_and_counted(tmp_path):
    rows = [{"text": "1234567"}, {"text": "123"}, {"text": ""}, {"messages": turns("a")}]
    rows += [{"prompt": "1", "completion": "2345"}, {"prompt": "1234", "completion": "5"}]
    texts, counts = shown(jsonl(tmp_path / "a.jsonl", rows), longest=4)
    assert texts == ["<s>«123»", "<s>«456»", "<s>«7</s>»", "<s>«123»", "<s>«</s>»", "<s>1«23»"]
    assert counts == dict(examples=6, split=2, cut=3, untrained=3)


def test_every_format_gives_the_same_examples(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "_PART_CHARACTERS", 23)

    def row(arguments):
        calls = [{"type": "function", "function": {"name": "f", "arguments": arguments}}]
        messages = [*turns('say "é",\nplease ] }'), {"role": "assistant", "tool_calls": calls}]
        return {"id": 1.5e3, "messages": messages, "tools": '[{"name": "f"}]'}

    rows = [row({"a": 1}), row({"b": True})] * 3
    lines, table = jsonl(tmp_path / "a.jsonl", rows).read_bytes(), pyarrow.Table.from_pylist(rows)
    (tmp_path / "a.jsonl.zst").write_bytes(pyarrow.compress(lines, "zstd", asbytes=True))
    (tmp_path / "a.json").write_text("\ufeff" + json.dumps(rows, indent=2), newline="\r\n")
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode()))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    write_arrow(tmp_path / "a.arrow", table)
    write_arrow(tmp_path / "a.feather", table, pyarrow.ipc.new_file, "zstd")
    for name, delimiter in (("a.csv", ","), ("b.csv", ";"), ("a.tsv", "\t")):
        with (tmp_path / name).open("w", newline="", encoding="utf-8-sig") as file:
            cells = [[each["id"], json.dumps(each["messages"], indent=1), each["tools"]] for each in rows]
            csv.writer(file, delimiter=delimiter).writerows([list(rows[0]), [], *cells])
    wanted = shown(tmp_path / "a.jsonl", style="qwen3")
    assert '<tool_call>\n{"name": "f", "arguments": {"b": true}}\n</tool_call><|im_end|>»' in wanted[0][1]
    assert '[{"name": "f"}]' in wanted[0][1]
    for path in tmp_path.iterdir():
        assert shown(path, style="qwen3") == wanted, path


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": "a"}, r"its fields are \['question'\]"),
        ({"messages": "hello"}, "not a list of messages"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "role is 'robot'"),
        ({"messages": [{"role": "user"}]}, "content is None"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "Only text"),
        ({"prompt": "a", "completion": None}, "'completion' is null"),
        ({"instruction": "a", "output": 3}, "not text"),
        ({"input_ids": [1, 300]}, "the token 300"),
        ({"input_ids": [1, 2], "labels": [2]}, "2 input_ids and 1 labels"),
        ({"input_ids": [1, 2], "labels": [2, 3]}, "unshifted"),
    ],
)
def test_a_row_that_cannot_be_used_is_named_by_file_and_line(tmp_path, row, message):
    jsonl(tmp_path / "a.jsonl", [{"text": "a"}, row])
    (tmp_path / "a.json").write_text(f'[{{"text": "a"}},\n{json.dumps(row, indent=1)}]')
    for name in ("a.jsonl", "a.json"):
        with pytest.raises(InputError, match=f"{name}, line 2: .*{message}"):
            shown(tmp_path / name)


def test_new_formats_have_the_expansion_limits_too(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "MAX_SMALL_FILE_CHARACTERS", 1 << 20)
    monkeypatch.setattr(readers, "MAX_LINE_CHARACTERS", 1 << 20)
    monkeypatch.setattr(columnar, "_UNPACKED_BYTES", 1 << 20)
    chats = [{"messages": turns("a" * 100_000, "b")}] * 20
    for codec in ("zstd", "lz4"):
        write_arrow(tmp_path / f"{codec}.arrow", pyarrow.Table.from_pylist(chats), compression=codec)
    pyarrow.parquet.write_table(pyarrow.table({"input_ids": [[1] * 500_000]}), tmp_path / "a.parquet")
    contents = {"a.json": json.dumps(chats), "b.json": json.dumps([{"text": "a" * (1 << 23)}]), "a.csv": "\n" * 20_000}
    for name, content in contents.items():
        (tmp_path / f"{name}.zst").write_bytes(pyarrow.compress(content.encode(), "zstd", asbytes=True))
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match=r"expands from" if path.suffix != ".zst" else "expands|longer than"):
            next(read_records([path], None))


def test_folders_globs_and_hub_names_lead_to_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("set/more").mkdir(parents=True)
    for name in ("b.jsonl", "a.csv.gz", "more/c.arrow", "README.md", "state.json", ".hidden.jsonl", "logo.png"):
        Path("set", name).touch()
    assert find_files(Path("set"), "train") == [Path("set/a.csv.gz"), Path("set/b.jsonl"), Path("set/more/c.arrow")]
    assert find_files(Path("**/*.arrow"), "train") == [Path("set/more/c.arrow")]

    def load_dataset(name, config, split):
        return SimpleNamespace(cache_files=[{"filename": f"{name}-{config}-{split}"}])

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert find_files(Path("org/chats"), "train") == [Path("org/chats-None-train")]
    assert find_files(Path("org/chats@en:dev"), "train") == [Path("org/chats-en-dev")]
    for mistyped in ("set/chats", "org/chats.jsonl", "set/*.tsv"):
        with pytest.raises(InputError, match=r"does not exist|No file matches"):
            find_files(Path(mistyped), "train")


def test_a_csv_may_hold_message_lists_and_mix_kinds(tmp_path):
    *prompt, reply = turns("Q\n\nI", "A", system="S")
    rows = [["prompt", "completion", "text"], [json.dumps(prompt), json.dumps([reply]), ""], ["", "", "T"]]
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([*rows, ["[1]", "[2]", ""]])
    assert shown(tmp_path / "a.csv")[0] == [CHAT, "<s>«T</s>»", "<s>[1]«[2]</s>»"]
