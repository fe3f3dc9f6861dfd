"""Measure the activations that each pipeline rank holds at its peak, beside torch's own 1F1B and ZBV.

    python -m benchmarks.pipeline_memory
    python -m benchmarks.pipeline_memory stock-1f1b pp pp-v-half --model distilbert/distilgpt2 --microbatches 8

Every block that torch's allocator hands out during the second step is followed until it is freed. Those that last until
the optimizer runs, such as gradients, are not activations. Temporaries are.
"""

import argparse
from itertools import accumulate

import torch
import torch.distributed as dist
import transformers
from rich.console import Console
from rich.table import Table
from torch.optim.optimizer import register_optimizer_step_pre_hook

from benchmarks.contenders import all_contenders
from benchmarks.workloads import Workload
from rankwise.distributed import launch

_MARK = "the optimizer starts"


def in_order(events):
    for event in events:
        yield event
        yield from in_order(event.children)


def mark(*_):
    with torch.profiler.record_function(_MARK):
        pass


def peak_activations(step, batch):
    """From the profiler, since a dispatch mode would replace our kernels with torch's."""
    with register_optimizer_step_pre_hook(mark), torch.profiler.profile(profile_memory=True) as profile:
        step(batch)
    events = in_order(profile.profiler.kineto_results.experimental_event_tree())
    events = sorted(events, key=lambda event: event.start_time_ns)
    changes, alive = [], {}
    for event in events[: [event.name for event in events].index(_MARK)]:
        if event.name == "[memory]":
            address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
            if size > 0:
                alive[address] = len(changes)
            if size > 0 or alive.pop(address, None) is not None:
                changes.append(size)
    lasting = set(alive.values())
    return max(accumulate(size for serial, size in enumerate(changes) if serial not in lasting))


def measure(name, workload):
    step, batches = all_contenders()[name].prepare(workload), workload.batches()
    step(next(batches))
    peaks = [None] * workload.ranks
    dist.all_gather_object(peaks, peak_activations(step, next(batches)))
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=["stock-1f1b", "stock-zbv", "pp-1f1b", "pp"])
    parser.add_argument("--model", default="llama-42m")
    for name, default in dict(batch=16, seq=64, microbatches=4, ranks=2).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    options = parser.parse_args()
    workload = Workload(options.model, options.batch, options.seq, options.microbatches, options.ranks, "cpu")
    transformers.logging.set_verbosity_error()
    workload.new_model()
    table = Table("contender", "MB on each rank", "most, of the first's", title=str(workload), box=None)
    most = []
    for name in options.contenders:
        backend = "rankwise" if all_contenders()[name].ours else "gloo"
        peaks = launch.run(measure, name, workload, ranks=options.ranks, backend=backend)
        most.append(max(peaks))
        table.add_row(name, ", ".join(f"{peak / 1e6:.1f}" for peak in peaks), f"{most[-1] / most[0]:.2f}")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
