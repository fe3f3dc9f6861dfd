"""Packed rows: their order, their shares, and `rankwise train` on them beside each example alone."""

import json
import random
import shutil
from collections import Counter
from datetime import date
from itertools import pairwise

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from benchmarks.tiny_configs import tiny_model
from rankwise.data import packing
from rankwise.data.batches import Dataset, Sequences, Source
from rankwise.data.corpus import open_examples
from rankwise.data.examples import Examples
from rankwise.distributed.launch import supervisor
from tests.models import assert_same_weights
from tests.train.command import logged, train, weights
from tests.train.templates import chat_tokenizer, labelled, template, turns
from tests.train.test_rows import jsonl
from tests.train.texts import TEXT

SEQ = 64
CHATS = [turns(f"{n}?", TEXT[n : n + n % 11], *(["So?", "Yes"] if n % 3 else [])) for n in range(100, 120)]
FLAGS = "--data chats.jsonl --chat-template chat.jinja --optimizer sgd --lr 0.1 --decay none --warmup 0 --clip 0"
FLAGS += " --precision fp32"


def source(path, tokens, fraction=0.0, weight=0.0):
    """One example for each of `tokens`, which it repeats, of uneven length."""
    generator = random.Random(0)
    jsonl(path, [{"input_ids": [token] * generator.randint(2, 30)} for token in tokens])
    examples = Examples(chat_tokenizer(), 10_000, SEQ, date.today())
    corpus = open_examples([path], None, examples, SEQ, fraction, lambda _: None)
    return Source(corpus, range(corpus.tokens // SEQ), weight)


def examples_in(batch):
    """The token of each example. Asserts that each is whole, and apart from the others."""
    ids, labels, positions = (batch[key].flatten().tolist() for key in ("input_ids", "labels", "position_ids"))
    starts = [index for index, position in enumerate(positions) if position == 0]
    for start, stop in pairwise([*starts, len(ids)]):
        assert positions[start:stop] == list(range(stop - start))
        assert labels[start:stop] == [-100] + [ids[start] or -100] * (stop - start - 1)
    return [ids[start] for start in starts if ids[start]]


@pytest.mark.parametrize(("ranks", "microbatches", "widest"), [(2, 1, None), (3, 2, 999), (2, 1, 150), (4, 3, SEQ)])
def test_a_step_has_the_same_examples_at_every_layout(tmp_path, monkeypatch, ranks, microbatches, widest):
    monkeypatch.setattr(packing, "_WINDOW_EXAMPLES", 200)
    data = Dataset((source(tmp_path / "a.jsonl", range(1, 501)),), SEQ, is_packed=True)
    tokens = data.sources[0].corpus.counts["tokens"]
    assert data.count <= tokens / SEQ + 3
    alone, shares = Sequences(data, 0, 1), [Sequences(data, rank, ranks, microbatches, widest) for rank in range(ranks)]
    position, seen, computed = 0, [], 0
    for step in range(data.steps_until(0, 12, epochs=2)):
        assert position == data.position_after(0, 12, step)
        batches = [share.shuffled(position, 12, seed=0) for share in shares]
        found = sorted(token for batch in batches for token in examples_in(batch))
        assert found == sorted(examples_in(alone.shuffled(position, 12, seed=0)))
        assert all(batch["input_ids"].shape[1] <= (widest or 12 * SEQ) for batch in batches)
        computed += ranks * max(batch["input_ids"].numel() for batch in batches)
        position, seen = data.position_after(position, 12), seen + found
    assert sorted(seen[:500]) == sorted(seen[500:]) == list(range(1, 501))
    assert seen[:500] != seen[500:]
    assert computed < 2 * tokens * (1.1 if widest == SEQ else 1.03)
    held_out = [token for share in shares for batch in share.in_order(12, None) for token in examples_in(batch)]
    assert sorted(held_out) == list(range(1, 501))


def test_best_fit_takes_the_fullest_row_with_room():
    assert packing.best_fit([1, 6, 5, 4, 3], capacity=10) == [[1, 3], [2, 4, 0]]


def test_a_held_out_fraction_is_never_trained_on(tmp_path):
    corpus = source(tmp_path / "a.jsonl", range(1, 201), fraction=0.1).corpus
    rows, held = range(corpus.tokens // SEQ), corpus.counts["held_rows"]
    parts = [Sequences(Dataset((Source(corpus, part),), SEQ, True), 0, 1) for part in (rows[:-held], rows[-held:])]
    training, held_out = ([token for batch in part.in_order(8, None) for token in examples_in(batch)] for part in parts)
    assert sorted(training + held_out) == list(range(1, 201))
    assert sorted((token - 1) // 10 for token in held_out) == list(range(20))


def test_weights_set_the_shares_and_a_corpus_is_used_up_before_it_repeats(tmp_path):
    small, large = source(tmp_path / "a.jsonl", range(1, 21), weight=3), source(tmp_path / "b.jsonl", [99] * 200, 0, 1)
    data = Dataset((small, large), SEQ, is_packed=True)
    drawn = Counter(data.shuffled(position, seed=0) for position in range(2 * data.count))
    small_counts, large_counts = ([count for (each, _), count in drawn.items() if each == side] for side in (0, 1))
    assert sum(small_counts) == pytest.approx(1.5 * data.count, abs=1)
    assert max(small_counts) - min(small_counts) <= 1 == max(large_counts)


@pytest.fixture
def chats(folder):
    chat_tokenizer(None).save_pretrained("model")
    (folder / "chat.jinja").write_text(template("gemma3"))
    return jsonl(folder / "chats.jsonl", [{"messages": messages} for messages in CHATS])


def loss_of_each_alone(model):
    total = count = 0
    for messages in CHATS:
        ids, labels = map(torch.tensor, labelled("gemma3", messages))
        total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        count += int((labels != -100).sum())
    return total / count, count


@pytest.mark.parametrize("layout", ["--dp 2", "--pp 2"])
def test_training_equals_that_on_each_example_alone(folder, chats, layout):
    assert train(f"{FLAGS} {layout} --batch 24 --epochs 2 --eval-data chats.jsonl --out out --log log") == 0
    model, lines = AutoModelForCausalLM.from_pretrained("model"), logged(folder / "log")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch, line in enumerate(lines, start=1):
        loss, count = loss_of_each_alone(model)
        assert (line["epoch"], line["tokens"], line["loss"]) == (epoch, count, pytest.approx(loss.item(), 1e-5))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert len(lines) == 2
    assert lines[-1]["eval_loss"] == pytest.approx(loss_of_each_alone(model)[0].item(), 1e-5)
    assert_same_weights(weights("out"), model.state_dict())
    assert AutoTokenizer.from_pretrained("out").chat_template == template("gemma3")
    assert chat_tokenizer().convert_tokens_to_ids("</turn>") in GenerationConfig.from_pretrained("out").eos_token_id


def test_a_mixed_run_resumes_exactly_and_can_take_more_epochs(folder, chats, capfd):
    mixed = FLAGS.replace("chats.jsonl", "chats.jsonl held.txt --mix 2 1 --eval-fraction 0.2")
    assert train(f"{mixed} --batch 6 --epochs 2 --save-every 4 --out out --log log") == 0
    straight, lines = weights("out"), logged(folder / "log")
    shutil.rmtree(max((folder / "out/checkpoints").iterdir()))
    assert train("--data chats.jsonl held.txt --out out --resume") == 0
    assert_same_weights(weights("out"), straight, tolerance=0)
    assert train("--data chats.jsonl held.txt --out out --resume --epochs 3") == 0
    assert [(len(each), each[-1]["epoch"]) for each in [logged(folder / "log")]] == [(len(lines) * 3 // 2, 3)]
    assert train("--data chats.jsonl held.txt --out out --resume --mix 1 1") == 2
    assert "--mix" in capfd.readouterr().err


def test_a_stream_of_chats_trains_only_the_replies(folder, chats):
    ids, labels = ([each for chat in CHATS for each in labelled("gemma3", chat)[side]] for side in (0, 1))
    rows = len(ids) // SEQ
    assert train(f"{FLAGS} --packing stream --batch {rows} --log log") == 0
    batch = [torch.tensor(each[: rows * SEQ]).view(rows, SEQ) for each in (ids, labels)]
    loss = AutoModelForCausalLM.from_pretrained("model")(batch[0], labels=batch[1]).loss
    assert logged(folder / "log")[0]["loss"] == pytest.approx(loss.item(), 1e-5)


def test_preview_marks_the_trained_tokens_and_starts_no_ranks(folder, chats, capfd, monkeypatch):
    monkeypatch.delattr(supervisor, "supervise")
    (folder / "model/model.safetensors").unlink()
    rows = [turns("[red]\x1b", "Hi"), turns("a"), turns("b", "1" * 99), turns("c", "d")]
    chats.write_text("".join(json.dumps({"messages": each}) + "\n" for each in rows))
    assert train(f"{FLAGS} --preview 2") == 0
    shown = capfd.readouterr().out
    assert "<s><turn>user\n[red]\\x1b</turn>\n<turn>model\n⟦Hi</turn>⟧\n" in shown
    assert shown.count("Example ") == 2
    assert "4 examples: 1 cut at 64 tokens, 1 with nothing to train" in shown


def test_a_held_out_stream_with_no_trained_token_is_refused(folder, chats, capfd):
    jsonl(folder / "held.jsonl", [{"input_ids": [5] * (SEQ + 2), "labels": [-100] * (SEQ + 1) + [5]}])
    assert train(f"{FLAGS} --packing stream --batch 2 --eval-data held.jsonl") == 2
    assert "no loss to measure" in capfd.readouterr().err


def test_a_model_whose_positions_do_not_start_at_0_is_not_packed(folder, chats, capfd):
    tiny_model("roberta", vocab_size=300).save_pretrained("model")
    assert train(FLAGS) == 2
    assert "--packing stream" in capfd.readouterr().err
