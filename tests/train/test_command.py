import json
import multiprocessing
import os
import signal
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rankwise.cli.app import run
from rankwise.launch import supervisor
from rankwise.training.data.batches import Sequences
from rankwise.training.data.corpus import open_corpus
from rankwise.training.run import sizes
from rankwise.training.run.loop import Run
from tests.models import assert_same_weights, tiny_model, train_in_one_process
from tests.train.texts import TEXT, small_tokenizer

SGD = "--optimizer sgd --lr 0.1 --decay none --batch 12 --seq 16"


def save_model(folder, family="llama", **overrides):
    tiny_model(family, vocab_size=300, **overrides).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sizes, "usable_cores", lambda: 1)
    save_model("model")
    (tmp_path / "data.txt").write_text(TEXT[:8000], encoding="utf-8")
    (tmp_path / "held.txt").write_text(TEXT[8000:8500], encoding="utf-8")
    return tmp_path


def train(flags):
    defaults = [
        word for pair in (("--model", "model"), ("--data", "data.txt")) if pair[0] not in flags for word in pair
    ]
    return run(["train", "--device", "cpu", *defaults, *flags.split()])


def weights(path):
    return AutoModelForCausalLM.from_pretrained(path).state_dict()


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sequences(path):
    return Sequences(open_corpus([path], "text", small_tokenizer(), lambda _: None), 16, rank=0, ranks=1)


def one_process(folder, steps):
    model, data = AutoModelForCausalLM.from_pretrained("model"), sequences(folder / "data.txt")
    batches = [data.shuffled(12 * step, 12, seed=0) for step in range(steps)]
    return model, train_in_one_process(model, batches, partial(torch.optim.SGD, lr=0.1), clip=1.0)


@pytest.mark.parametrize(
    "layout", ["--dp 3 --zero 3 --microbatches 2", "--tp 2 --pp 2 --recompute --verify --audit-every 1 --backend gloo"]
)
def test_training_matches_one_process(folder, capfd, layout):
    assert train(f"{SGD} --steps 3 {layout} --out out --log out/log --trace trace.json --eval-data held.txt") == 0
    model, history = one_process(folder, steps=3)
    assert_same_weights(weights("out"), model.state_dict())
    assert AutoTokenizer.from_pretrained("out").encode(TEXT[:99]) == small_tokenizer().encode(TEXT[:99])
    lines = logged(folder / "out/log")
    assert [line["step"] for line in lines] == [1, 2, 3]
    assert [(line["loss"], line["grad_norm"]) for line in lines] == [pytest.approx(pair, 1e-4) for pair in history]
    held_out = next(sequences(folder / "held.txt").in_order(100, 1))
    assert lines[-1]["eval_loss"] == pytest.approx(model(**held_out).loss.item(), 1e-5)
    assert json.loads((folder / "trace.json").read_text())["traceEvents"]
    shown = capfd.readouterr().out
    assert ("% measured" in shown) == ("Verified" in shown) == ("--pp" in layout)
    assert shown.count("Trained 3 steps") == 1


def test_resume_is_bit_exact_and_logs_each_step_once(folder):
    save_model("model", "gpt2", resid_pdrop=0.1)
    flags = "--dp 2 --zero 1 --seq 16 --steps 4 --save-every 2 --out out --log log"
    assert train(flags) == 0
    straight, losses = {k: v.clone() for k, v in weights("out").items()}, [x["loss"] for x in logged(folder / "log")]
    assert train(f"{flags} --resume out/checkpoints/save-000001") == 0
    assert_same_weights(weights("out"), straight, tolerance=0)
    assert [line["loss"] for line in logged(folder / "log")] == losses


def test_sigterm_saves_and_the_run_resumes_at_another_layout(folder, capfd):
    flags = f"{SGD} --warmup 0 --out out --log log"
    command = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(train(f"{flags} --dp 2 --steps 9999"))
    )
    command.start()
    while command.is_alive() and not ((folder / "log").exists() and (folder / "log").stat().st_size):
        time.sleep(0.005)
    os.kill(command.pid, signal.SIGTERM)
    command.join(60)
    assert command.exitcode == 143
    steps = len(logged(folder / "log")) + 2
    assert train(f"{flags} --steps {steps} --resume --seed 1") == 2
    assert "saved with --seed 0, and this run has 1" in capfd.readouterr().err
    assert train(f"{flags} --steps {steps} --resume --pp 2") == 0
    assert [line["step"] for line in logged(folder / "log")] == list(range(1, steps + 1))
    assert_same_weights(weights("out"), one_process(folder, steps)[0].state_dict())


