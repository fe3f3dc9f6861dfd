"""Measure the two headline comparisons, and draw them as the README's chart, docs/images/speed.png."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.collectives import bench
from rankwise.diagnostics.names import size_name

PICTURE = Path(__file__).parents[1] / "docs/images/speed.png"
MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
BACKENDS = {"rankwise": "rankwise", "mpi": "Open MPI", "deepspeed": "DeepSpeed", "gloo": "Gloo"}
TRAINERS = {"trainer3": "rankwise, ZeRO-3", "one-threaded": "one process, 2 threads", "ddp": "DDP", "fsdp2": "FSDP2"}
COLOURS = ["#1f6feb", "#57606a", "#8c959f", "#c4cbd3"]


def all_reduce_bandwidths():
    """GB/s for each size, in the order of BACKENDS."""
    peers = f"--against {','.join(list(BACKENDS)[1:])}"
    times = bench(f"--sizes 8K,64K,512K -n 300 {peers}")["all_reduce"]
    times |= bench(f"--sizes 4M,32M,128M -w 2 -n 15 {peers}")["all_reduce"]
    return {size_name(size): [size / time / 1e3 for _, time in contenders] for size, contenders in times.items()}


def training_rates():
    """Tokens a second for each model, in the order of TRAINERS."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        arguments = [*TRAINERS, "--model", *MODELS, "--batch", "4", "--seq", "64", "--json", results]
        subprocess.run([sys.executable, "-m", "benchmarks.training", *arguments], check=True)
        runs = json.loads(results.read_text())
    return {
        run["workload"]["model"].split("/")[1]: [
            4 * 64 / statistics.median(run["results"][name]["seconds"]) for name in TRAINERS
        ]
        for run in runs
    }


def draw_bars(axes, figures, labels, title, unit, digits):
    width = 0.84 / len(labels)
    for index, (label, colour) in enumerate(zip(labels, COLOURS, strict=True)):
        places = [group + (index - (len(labels) - 1) / 2) * width for group in range(len(figures))]
        bars = axes.bar(places, [values[index] for values in figures.values()], width, label=label, color=colour)
        axes.bar_label(bars, fmt=f"%.{digits}f", fontsize=7, padding=1)
    axes.set_xticks(range(len(figures)), figures)
    axes.set(title=title, ylabel=f"{unit} (more is better)")
    axes.margins(y=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8, ncols=2, loc="upper right")


def main():
    bandwidths, rates = all_reduce_bandwidths(), training_rates()
    print(json.dumps({"GB/s": bandwidths, "tokens/s": rates}))
    figure = Figure(figsize=(11, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    draw_bars(left, bandwidths, BACKENDS.values(), "All-reduce of ordinary fp32 tensors, 2 ranks", "GB/s", digits=1)
    draw_bars(right, rates, TRAINERS.values(), "Training on 2 cores, 256 tokens a step", "tokens a second", digits=0)
    figure.savefig(PICTURE, dpi=120)


if __name__ == "__main__":
    main()
