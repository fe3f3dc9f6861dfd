import math
import os
import random
import subprocess
import sys

import pytest

from rankwise.errors import InputError
from rankwise.schedules import Costs, named, policy, search, simulate
from rankwise.schedules.bounds import tight_bound
from rankwise.schedules.recipes import RECIPES
from tests.schedules.oracle import MEDIUM, SMALL, replay


@pytest.fixture
def hasty(monkeypatch):
    """For what must hold however short the search is."""
    monkeypatch.setattr(policy, "_EFFORT", 5000)
    monkeypatch.setattr(policy, "_MAX_TRIALS", 12)


@pytest.mark.parametrize(("costs", "microbatches", "zb_1p_rate"), [(SMALL, 24, 0.1585), (MEDIUM, 32, 0.1045)])
def test_half_the_idle_time_of_zb_1p_in_table_5_of_qi_et_al(costs, microbatches, zb_1p_rate):
    work = microbatches * (costs.forward + costs.backward + costs.weight)
    makespan, peaks = replay(search(8, microbatches, costs, stages_per_rank=2).ranks, costs)
    assert makespan - work <= (work / (1 - zb_1p_rate) - work) / 2
    assert max(peaks) <= 8 + 1e-9


@pytest.mark.parametrize("stages_per_rank", [1, 2])
def test_twice_the_memory_reaches_the_lower_bound(stages_per_rank):
    makespan, _ = replay(search(8, 24, SMALL, 16, stages_per_rank).ranks, SMALL)
    assert makespan == 24 * (18522 + 18086 + 9337) + 7 * (18522 / stages_per_rank + 601)


def test_beats_zb_v_when_there_is_latency_and_meets_the_bound_that_memory_sets():
    costs = Costs(100, 100, 70, latency=5, w_memory=0.43)
    makespan, _ = replay(search(16, 48, costs, 16, 2).ranks, costs)
    zb_v = simulate(named("zb-v", 16, 48), costs)
    assert makespan == 48 * 270 + 15 * (100 / 2 + 3 * 5)
    assert zb_v.makespan - makespan >= 0.4 * (zb_v.makespan - zb_v.lower_bound)


@pytest.mark.parametrize("seed", range(40))
def test_never_worse_than_a_named_schedule_that_fits(hasty, seed):
    rng = random.Random(seed)
    ranks, microbatches, chunks = rng.randint(1, 5), rng.randint(1, 12), rng.choice([1, 2, 2, 3, 4])
    times = [rng.uniform(0.2, 2) for _ in range(3)]
    costs = Costs(*times, latency=rng.choice([0, 0.1, 3]), w_memory=rng.choice([0, 0.4, 1, 2.5]))
    limit = rng.choice([1, ranks / 2 + 1, ranks, 2 * ranks, math.inf])
    found = search(ranks, microbatches, costs, limit, chunks)
    makespan, peaks = replay(found.ranks, costs)
    assert max(peaks) <= limit + 1e-9
    assert sorted(found.stage_ranks) == sorted([*range(ranks)] * chunks)
    for kind, count in ((kind, count) for kind in RECIPES for count in {1, chunks} if RECIPES[kind].takes(count)):
        rival = simulate(named(kind, ranks, microbatches, count), costs)
        assert rival.peak_memory > limit + 1e-9 or makespan <= rival.makespan + 1e-8, kind


@pytest.mark.parametrize("seed", range(60))
def test_any_placement_and_unequal_stages_fit_each_ranks_limit(hasty, seed):
    rng = random.Random(seed)
    ranks, microbatches = rng.randint(1, 4), rng.randint(1, 9)
    placement = [*range(ranks), *rng.choices(range(ranks), k=rng.randint(0, 5))]
    rng.shuffle(placement)

    def draw(scale):
        return [scale * rng.choice([0, 1, rng.uniform(0.1, 3)]) for _ in placement]

    costs = Costs(draw(1e-3), draw(1e-3), draw(1e-3), rng.choice([0, 2e-4]), w_memory=draw(1), memory=draw(1e8))
    needs = [sum(m for m, home in zip(costs.memory, placement, strict=True) if home == rank) for rank in range(ranks)]
    limits = [need * rng.choice([1, 1.5, 2, 4]) for need in needs]
    found = search(ranks, microbatches, costs, limits, stage_ranks=placement)
    makespan, peaks = replay(found.ranks, costs)
    assert (found.stage_ranks, found.microbatches) == (tuple(placement), microbatches)
    assert all(peak <= limit + 1e-2 for peak, limit in zip(peaks, limits, strict=True))
    bound = tight_bound(found.stage_ranks, microbatches, costs.per_stage(ranks, len(placement)), limits)
    assert bound <= makespan + 1e-12


def test_a_heavy_head_is_scheduled_better_than_by_zb_v_and_alike_every_time():
    costs = Costs([1, 3, 3, 4], [0.5, 3, 3, 4], [1, 2, 2, 4], latency=0.2, memory=[1, 3, 3, 1])
    zb_v = simulate(named("zb-v", 2, 6), costs)
    found, again = (search(2, 6, costs, zb_v.peak_memory, stage_ranks=[0, 1, 1, 0]) for _ in range(2))
    assert found == again
    assert simulate(found, costs).makespan < zb_v.makespan


def test_high_latency_keeps_a_ranks_stages_together():
    assert search(3, 6, Costs(latency=4), stages_per_rank=2).stage_ranks == (0, 0, 1, 1, 2, 2)


@pytest.mark.parametrize("costs", [Costs(latency=1e30), Costs(1e-30, 0, 0), Costs(0, 0, 0), Costs(1e30, 1, 1e-30)])
def test_extreme_costs_still_give_a_schedule_that_fits(hasty, costs):
    assert max(replay(search(3, 6, costs, 2).ranks, costs)[1]) <= 2


def test_the_search_runs_where_its_kernel_cannot_be_cached(tmp_path):
    for in_the_way in ("rankwise", f"rankwise-{os.getuid()}"):
        (tmp_path / in_the_way).touch()
    nowhere = {"XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
    script = "from rankwise.schedules import search, simulate; print(simulate(search(2, 4)).makespan)"
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | nowhere, text=True) == "12.5\n"


def test_the_default_limit_is_the_peak_of_1f1b():
    costs = Costs(1, 3, 0.5, latency=0.3)
    assert simulate(search(4, 12, costs), costs).peak_memory == 4 < simulate(search(4, 12, costs, 8), costs).peak_memory


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": 0.9, "stages_per_rank": 2}, r"rank 0 holds 1 after F\(stage \d, microbatch 0\).*to 1 or"),
        ({"memory_limit": 4, "costs": Costs(memory=[1, 5])}, "rank 1 holds 5"),
        ({"memory_limit": math.nan}, "memory limit must be a number"),
        ({"memory_limit": [2, 2, 2]}, "one for each rank"),
        ({"stage_ranks": [0, 2]}, "each rank from 0 to 1"),
        ({"stage_ranks": [0, 1], "stages_per_rank": 2}, "only one of the two"),
        ({"costs": Costs([1, 2, 3])}, "cannot share 3 stages"),
        ({"stages_per_rank": 65}, "at most 64 stages a rank"),
    ],
)
def test_impossible_requests_say_why(options, message):
    with pytest.raises(InputError, match=message):
        search(2, 4, **options)
