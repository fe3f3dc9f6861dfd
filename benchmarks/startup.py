"""Time from the command to its first step at 2 ranks, beside a plain torchrun DDP script.

That covers imports, tokenising with no cache, starting ranks and loading weights. An untimed run comes first, which
downloads the model and compiles the kernels.
"""

import argparse
import compileall
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

import rankwise
from benchmarks.corpora import write_corpus

BATCH, SEQ = 2, 64


def ours(model, data):
    flags = f"--dp 2 --batch {BATCH} --seq {SEQ} --packing stream --steps 1 --device cpu --log /dev/stdout"
    return ["-m", "rankwise", "train", "--model", model, "--data", data, *flags.split()]


def torchrun_ddp(model, data):
    with socket.create_server(("127.0.0.1", 0)) as free:
        flags = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free.getsockname()[1]}"
    return [
        "-m",
        "torch.distributed.run",
        *flags.split(),
        "-m",
        "benchmarks.plain_ddp",
        model,
        data,
        str(BATCH),
        str(SEQ),
    ]


def first_step(arguments):
    """Seconds until the first step begins, and until it ends."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as errors:
        variables = os.environ | {"RANKWISE_TOKENS": cache, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=errors, env=variables
        ) as run:
            steps = [(time.perf_counter() - began, line) for line in run.stdout if line.startswith(b'{"step"')]
        if run.returncode:
            errors.seek(0)
            raise SystemExit(errors.read())
    ended, line = steps[0]
    return ended - json.loads(line)["seconds"], ended


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["distilbert/distilgpt2"], help="hub names or folders")
    parser.add_argument("--megabytes", type=float, default=0.5, help="of text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="leave out the untimed run")
    options = parser.parse_args()
    compileall.compile_dir(Path(rankwise.__file__).parent, quiet=1)  # as pip does when it installs a wheel
    table = Table("model", "contender", "first step begins (s)", "ends (s)", "speed-up, to the end", box=None)
    with tempfile.TemporaryDirectory() as folder:
        data = write_corpus(Path(folder, "a.txt"), options.megabytes)
        for model in options.models:
            if not options.warm:
                first_step(ours(model, data))
            samples = {torchrun_ddp: [], ours: []}
            for _ in range(options.rounds):
                for contender, times in samples.items():
                    times.append(first_step(contender(model, data)))
            medians = {each: list(map(statistics.median, zip(*samples[each], strict=True))) for each in samples}
            for contender, (begins, ends) in medians.items():
                ratio = medians[torchrun_ddp][1] / ends
                table.add_row(model, contender.__name__, f"{begins:.2f}", f"{ends:.2f}", f"{ratio:.2f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
