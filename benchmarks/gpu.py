"""The speed targets for ranks that share one GPU, each beside what this machine gives.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --device cpu    # a rehearsal at toy sizes, whose figures mean nothing

It needs no network: the models have random weights. With several GPUs it uses the first.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import transformers
from rich.console import Console
from rich.table import Table

from benchmarks.training import preload, time_steps
from benchmarks.workloads import Workload

# Sizes to gather; then width, layers and sequence length for the ZeRO-3 model and for the one-rank model.
_SCALES = {"cuda": ("64M,256M", (1024, 6, 512), (2048, 12, 1024)), "cpu": ("64K", (64, 2, 16), (64, 2, 16))}
_BATCH = 8


def all_gather(device, ranks, folder):
    report = Path(folder, "bench.json")
    flags = f"--device {device} --ranks {ranks} --collective all_gather --sizes {_SCALES[device][0]} -n 5 -w 1"
    command = [sys.executable, "-m", "rankwise", "bench", *flags.split(), "--against", "gloo", "--json", report]
    subprocess.run(command, check=True)
    return min(row["ratio"] for row in json.loads(report.read_text())["rows"] if row["contender"] == "gloo")


def step(peer, ours, device, ranks, shape, folder):
    width, layers, seq = shape
    with tempfile.TemporaryDirectory(dir=folder) as own:
        sizes = dict(hidden_size=width, intermediate_size=4 * width, num_attention_heads=max(width // 128, 1))
        transformers.LlamaConfig(vocab_size=16 * width, num_hidden_layers=layers, **sizes).save_pretrained(own)
        workload = Workload(own, _BATCH, seq, 1, ranks, device)
        preload([peer, ours], [workload])
        results = time_steps([peer, ours], workload, own, SimpleNamespace(tune_malloc=True, warmup=2, steps=7))
    theirs, own_seconds = (statistics.median(results[name]["seconds"]) for name in (peer, ours))
    print(f"{ranks} ranks: {peer} {theirs:.4f} s a step, {ours} {own_seconds:.4f} s", flush=True)
    return theirs / own_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=list(_SCALES), default="cuda")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    options = parser.parse_args()
    device, (_, sharded, single) = options.device, _SCALES[options.device]
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]

    table = Table("measurement", "speed-up", "target", "", box=None)

    def add(name, speed_up, target):
        table.add_row(name, f"{speed_up:.2f}x", f"{target:g}x", "met" if speed_up >= target else "missed")

    with tempfile.TemporaryDirectory() as folder:
        for ranks in options.ranks:
            add(f"all-gather over Gloo's, {ranks} ranks", all_gather(device, ranks, folder), 10)
            speed_up = step("fsdp2-bf16", "zero3-bf16", device, ranks, sharded, folder)
            add(f"ZeRO-3 step over FSDP2 on Gloo, {ranks} ranks", speed_up, 2)
        speed_up = step("one-bf16", "trainer-one-bf16", device, 1, single, folder)
        add("bf16 step over plain PyTorch, 1 rank", speed_up, 0.97)
    Console().print(table)


if __name__ == "__main__":
    main()
