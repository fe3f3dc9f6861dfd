"""Every command on a CUDA device. A training run must give the losses that one CPU rank gives."""

import json
import multiprocessing
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from rankwise.cli.app import run
from rankwise.cli.train import _on_rank
from rankwise.train.run import saving, stragglers
from rankwise.train.run.loop import Run
from tests.cuda.test_steps import collectives
from tests.experts.mixtures import mixture
from tests.models import assert_same_weights, tiny_model
from tests.train.command import logged, save_model, weights
from tests.train.templates import chat_tokenizer, turns
from tests.train.test_restarts import die, is_first_time
from tests.train.texts import TEXT, small_tokenizer

pytestmark = pytest.mark.gpu

SGD = "--optimizer sgd --lr 0.1 --decay none --warmup 0"
TEXT_RUN, CHAT_RUN = "--model model --data data.txt --seq 16", "--model chat --data chats.jsonl --seq 128"
RUNS = {
    "zero-3": (f"{TEXT_RUN} {SGD} --eval-data data.txt --eval-batches 1", "--dp 2 --zero 3 --recompute"),
    "tp": (f"{TEXT_RUN} {SGD}", "--tp 2"),
    "pp": (f"{TEXT_RUN} {SGD}", "--pp 2"),
    "cp": (f"{CHAT_RUN} {SGD}", "--cp 2"),
    "ep": (f"--model experts --data data.txt --seq 16 {SGD} --router-aux-loss-coef 0.1", "--ep 2 --microbatches 2"),
    "lora-chat": (f"{CHAT_RUN} {SGD} --lora 4 --merge", "--dp 2"),
    "muon": (f"{TEXT_RUN} --optimizer muon", "--dp 2"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, ranks):
    """Ranks come from the pool's fork server, which has not touched CUDA. That saves each one its imports."""
    usual = multiprocessing.get_context
    monkeypatch.setattr(multiprocessing, "get_context", lambda how=None: usual("forkserver" if how == "spawn" else how))
    monkeypatch.setenv("RANKWISE_TOKENS", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    save_model("model", layers=2)
    mixture("mixtral", vocab_size=300).save_pretrained("experts")
    small_tokenizer().save_pretrained("experts")
    tokenizer = chat_tokenizer()
    tiny_model(layers=2, vocab_size=len(tokenizer), max_position_embeddings=128).save_pretrained("chat")
    tokenizer.save_pretrained("chat")
    Path("data.txt").write_text(TEXT[:8000], encoding="utf-8")
    chats = [{"messages": turns(f"Say {number}.", str(number) * (number % 7 + 1))} for number in range(64)]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, chats)))


def train(flags, device="cuda"):
    """Returns each step's loss."""
    assert run(["train", "--device", device, "--batch", "4", "--log", "log", *flags.split()]) == 0
    losses = [line["loss"] for line in logged(Path("log"))]
    os.remove("log")
    return losses


@pytest.mark.parametrize("name", RUNS)
def test_train(name):
    recipe, layout = RUNS[name]
    recipe += " --steps 3 --precision fp32"
    wanted = train(f"{recipe} --dp 1 --out plain", "cpu")
    assert train(f"{recipe} {layout} --verify --out out") == pytest.approx(wanted, rel=1e-3)
    assert_same_weights(weights("out"), weights("plain"), 1e-3)


def counting_rank(setup, attempt, step=Run._step):
    def counted(self):
        with collectives() as calls:
            record = step(self)
        assert record.step < 4 or {place for place, _ in calls} == {"CUDA"}, record.step
        return record

    Run._step, stragglers._WINDOW_SECONDS = counted, 0
    return _on_rank(setup, attempt)


def test_a_runs_later_steps_make_no_host_collective(monkeypatch):
    """The first proves packing, so the fourth is predicted. They span a window of the straggler detector."""
    monkeypatch.setattr("rankwise.cli.train._on_rank", counting_rank)
    assert len(train(f"{TEXT_RUN} --optimizer muon --dp 2 --zero 3 --steps 8")) == 8


def failing_rank(setup, attempt, step=Run._step):
    def fail(self):
        done = self.trainer.steps
        if dist.get_rank() == 1 and done in (1, 3) and is_first_time(f"killed at {done}"):
            die()
        if dist.get_rank() == 1 and done == 5:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self)

    Run._step, saving.Failures.interval = fail, lambda *_: 0
    return _on_rank(setup, attempt)


def test_a_run_restarts_from_a_snapshot_and_one_ranks_sigterm_stops_all_after_that_step(monkeypatch, capfd):
    flags = f"{TEXT_RUN} --steps 7 --precision fp32"
    wanted = train(f"{flags} --dp 1 --out plain", "cpu")
    with monkeypatch.context() as patch:
        patch.setattr("rankwise.cli.train._on_rank", failing_rank)
        command = f"train --device cuda --batch 4 --log log {flags} --dp 2 --zero 3 --out out"
        assert run(command.split()) == 128 + signal.SIGTERM
    assert re.findall(r"Restarting from (.*) \(", capfd.readouterr().err) == ["the beginning", "the snapshot of step 3"]
    assert len(logged(Path("log"))) == 6
    assert train("--resume --out out") == pytest.approx(wanted, rel=1e-3)
    assert_same_weights(weights("out"), weights("plain"), 1e-3)


def test_bf16_run_resumes_at_another_layout_exports_and_generates(capfd):
    flags = f"{TEXT_RUN} {SGD} --precision bf16"
    wanted = train(f"{flags} --dp 1 --steps 3")
    train(f"{flags} --dp 2 --steps 2 --save-every 1 --out out")
    assert train("--resume out --tp 2 --steps 3")[-1] == pytest.approx(wanted[-1], rel=2e-2)
    assert run(["export", "out", "--out", "exported"]) == 0
    capfd.readouterr()
    generate = "generate --model exported --prompt The --max-new-tokens 4"
    assert run(f"{generate} --device cpu".split()) == 0
    wanted = capfd.readouterr().out
    python(f"-m rankwise {generate} --device cuda --tp 2 --precision fp32")
    assert capfd.readouterr().out == wanted


@pytest.mark.parametrize(
    "command",
    [
        f"train {TEXT_RUN} --dp 2 --dry-run",
        "check --ranks 2 --workload decode --steps 2",
        "bench --ranks 2 --collective all_gather --sizes 64K -n 2 -w 1",
    ],
)
def test_other_commands(command):
    assert run([*command.split(), "--device", "cuda"]) == 0


def python(arguments):
    subprocess.run([sys.executable, *arguments.split()], check=True, timeout=170)


def test_spawned_ranks_get_the_launchers_random_weights():
    flags = f"{TEXT_RUN} {SGD} --random-weights --steps 2 --precision fp32"
    wanted = train(f"{flags} --dp 1", "cpu")
    python(f"-m rankwise train {flags} --batch 4 --device cuda --dp 2 --log log")
    assert [line["loss"] for line in logged(Path("log"))] == pytest.approx(wanted, rel=1e-3)


def test_check_under_torchrun():
    """Its ranks meet on a TCPStore, whose client serves one thread at a time."""
    python("-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m rankwise check "
           "--device cuda --workload sweep --steps 1")  # fmt: skip


def test_run_a_script():
    Path("script.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())\n"
        "dist.all_reduce(total := torch.ones(1, device='cuda'))\n"
        "assert total.item() == 2\n"
    )
    python("-m rankwise run --ranks 2 script.py")
