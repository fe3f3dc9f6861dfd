"""Time a training step of any rankwise layout beside its peers, or measure the host's memory.

    python -m benchmarks.training ddp zero1 trainer1 --batch 2 16
    python -m benchmarks.training fsdp2 zero3 --memory --model llama-42m distilbert/distilgpt2

Each contender has its own ranks, with one thread each, and they take steps in turn on the same batches. Ratios are to
the first contender. `NAME/mkl` runs one of ours with torch's default CPU matmul, which the peers use.
`NAME/rankwise` runs a peer on our backend instead of Gloo, with nothing else changed.
"""

import argparse
import gc
import json
import statistics
import tempfile
import timeit
import warnings
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib import import_module
from itertools import product
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

from benchmarks.contenders import all_contenders, find_contender
from benchmarks.teams import Team
from benchmarks.workloads import LLAMAS, MIXTURES, Workload
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.ops.gemm import load_gemm

DEFAULT_CONTENDERS = ["ddp", "fsdp2-kept", "zero1", "zero3", "trainer3"]


def time_steps(names, workload, folder, options):
    if workload.device == "cpu":
        workload.new_model()
    with ExitStack() as stack:
        teams = [stack.enter_context(closing(Team(name, workload, folder, options.tune_malloc))) for name in names]
        seconds = {team: [] for team in teams}
        for _ in range(1 + options.warmup + options.steps):
            for team in teams:
                seconds[team].append(team.advance())
    return {team.name: {"seconds": times[-options.steps :], "loss": team.loss} for team, times in seconds.items()}


def measure_memory(name, workload, folder, options):
    """The highest PSS seen during steps, above that of the same ranks before they built a model."""
    with closing(Team(name, workload, folder, tune_malloc=False)) as team:
        bare, samples = team.pss(), []
        team.advance()
        for _ in range(options.warmup + options.steps):
            team.advance(while_waiting=lambda: samples.append(team.pss()))
        return {"megabytes": [(max([*samples, team.pss()]) - bare) / 1e6], "loss": team.loss}


def one_core_rate():
    """The FLOP/s of torch's own fp32 product on a large square matrix."""
    matrix = torch.ones(1536, 1536)
    out = torch.empty_like(matrix)
    return 2 * len(matrix) ** 3 / min(timeit.repeat(lambda: torch.mm(matrix, matrix, out=out), number=1, repeat=3))


def show(workload, results, unit):
    is_timing = unit == "seconds"
    ratio = "speed-up" if is_timing else "of the first's"
    table = Table("contender", f"{unit} (median)", "least", "most", ratio, "last loss", title=str(workload), box=None)
    first = statistics.median(next(iter(results.values()))[unit])
    for name, result in results.items():
        values, median = result[unit], statistics.median(result[unit])
        figures = median, min(values), max(values), first / median if is_timing else median / first
        table.add_row(name, *(f"{figure:.4g}" for figure in (*figures, result["loss"])))
    if is_timing and workload.device == "cpu":
        rate = one_core_rate()
        least = workload.matmul_flops() / workload.ranks / rate
        table.caption = f"At torch.mm's {rate / 1e9:.0f} GFLOP/s a core, the matmuls alone take {least:.4g} s."
    Console(width=120).print(table)


def parse_arguments():
    known = list(all_contenders())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=DEFAULT_CONTENDERS, help=", ".join(known))
    parser.add_argument(
        "--model", nargs="+", default=["llama-42m"], help=f"{', '.join(LLAMAS | MIXTURES)}, or a hub name"
    )
    parser.add_argument("--batch", nargs="+", type=int, default=[2], help="sequences over all ranks; default: 2")
    for name, default in dict(seq=64, microbatches=4, ranks=2, steps=5, warmup=2).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--memory", action="store_true", help="measure PSS, one contender at a time")
    parser.add_argument("--default-malloc", dest="tune_malloc", action="store_false", help="as under torchrun")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    options = parser.parse_args()
    for name in options.contenders:
        try:
            find_contender(name)
        except KeyError:
            parser.error(f"unknown contender {name}; choose from {', '.join(known)}")
    return options


def preload(names, workloads):
    """Import once what every rank would, and keep the collector from copying those pages in each."""
    for name in names:
        for module in find_contender(name).imports:
            import_module(module)
    for workload in workloads:
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(workload.config())]
    torch.optim.SGD([torch.zeros(1)])
    load_kernels()
    load_gemm()
    gc.freeze()


def main():
    options = parse_arguments()
    rest = options.seq, options.microbatches, options.ranks, options.device
    workloads = [Workload(model, batch, *rest) for model, batch in product(options.model, options.batch)]
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # ranks are forked from this process
    preload(options.contenders, workloads)
    runs = []
    for workload in workloads:
        with tempfile.TemporaryDirectory() as folder:
            if options.memory:
                results = {name: measure_memory(name, workload, folder, options) for name in options.contenders}
            else:
                results = time_steps(options.contenders, workload, folder, options)
        show(workload, results, "megabytes" if options.memory else "seconds")
        runs.append({"workload": asdict(workload), "results": results})
        if options.json:
            options.json.write_text(json.dumps(runs, indent=1))


if __name__ == "__main__":
    main()
