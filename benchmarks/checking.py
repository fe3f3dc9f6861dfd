"""Collectives verified a second on the decode workload: `rankwise check` beside the plain method.

    python -m benchmarks.checking [--ranks 4] [--backends rankwise gloo]

Both make the same calls in the same processes, in alternating rounds. The plain method regenerates every rank's input
for each call and compares in fp32. It makes no other comparison, and its set-up is free; the checker's time includes
its control group, its tables and its report. Figures are medians over the rounds: collectives a second,
and then one rank's CPU time for each.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise.diagnostics.check.command import run
from rankwise.diagnostics.check.settings import CheckSettings
from rankwise.diagnostics.check.workloads import Workload
from rankwise.diagnostics.collectives import Case
from rankwise.distributed import launch


def all_cases(settings: CheckSettings) -> list[Case]:
    workload = Workload(settings, dist.get_world_size())
    return [case for step in range(settings.steps) for case in workload.step(step)]


def regenerate(case: Case, rank: int, generator: torch.Generator) -> torch.Tensor:
    generator.manual_seed(case.draw * 1024 + rank)
    if case.kind == "int":
        return torch.randint(-8, 9, case.shape, generator=generator, dtype=case.dtype)
    return torch.randn(case.shape, generator=generator).to(case.dtype)  # faster than drawing bfloat16 directly


def check_plainly(settings: CheckSettings) -> int:
    rank, world, generator = dist.get_rank(), dist.get_world_size(), torch.Generator()
    cases = all_cases(settings)
    for case in cases:
        inputs = [regenerate(case, sender, generator) for sender in range(world)]
        if case.collective == "all_reduce":
            wanted = torch.zeros(case.shape)
            for part in inputs:
                wanted += part
            dist.all_reduce(inputs[rank])
            worst = wanted.sub_(inputs[rank]).abs_().max()
            assert worst <= (0 if case.kind == "int" else 0.05 * world)
        else:
            outputs = [torch.empty_like(part) for part in inputs]
            dist.all_gather(outputs, inputs[rank])
            assert all(torch.equal(got.float(), part.float()) for got, part in zip(outputs, inputs, strict=True))
    return len(cases)


def call_unchecked(settings: CheckSettings) -> int:
    """The calls alone: no checker can be faster."""
    world, cases = dist.get_world_size(), all_cases(settings)
    for case in cases:
        tensor = torch.zeros(case.shape, dtype=case.dtype)
        if case.collective == "all_reduce":
            dist.all_reduce(tensor)
        else:
            dist.all_gather([torch.empty_like(tensor) for _ in range(world)], tensor)
    return len(cases)


def check(settings: CheckSettings) -> int:
    report = run(settings, deliver=lambda report: None)
    assert report["verdict"] == "CLEAN"
    return report["collectives"]


def measure(method: Callable[[CheckSettings], int], settings: CheckSettings) -> tuple[float, float]:
    """Collectives a second, and this rank's CPU microseconds for each."""
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    calls = method(settings)
    dist.barrier()
    return calls / (time.perf_counter() - wall), (time.process_time() - cpu) / calls * 1e6


def race(settings: CheckSettings, rounds: int) -> list[list[float]]:
    results = [[measure(method, settings) for method in (check, check_plainly, call_unchecked)] for _ in range(rounds)]
    return [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in zip(*results, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4])
    parser.add_argument("--backends", nargs="+", default=["rankwise"])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| backend | ranks | check | plain | ratio | unchecked | CPU µs: check | plain | unchecked |")
    print("|---" * 9 + "|")
    for backend in options.backends:
        for ranks in options.ranks:
            settings = CheckSettings(backend, workload="decode", steps=options.steps)
            figures = launch.run(race, settings, options.rounds, ranks=ranks, backend=backend)
            (ours, plain, bare), cpu = zip(*figures, strict=True)
            rates = f"{ours:.0f} | {plain:.0f} | {ours / plain:.1f}x | {bare:.0f}"
            print(f"| {backend} | {ranks} | {rates} | {' | '.join(f'{each:.0f}' for each in cpu)} |", flush=True)


if __name__ == "__main__":
    main()
