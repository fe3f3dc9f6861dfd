import json
import multiprocessing
import os
import signal
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoTokenizer, BartConfig, BartForCausalLM

from rankwise import Layout
from rankwise.cli.app import run
from rankwise.distributed.launch import supervisor
from rankwise.train.memory import estimate
from rankwise.train.run.optimizer import build_optimizer
from rankwise.train.run.options import Options
from rankwise.train.run.outputs import locked
from rankwise.train.settings import Settings
from rankwise.train.trainer import Trainer
from tests.models import assert_same_weights, tiny_model
from tests.train.command import SGD, files_in, logged, one_process, save_model, sequences, train, weights
from tests.train.texts import TEXT, small_tokenizer

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    "layout",
    ["--dp 3 --zero 3 --microbatches 2", "--tp 2 --pp 2 --recompute --verify --audit-every 1 --backend gloo", "--cp 2"],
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
    def export(self, out, export=Trainer.export, **how):
        os.kill(os.getpid(), signal.SIGTERM)
        export(self, out, **how)

    monkeypatch.setattr(Trainer, "export", export)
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
    with locked(folder / "out"):
        assert statuses("--out out") == [2, 2]
    assert statuses("--out out --log log --resume") == [0, 0]
    assert len(logged(folder / "log")) == 2
    assert_same_weights(weights("out"), one_process(folder, steps=2)[0].state_dict())


def test_skipped_steps_are_reported_and_then_stop_the_run(folder, capfd):
    assert train("--dp 2 --seq 16 --steps 9 --optimizer sgd --lr 1e30 --log log") == 1
    shown = capfd.readouterr()
    assert shown.out.count("step 2 was skipped") == shown.err.count("not finite") == 1
    assert [logged(folder / "log")[1][key] for key in ("skipped", "grad_norm")] == [True, None]


@pytest.mark.parametrize(("family", "layout"), [("gpt2", "--dp 2 --zero 3"), ("llama", "--pp 2")])
def test_weight_decay_leaves_norms_and_biases_alone(folder, family, layout):
    def optimizer(parameters):
        parameters = list(parameters)
        groups = [{"params": [each for each in parameters if each.ndim == ndim]} for ndim in (1, 2)]
        return torch.optim.SGD([groups[0], groups[1] | {"weight_decay": 0.5}], lr=0.1)

    save_model("model", family)
    assert train(f"{SGD} --steps 2 --weight-decay 0.5 {layout} --out out") == 0
    assert_same_weights(weights("out"), one_process(folder, 2, optimizer)[0].state_dict())


def test_weight_decay_leaves_norms_and_biases_alone_that_are_matrices():
    model = torch.nn.ModuleDict({"linear": torch.nn.Linear(2, 2), "norm": torch.nn.LayerNorm((2, 2))})
    model.down_proj_bias = torch.nn.Parameter(torch.zeros(2, 2))
    decayed, _ = build_optimizer(Options(), model, list(model.parameters())).param_groups
    assert [id(each) for each in decayed["params"]] == [id(model["linear"].weight)]


def test_a_model_that_does_not_shift_its_labels_learns_the_next_token(folder):
    shape = dict(d_model=16, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=16, dropout=0)
    model = BartForCausalLM(BartConfig(vocab_size=300, max_position_embeddings=16, init_std=0.5, **shape))
    model.save_pretrained("model")
    assert (
        train("--packing stream --batch 12 --seq 16 --steps 1 --lr 0 --precision fp32 --log log --eval-data held.txt")
        == 0
    )
    (line,) = logged(folder / "log")
    trained = sequences(folder / "data.txt").shuffled(0, 12, seed=0)["input_ids"]
    held_out = sequences(folder / "held.txt")
    for key, ids in (("loss", trained), ("eval_loss", next(held_out.in_order(held_out.count, 1))["input_ids"])):
        loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
        assert line[key] == pytest.approx(loss.item(), 1e-5)


def test_export_dtype_rounds_the_exported_weights(folder):
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 0
    exact = load_file("out/model.safetensors")
    rounded = {name: tensor.bfloat16() for name, tensor in exact.items()}
    assert {tensor.dtype for tensor in exact.values()} == {torch.float32}
    assert train("--out out --resume --export-dtype bf16") == 0
    torch.testing.assert_close(load_file("out/model.safetensors"), rounded, rtol=0, atol=0)


def test_dry_run_answers_for_the_largest_batch(capsys):
    assert run(["train", "--model", "model", "--batch", str(1 << 24), "--dry-run"]) == 0
    assert "16,777,216 sequences" in capsys.readouterr().out


@pytest.mark.slow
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


def test_dry_run_divides_activations_by_cp(folder):
    def activations(cp):
        model = tiny_model(layers=8).to("meta")
        return estimate(model, Layout(cp=cp), Settings(), sequences=1, length=64)[0].activations

    assert activations(4) == pytest.approx(activations(1) / 4, rel=0.02)
    assert run(["train", "--model", "model", "--cp", "2", "--pp", "2", "--dry-run"]) == 0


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
        ("--data held.txt --batch 64 --packing stream", "too short"),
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
        ("--out out --resume model", "no finished checkpoint"),
        ("--out model --resume", "--overwrite"),
        ("--dry-run --pp 100000", "at most 1,024"),
        ("--dry-run --pp 300", "Use pp of 4 or less"),
        ("--dry-run --batch 1000000000000", "at most 16,777,216"),
        ("--pp 12 --out new/out", "Use pp of 4 or less"),
        ("--dp 100000", "Cannot start 100000 ranks"),
        ("--batch 16000000 --seq 64 --microbatches 1", "needs at least"),
        ("--log held.txt", "not empty"),
        ("--log data.txt --overwrite", "--log and --data"),
    ],
)
def test_bad_input_is_one_message_and_changes_nothing(folder, capfd, monkeypatch, flags, message):
    monkeypatch.delattr(supervisor, "supervise")  # No rank may start.
    (folder / "empty.txt").touch()
    before = files_in(folder)
    capfd.readouterr()
    assert train(flags) == 2
    shown = capfd.readouterr().err
    assert message in shown
    assert shown.startswith("rankwise: ")
    assert shown.count("rankwise: ") == 1
    assert files_in(folder) == before
    assert not (folder / "new").exists()
