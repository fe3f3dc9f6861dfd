"""Time the commands that should answer at once, from the start of the process to its exit."""

import compileall
import statistics
import subprocess
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

import rankwise

COMMANDS = (
    "--help",
    "train --help",
    "layout model.h=2 model.w=2 data=2 --ranks-per-host 4",
    "layout tp=8 dp=-1 pp=16 --ranks 13056 --ranks-per-host 8",
    "layout tp=8 dp=-1 pp=16 --ranks 131072 --ranks-per-host 8",
    "schedule 1f1b",
    "schedule zb-v --ranks 8 --microbatches 32",
)
ROUNDS = 5


def seconds(arguments):
    began = time.perf_counter()
    subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    compileall.compile_dir(Path(rankwise.__file__).parent, quiet=1)  # as pip does when it installs a wheel
    runs = {"python, doing nothing": ["-c", ""]} | {f"rankwise {c}": ["-m", "rankwise", *c.split()] for c in COMMANDS}
    rounds = [[seconds(arguments) for arguments in runs.values()] for _ in range(ROUNDS)]
    table = Table("command", "seconds (median)", "most", box=None)
    for name, times in zip(runs, zip(*rounds, strict=True), strict=True):
        table.add_row(name, f"{statistics.median(times):.3f}", f"{max(times):.3f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
