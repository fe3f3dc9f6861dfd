"""How close `auto` comes to the lower bound, and how long it searches.

    python -m benchmarks.schedule_search              # seeded cases, against the best named schedule that fits
    python -m benchmarks.schedule_search CASES.json   # against published schedules; exits 1 if a target is missed

A cases file is {"cases": [{"ranks", "microbatches", "F", "B", "W", "latency", "w_memory", "makespan"}, ...]}, where
"makespan" maps names from Qi et al., arXiv 2401.10241 (1F1B, ZB-H1, ZB-H2, ZB-1p, ZB-2p, ZB-V) to step times.
Seconds are this process's CPU time, once the search's kernel is compiled.
"""

import argparse
import json
import random
import sys
import time
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from rankwise.schedules import KINDS, Costs, Timeline, named, search, simulate
from rankwise.schedules.bounds import tight_bound
from rankwise.schedules.costs import ROUNDING
from rankwise.schedules.recipes import RECIPES

HEADING = "ranks  micro  stages  limit  rival       idle/rival  gap closed  most possible  seconds"


class Result(NamedTuple):
    idle_ratio: float  # auto's idle time over the rival's
    closed: float  # the share of the rival's distance to the lower bound that auto removes
    optimal: bool  # whether it meets a bound that no order of its stages can beat within the limit
    seconds: float


def contest(p: int, m: int, costs: Costs, limit: float, chunks: int, rival: str, rival_makespan: float) -> Result:
    start = time.process_time()
    schedule = search(p, m, costs, limit, chunks)
    seconds = time.process_time() - start
    auto = simulate(schedule, costs)
    assert not auto.first_excess(limit)
    attainable = tight_bound(schedule.stage_ranks, m, costs.per_stage(p, p * chunks), [limit] * p)
    work, gap = max(auto.busy), rival_makespan - auto.lower_bound
    closed, possible = ((rival_makespan - end) / gap if gap > 1e-6 else 1.0 for end in (auto.makespan, attainable))
    ratio = (auto.makespan - work) / (rival_makespan - work)
    print(f"{p:5}{m:7}{chunks:8}{limit:7g}  {rival:11}{ratio:11.3f}{closed:z12.1%}{possible:z15.1%}{seconds:9.2f}")
    return Result(ratio, closed, auto.makespan <= attainable * ROUNDING, seconds)


def published(path: Path) -> bool:
    results: dict[str, list[Result]] = {"ZB-1p": [], "ZB-V": [], "ZB-2p": []}
    errors = []
    for case in json.loads(path.read_bytes())["cases"]:
        p, m, makespans = case["ranks"], case["microbatches"], case["makespan"]
        costs = Costs(case["F"], case["B"], case["W"], case["latency"], case["w_memory"])
        for name in ("1F1B", "ZB-H1", "ZB-H2"):
            errors.append(abs(simulate(named(name.lower(), p, m), costs).makespan - makespans[name]))
        for rival, limit, chunks in (("ZB-1p", p, 2), ("ZB-V", p, 2), ("ZB-2p", 2 * p, 1), ("ZB-2p", 2 * p, 2)):
            if rival in makespans:
                results[rival].append(contest(p, m, costs, limit, chunks, rival, makespans[rival]))
    checks = [report("largest error in 1F1B, ZB-H1 and ZB-H2", max(errors), most=0.5)]
    for rival, most in (("ZB-1p", 0.5), ("ZB-V", 1), ("ZB-2p", 1)):
        if results[rival]:
            checks.append(report(f"worst idle time over {rival}'s", max(r.idle_ratio for r in results[rival]), most))
    if results["ZB-V"]:
        checks.append(report("mean share of ZB-V's gap left", 1 - mean(r.closed for r in results["ZB-V"]), most=0.6))
    checks.append(report("longest search, seconds", max(r.seconds for each in results.values() for r in each), most=10))
    return all(checks)


def report(name: str, value: float, most: float) -> bool:
    print(f"{name}: {value:.3f}, target at most {most}: {'met' if value <= most else 'MISSED'}")
    return value <= most


def best_named(p: int, m: int, costs: Costs, limit: float, chunks: int) -> Timeline:
    schedules = (named(kind, p, m, count) for kind in KINDS for count in {1, chunks} if RECIPES[kind].takes(count))
    timelines = (simulate(schedule, costs) for schedule in schedules)
    return min((each for each in timelines if not each.first_excess(limit)), key=lambda each: each.makespan)


def generated() -> bool:
    rng = random.Random(0)
    results = []
    for p, m in ((2, 4), (4, 6), (4, 16), (8, 32), (16, 50), (32, 256)):
        for chunks, limit in ((1, p), (1, 1.5 * p), (2, p // 2 + 1), (2, p), (4, p)):
            times = (1, rng.uniform(0.9, 1.5), rng.uniform(0.5, 1))
            costs = Costs(*times, latency=rng.uniform(0, 0.1), w_memory=rng.uniform(0.3, 1))
            rival = best_named(p, m, costs, limit, chunks)
            results.append(contest(p, m, costs, limit, chunks, rival.schedule.name, rival.makespan))
    print(f"mean idle time over the best named schedule's: {mean(r.idle_ratio for r in results):.3f}")
    print(f"provably optimal for its placement: {sum(r.optimal for r in results)} of {len(results)}")
    never_worse = report("worst", round(max(r.idle_ratio for r in results), 9), most=1)
    return report("longest search, seconds", max(r.seconds for r in results), most=10) and never_worse


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="?", type=Path)
    cases = parser.parse_args().cases
    search(2, 2)
    print(HEADING)
    sys.exit(0 if (published(cases) if cases else generated()) else 1)
