"""Collectives verified a second on the decode workload: `rankwise check` beside the plain method.

    python -m benchmarks.checking [--ranks 4] [--backends rankwise gloo]

Both make the same calls in the same processes, in alternating rounds. The plain method regenerates every rank's input
for each call and compares in fp32. It makes no other comparison, and its set-up is free; the checker's time includes
its control group, its tables and its report. Rates are medians over the rounds.
"""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from rankwise import launch
from rankwise.probe.check.run import run
from rankwise.probe.check.settings import Settings
from rankwise.probe.check.workloads import Workload
from rankwise.probe.collectives import Case


def regenerate(case: Case, rank: int, generator: torch.Generator) -> torch.Tensor:
    generator.manual_seed(case.draw * 1024 + rank)
    if case.kind == "int":
        return torch.randint(-8, 9, case.shape, generator=generator, dtype=case.dtype)
    return torch.randn(case.shape, generator=generator).to(case.dtype)  # faster than drawing bfloat16 directly


def check_plainly(settings: Settings) -> int:
    rank, world, generator = dist.get_rank(), dist.get_world_size(), torch.Generator()
    workload = Workload(settings, world)
    cases = [case for step in range(settings.steps) for case in workload.step(step)]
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


def check(settings: Settings) -> int:
    report = run(settings, deliver=lambda report: None)
    assert report["verdict"] == "CLEAN"
    return report["collectives"]


def measure(method: Callable[[Settings], int], settings: Settings) -> tuple[float, float]:
    """Collectives a second, and this rank's CPU microseconds for each."""
    dist.barrier()
    wall, cpu = time.perf_counter(), time.process_time()
    calls = method(settings)
    dist.barrier()
    return calls / (time.perf_counter() - wall), (time.process_time() - cpu) / calls * 1e6


def race(settings: Settings, rounds: int) -> list[list[float]]:
    results = [[measure(method, settings) for method in (check, check_plainly)] for _ in range(rounds)]
    return [[statistics.median(column) for column in zip(*runs, strict=True)] for runs in zip(*results, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[4])
    parser.add_argument("--backends", nargs="+", default=["rankwise"])
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(
        "| backend | ranks | check, a second | plain, a second | ratio | check, CPU µs a call | plain, CPU µs a call |"
    )
    print("|---|---|---|---|---|---|---|")
    for backend in options.backends:
        for ranks in options.ranks:
            settings = Settings(backend, workload="decode", steps=options.steps)
            ours, plain = launch.run(race, settings, options.rounds, ranks=ranks, backend=backend)
            rates = f"{ours[0]:.0f} | {plain[0]:.0f} | {ours[0] / plain[0]:.1f}x"
            print(f"| {backend} | {ranks} | {rates} | {ours[1]:.0f} | {plain[1]:.0f} |", flush=True)


if __name__ == "__main__":
    main()
