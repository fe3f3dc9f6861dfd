"""Kills ranks of `rankwise train` at seeded random moments, and compares the bits with an undisturbed run's.

python -m tests.train.kills [SEED]      # `make kills`: at least 50 kills over five layouts, with dropout
"""

import contextlib
import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import transformers

from tests.models import assert_same_weights
from tests.train.command import logged, save_model, train, weights
from tests.train.texts import TEXT

STEPS = 12
LAYOUTS = [
    "--dp 2 --zero 3",
    "--tp 2",
    "--pp 2 --schedule auto",
    "--dp 2 --pp 2 --zero 1 --schedule zb-v",
    "--tp 2 --dp 2 --zero 2 --microbatches 2 --recompute --precision bf16",
]


def save_model_with_dropout():
    # Untied: the gradient of a weight that two stages share is summed in the order that auto happens to choose.
    save_model("model", "gpt2", layers=3, resid_pdrop=0.1, attn_pdrop=0.1, tied=False)


def command(layout, out):
    return f"--seq 16 --batch 8 --steps {STEPS} --lr 0.01 {layout} --out {out} --log {out}.log --max-restarts 9"


def train_with_kills(flags, out, moments, chance):
    """Returns the moments at which a rank was killed and the run restarted. `chance` is a `random.Random`."""

    def child():
        with open(f"{out}.said", "w", buffering=1) as sys.stdout:
            sys.stderr = sys.stdout
            os._exit(train(command(flags, out)))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    launcher, log, hit = psutil.Process(process.pid), Path(f"{out}.log"), []

    def steps():
        return log.read_bytes().count(b"\n") if log.exists() else 0

    def ranks():
        return sorted(launcher.children(), key=lambda rank: rank.pid)

    def has_restarted():
        return Path(f"{out}.said").read_text().count("Restarting") > len(hit)

    def until(condition):
        while process.is_alive() and not condition():
            time.sleep(0.001)

    early, late = chance.randrange(1, STEPS // 3), chance.randrange(STEPS // 2, STEPS - 3)
    # For each moment, how to see it begin, and the most seconds to wait after that.
    triggers = {
        "start": (lambda: True, 0.1),
        "step": (lambda: steps() >= early, 0.02),
        "save": (lambda: steps() >= late and any(Path(out).glob("checkpoints/.unfinished-*")), 0.01),
        "restart": (lambda: True, 0.1),
        "export": (Path(out, ".unfinished-export").exists, 0.02),
    }
    try:
        # The ranks take turns, since a run gives up on one that dies twice at the same step.
        for turn, moment in enumerate(moments, chance.randrange(4)):
            has_begun, seconds = triggers[moment]
            with contextlib.suppress(psutil.NoSuchProcess, IndexError):  # The run ended first.
                until(ranks)
                until(has_begun)
                time.sleep(chance.uniform(0, seconds))
                alive = ranks()
                alive[turn % max(len(alive), 1)].kill()
                until(has_restarted)
                hit.extend([moment] * has_restarted())
        process.join(120)
    finally:
        process.kill()
    assert process.exitcode == 0, Path(f"{out}.said").read_text()
    return hit


def assert_same_run(out, undisturbed):
    assert_same_weights(weights(out), weights(undisturbed), tolerance=0)
    ours, theirs = (
        [(line["step"], line["loss"], line["grad_norm"]) for line in logged(Path(f"{name}.log"))]
        for name in (out, undisturbed)
    )
    assert ours == theirs and len(ours) == STEPS


def main(seed):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    chance, kills = random.Random(seed), Counter()
    os.environ["RANKWISE_TOKENS"] = os.path.abspath("cache")
    save_model_with_dropout()
    Path("data.txt").write_text(TEXT[:8000], encoding="utf-8")
    for number, layout in enumerate(LAYOUTS):
        with open(f"calm-{number}.said", "w") as said, contextlib.redirect_stdout(said):
            assert train(command(layout, f"calm-{number}")) == 0
        while kills.total() < 10 * (number + 1):
            out, saves = f"run-{kills.total()}-{chance.getrandbits(16)}", f"--save-every {chance.randint(1, 3)}"
            hit = train_with_kills(f"{layout} {saves}", out, ["start", "step", "save", "restart", "export"], chance)
            assert_same_run(out, f"calm-{number}")
            kills.update(hit)
            places = ", ".join(re.findall(r"Restarting from the (\w+)", Path(f"{out}.said").read_text()))
            print(f"{layout} {saves}: the same bits after kills at {', '.join(hit)} (from {places})", flush=True)
    print(f"{kills.total()} kills: {dict(kills)}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        main(int(sys.argv[1]) if sys.argv[1:] else 0)
