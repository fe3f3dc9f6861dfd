from itertools import product

import pytest

from rankwise.errors import InputError
from rankwise.schedules import KINDS, Costs, named, simulate
from tests.schedules.oracle import MEDIUM, SMALL, replay


@pytest.mark.parametrize(
    ("costs", "microbatches", "rates"),
    [
        (SMALL, 24, {"1f1b": 0.2431, "zb-h1": 0.1585, "zb-h2": 0.1083}),
        (MEDIUM, 32, {"1f1b": 0.1898, "zb-h1": 0.1045, "zb-h2": 0.0559}),
    ],
)
def test_bubble_rates_are_those_of_table_5_of_qi_et_al(costs, microbatches, rates):
    found = {kind: round(simulate(named(kind, 8, microbatches), costs).overlapped_bubble_rate, 4) for kind in rates}
    assert found == rates


@pytest.mark.parametrize(
    ("kind", "stages_per_rank"), [*product(KINDS, [None]), *product(["gpipe", "interleaved", "zb-h1", "zb-h2"], [3])]
)
def test_any_counts_give_a_schedule_that_the_oracle_times_alike(kind, stages_per_rank):
    costs = Costs(3, 4, 2, latency=0.5, w_memory=0.4)
    for ranks, microbatches in product(range(1, 6), (1, 2, 3, 4, 5, 7, 9, 11)):
        schedule = named(kind, ranks, microbatches, stages_per_rank)
        timeline = simulate(schedule, costs)
        makespan, peaks = replay(schedule.ranks, costs)
        assert (len(schedule.ranks), schedule.microbatches) == (ranks, microbatches)
        assert [timeline.makespan, *timeline.peaks] == pytest.approx([makespan, *peaks])
        assert timeline.lower_bound <= timeline.makespan + 1e-9


@pytest.mark.parametrize(("p", "f", "b", "w"), [(3, 10, 12, 8), (4, 10, 12, 4), (7, 12, 8, 6), (8, 10, 10, 10)])
def test_idle_time_and_memory_follow_the_documented_formulas(p, f, b, w):
    m = 3 * p
    formulas = {
        "gpipe": ((p - 1) * (f + b + w), m),
        "1f1b": ((p - 1) * (f + b + w), p),
        "interleaved": ((p - 1) * (f + b + w) / 2, p + (p - 1) / 2),
        "zb-h1": ((p - 1) * (f + b - w), p),
        "zb-h2": ((p - 1) * max(f, f + b - 2 * w), 2 * p - 1),
    }
    for kind, (idle, memory) in formulas.items():
        timeline = simulate(named(kind, p, m), Costs(f, b, w))
        assert (timeline.makespan - m * (f + b + w), timeline.peak_memory) == (idle, memory), kind
    zb_v, v_half = (simulate(named(kind, p, m), Costs(f, f, f, w_memory=1)) for kind in ("zb-v", "v-half"))
    assert (zb_v.makespan - 3 * m * f, zb_v.peak_memory) == ((p - 1) * f / 2, p)
    assert v_half.makespan - 3 * m * f <= 3 * (p - 1) * f / 2
    assert v_half.peak_memory == p // 2 + 1


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "gpipe"])
def test_memory_does_not_grow_with_the_microbatches(kind):
    few, many = (simulate(named(kind, 3, microbatches)).peak_memory for microbatches in (9, 48))
    assert few == many


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("zbv", 2, 4), "no schedule named 'zbv'.*zb-v"),
        (("1f1b", 0, 4), "ranks must be a whole number, 1 or more, not 0"),
        (("1f1b", 2, 2.5), "microbatches must be a whole number"),
        (("interleaved", 2, 4, 0), "stages per rank must be"),
        (("zb-v", 2, 4, 3), "zb-v is defined only for stages per rank = 2, not 3"),
        (("gpipe", 10**9, 1), "too large"),
        (("gpipe", 2, 10**12), "too large"),
    ],
)
def test_bad_requests_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        named(*arguments)