def test_sigterm_lets_the_export_finish(monkeypatch):
    def export(self, out, export=Run.export):
        os.kill(os.getpid(), signal.SIGTERM)
        export(self, out)

    monkeypatch.setattr(Run, "export", export)
    assert train(f"{SGD} --steps 1 --dp 2 --out out") == 0
    assert weights("out")


def test_overwrite_leaves_no_checkpoint_of_the_earlier_run(folder):
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 0
    (folder / "out/notes.txt").write_text("mine")
    assert train(f"{SGD} --steps 1 --out out --overwrite") == 0
    assert train(f"{SGD} --steps 2 --out out --resume") == 2
    assert (folder / "out/notes.txt").read_text() == "mine"


def train_under_a_launcher(rank, world, _init_method, folder, flags):
    os.chdir(folder)
    ranks = {"OMPI_COMM_WORLD_RANK": rank, "OMPI_COMM_WORLD_SIZE": world, "OMPI_COMM_WORLD_LOCAL_SIZE": world}
    variables = ranks | {"PMIX_SERVER_TMPDIR": folder, "PMIX_NAMESPACE": flags, "RANKWISE_TOKENS": folder / "cache"}
    os.environ.update({name: str(value) for name, value in variables.items()})
    return train(flags.format(rank=rank))


def test_a_launchers_ranks_are_joined_and_must_agree(folder, ranks):
    def statuses(flags):
        return ranks.run(2, train_under_a_launcher, folder, f"{SGD} --steps 2 {flags}", backend=None, fresh=True)

    assert statuses("--seed {rank}") == [2, 2]
    assert statuses("--out out --log log") == [0, 0]
    assert len(logged(folder / "log")) == 2
    assert_same_weights(weights("out"), one_process(folder, steps=2)[0].state_dict())


def test_skipped_steps_are_reported_and_then_stop_the_run(folder, capfd):
    assert train("--dp 2 --seq 16 --steps 9 --optimizer sgd --lr 1e30 --log log") == 1
    shown = capfd.readouterr()
    assert shown.out.count("step 2 was skipped") == shown.err.count("not finite") == 1
    assert [logged(folder / "log")[1][key] for key in ("skipped", "grad_norm")] == [True, None]


def test_spawned_ranks_get_their_own_copy_of_a_random_model(folder, monkeypatch):
    (folder / "model/model.safetensors").unlink()
    assert train("--steps 1") == 2
    flags = f"{SGD} --steps 2 --random-weights"
    assert train(f"{flags} --out forked") == 0
    monkeypatch.setattr(supervisor, "sys", SimpleNamespace(platform="darwin"))
    assert train(f"{flags} --dp 2 --out spawned") == 0
    assert_same_weights(weights("spawned"), weights("forked"))


def test_a_model_that_cannot_be_split_is_refused_from_its_config(folder, capfd):
    (folder / "model/model.safetensors").unlink()
    assert train("--tp 8") == 2
    assert "4 attention heads" in capfd.readouterr().err


def test_dry_run_needs_neither_weights_nor_data(folder, capsys):
    (folder / "model/model.safetensors").unlink()
    assert run(["train", "--model", "model", "--tp", "2", "--dp", "128", "--pp", "2", "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert all(text in shown for text in ("[0..255]", "[256..511]", "activations", "512 sequences"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model ./missing", "missing"),
        ("--data missing.txt", "does not exist"),
        ("--data model", "is a folder"),
        ("--data empty.txt", "is empty"),
        ("--data held.txt --batch 64", "too short"),
        ("--dp 3 --batch 8", "such as 9"),
        ("--dp 2 --batch 8 --microbatches 3", "multiple of 6"),
        ("--dp 0", "positive whole number"),
        ("--dp 1.5", "whole number"),
        ("--seq 65", "Use 64 or less"),
        ("--lr nan", "finite"),
        ("--steps 0", "at least 1"),
        ("--steps 2 --warmup 3", "--warmup 3"),
        ("--zero 4", "--zero"),
        ("--pp 2 --schedule zigzag", "1f1b"),
        ("--save-every 2", "needs --out"),
        ("--out model", "--overwrite"),
        ("--out data.txt/out", "not a folder"),
        ("--out out --resume", "no finished checkpoint"),
        ("--log held.txt", "not empty"),
        ("--log data.txt --overwrite", "--log and --data"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(folder, capfd, flags, message):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*.*") if "cache" not in path.parts}

    (folder / "empty.txt").touch()
    before = files()
    capfd.readouterr()
    assert train(flags) == 2
    shown = capfd.readouterr().err
    assert message in shown
    assert shown.startswith("rankwise: ")
    assert shown.count("rankwise: ") == 1
    assert files() == before
