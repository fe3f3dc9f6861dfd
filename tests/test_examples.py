"""Runs the scripts in examples/ with the environment that torchrun would give them."""

import contextlib
import io
import os
import re
import runpy
import socket
from pathlib import Path

import pytest
import transformers

EXAMPLES = Path(__file__).parents[1] / "examples"


def play(rank, world, _, script, port, folder):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(script), run_name="__main__")
    return output.getvalue()


def losses_of(ranks, name, folder):
    script = EXAMPLES / name
    world = int(re.search(r"--nproc-per-node (\d+)", script.read_text())[1])
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    output = ranks.run(world, play, script, port, folder, backend=None, fresh=True)[0]
    return {int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (\S+)", output)}


@pytest.mark.parametrize("name", ["stock_ddp.py", "own_loop.py", "own_model.py"])
def test_the_loss_falls(ranks, tmp_path, name):
    losses = losses_of(ranks, name, tmp_path)
    assert losses[30] < losses[0] / 2


def test_any_layout_resumes_and_exports(ranks, tmp_path):
    losses = losses_of(ranks, "any_layout.py", tmp_path) | losses_of(ranks, "any_layout.py", tmp_path)
    assert losses[20] < losses[10] < losses[1]
    assert (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "runs/any_layout/model").config.vocab_size == 100
    )
