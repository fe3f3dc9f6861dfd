"""What a killed rank costs `rankwise train` on distilgpt2, with 4 sequences of 128 tokens a step.

    python -m benchmarks.restarts recovery [--layouts "--dp 2" ...]    # about 25 s a layout
    python -m benchmarks.restarts speed [--period 60] [--kills 4] [--save-every N]    # a period a kill, and one more

`recovery` is the time from SIGKILL to the start of the next step, from a save, and to its end. `speed` runs for
`--kills` periods with one kill in the middle of each, and then leaves the same run alone for one period. It compares
the steps that each gained in a period, counted from the end of its first. Only the run that is killed gets
`--save-every`. Without it, the first kill finds no save, and so costs all that was done. The last column goes by the
killed run's own median step, so a machine whose speed drifts between the runs does not move it.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path

import psutil

LAYOUTS = ["--dp 2", "--dp 2 --zero 1", "--tp 2", "--pp 2"]


class Training:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder

    def records(self):
        log = self.folder / "log"
        return list(map(json.loads, log.read_text().split("\n")[:-1])) if log.exists() else []

    def last_record(self):
        return (self.records() or [None])[-1]

    def steps_done(self):
        """With the part of the step under way, as the last one's time suggests."""
        record, since = self.until(self.last_record), time.time() - (self.folder / "log").stat().st_mtime
        return record["step"] + min(since / record["seconds"], 1)

    def until(self, condition):
        while not (found := condition()):
            if self.process.poll() is not None:
                sys.exit(f"The run ended:\n{(self.folder / 'said').read_text()}")
            time.sleep(0.01)
        return found

    def kill_a_rank(self):
        """Returns the record of the first step that the new ranks finish."""
        restarts = self.restarts()
        psutil.Process(self.process.pid).children()[-1].kill()
        self.until(lambda: self.restarts() > restarts)
        before = self.last_record()
        return self.until(lambda: (record := self.last_record()) != before and record)

    def restarts(self):
        return (self.folder / "said").read_text().count("Restarting")


@contextmanager
def training(model, flags):
    with tempfile.TemporaryDirectory() as name, open(Path(name, "said"), "w") as said:
        folder = Path(name)
        (folder / "data.txt").write_text(Path(argparse.__file__).read_text())
        words = f"-m rankwise train --device cpu --model {model} --steps 100000 --max-restarts 1000 {flags}"
        words += " --batch 4 --seq 128"
        paths = ["--data", folder / "data.txt", "--out", folder / "out", "--log", folder / "log"]
        with subprocess.Popen([sys.executable, *words.split(), *paths], stdout=said, stderr=said) as process:
            try:
                yield Training(process, folder)
            finally:
                ranks = psutil.Process(process.pid).children() if process.poll() is None else []
                process.kill()
                psutil.wait_procs(ranks, timeout=2)


def recovery(arguments):
    print("seconds from the kill to the start of a step, and to its end")
    for layout in arguments.layouts:
        with training(arguments.model, f"{layout} --save-every 2") as run:
            run.until(lambda run=run: any(run.folder.glob("out/checkpoints/save-*")))
            killed = time.monotonic()
            record = run.kill_a_rank()
            seconds = time.monotonic() - killed
        print(f"  {layout:20}{seconds - record['seconds']:6.2f}{seconds:6.2f}", flush=True)


def speed(arguments):
    def steps_by_period(flags, kills):
        with training(arguments.model, f"{arguments.layouts[0]} {flags}") as run:
            run.until(run.last_record)
            began, reached = time.monotonic(), [1]
            for period in range(max(kills, 1)):
                if kills:
                    time.sleep(max(began + (period + 0.5) * arguments.period - time.monotonic(), 0))
                    run.kill_a_rank()
                time.sleep(max(began + (period + 1) * arguments.period - time.monotonic(), 0))
                reached.append(run.steps_done())
            seconds = statistics.median(record["seconds"] for record in run.records())
        return [after - before for before, after in pairwise(reached)], seconds

    saves = f"--save-every {arguments.save_every}" if arguments.save_every else ""
    killed, seconds = steps_by_period(saves, arguments.kills)
    (calm,), _ = steps_by_period("", 0)
    if calm < 1:
        sys.exit("No step ended in that time. Raise --period.")
    print(f"| {arguments.period:g} s | Steps | Of an undisturbed run's {calm:.1f} | Time in steps that were kept |")
    print("|---|---|---|---|")
    rows = {f"with kill {number}": steps for number, steps in enumerate(killed, 1)} | {"mean": statistics.mean(killed)}
    for label, steps in rows.items():
        print(f"| {label} | {steps:.1f} | {steps / calm:.0%} | {steps * seconds / arguments.period:.0%} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["recovery", "speed"])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--layouts", nargs="+", default=LAYOUTS)
    parser.add_argument("--period", type=float, default=60)
    parser.add_argument("--kills", type=int, default=4)
    parser.add_argument("--save-every", type=int)
    arguments = parser.parse_args()
    {"recovery": recovery, "speed": speed}[arguments.mode](arguments)


if __name__ == "__main__":
    main()
