"""The commands, started on two hosts as a user would start them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import rankwise as rw
from tests.internode.namespaces import ADDRESSES
from tests.models import assert_same_weights
from tests.train.test_command import SGD, one_process, save_model, weights
from tests.train.texts import TEXT

MASTER = {"MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}


def run_all(commands):
    """Each command's output, once all have succeeded."""
    environment = {**os.environ, "PYTHONPATH": str(Path(rw.__file__).parents[1])}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    started = [subprocess.Popen(command, env=environment, **pipes) for command in commands]
    outputs = [process.communicate(timeout=150)[0] for process in started]
    assert [process.returncode for process in started] == [0] * len(started), "\n".join(outputs)
    return outputs


@pytest.mark.slow
def test_training_under_torchrun_matches_one_process(hosts, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANKWISE_TOKENS", str(tmp_path / "cache"))
    save_model("model")
    Path("data.txt").write_text(TEXT[:8000], encoding="utf-8")
    torchrun = f"-m torch.distributed.run --nnodes 2 --nproc-per-node 2 --master-addr {ADDRESSES[0]} --node-rank"
    train = f"-m rankwise train --device cpu --model model --data data.txt {SGD} --steps 3 --dp 4 --zero 2 --out out"
    run_all([hosts.command(host, sys.executable, *f"{torchrun} {host} {train}".split()) for host in (0, 1)])
    assert_same_weights(weights("out"), one_process(tmp_path, steps=3)[0].state_dict())


def test_check_joins_ranks_that_were_started_by_hand(hosts, tmp_path):
    check = f"-m rankwise check --device cpu --steps 1 --max-size 4K --dtype bf16,int32 --json {tmp_path / 'report'}"
    variables = [f"{name}={value}" for name, value in {**MASTER, "WORLD_SIZE": 3}.items()]
    outputs = run_all(
        hosts.command(host, f"RANK={rank}", *variables, sys.executable, *check.split())
        for rank, host in enumerate((0, 0, 1))
    )
    assert json.loads((tmp_path / "report").read_text())["verdict"] == "CLEAN"
    assert "shared memory + gloo" in outputs[0]
