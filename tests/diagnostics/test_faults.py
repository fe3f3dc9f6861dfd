"""Injected faults are found, named and traced to their rank or link."""

from collections import Counter

import pytest
import torch

from rankwise.diagnostics.check.settings import Decode
from tests.diagnostics.harness import check_faulty

SITES = {"sender": {"sender": 1}, "receiver": {"receiver": 2}, "link": {"sender": 0, "receiver": 2}}
PATTERNS = {
    "flip": "bit flip",
    "stale": "stale result",
    "missing": "missing contribution",
    "misplaced": "misplaced block",
}
GATHERS = Decode(hidden=8, vocab=1200, all_reduces=1, tokens=(1, 2, 4), prefill=0)
SWEEP = {"workload": "sweep", "steps": 1, "max_size": 1024, "dtypes": (torch.bfloat16, torch.int8)}


def commonest_pattern(report):
    return Counter(failure["pattern"] for failure in report["failures"]).most_common(1)[0][0]


@pytest.mark.parametrize("collective", ["all_reduce", "all_gather"])
@pytest.mark.parametrize("site", SITES)
@pytest.mark.parametrize("pattern", PATTERNS)
def test_each_pattern_at_each_site(ranks, pattern, site, collective):
    fault = {"pattern": pattern, "only": collective, **SITES[site]}
    report = check_faulty(ranks, 3, fault, steps=3 if collective == "all_reduce" else 8)
    assert (report["verdict"], report["suspects"]) == ("CORRUPT", sorted(SITES[site].values()))
    assert report["links"] == ([[0, 2]] if site == "link" else [])
    assert commonest_pattern(report) == PATTERNS[pattern]
    assert list(report["failed_calls"]) == [collective]


@pytest.mark.parametrize(
    ("pattern", "site"),
    [("flip", "sender"), ("flip", "link"), ("stale chunk", "receiver"), ("swapped chunks", "sender")],
)
def test_a_rare_fault_at_one_size(ranks, pattern, site):
    fault = {"pattern": pattern, "count": 512, "rate": 0.15, **SITES[site]}
    report = check_faulty(ranks, 4, fault, steps=60)
    assert (report["verdict"], report["suspects"]) == ("CORRUPT", sorted(SITES[site].values()))
    assert {(failure["collective"], *failure["shape"]) for failure in report["failures"]} == {("all_reduce", 4, 128)}


def test_one_failure_is_described_and_the_run_goes_on(ranks):
    fault = {"pattern": "flip", "receiver": 1, "only": "all_reduce", "calls": [8], "place": 300, "bit": 15}
    report = check_faulty(ranks, 3, fault)
    (failure,) = report["failures"]
    assert failure["got"] == -failure["wanted"] != 0
    described = {"step": 3, "shape": [4, 128], "dtype": "bfloat16", "index": 300, "position": [2, 44], "ranks": [1]}
    assert described.items() <= failure.items()
    assert [(rank["collectives"], rank["failures"]) for rank in report["ranks"]] == [(32, 0), (32, 1), (32, 0)]


@pytest.mark.parametrize(
    "fault", [{"pattern": "flip", "bit": 14, "calls": [5]}, {"pattern": "doubled"}, {"pattern": "stuck"}], ids=str
)
def test_a_bad_contribution_on_which_all_ranks_agree(ranks, fault):
    report = check_faulty(ranks, 4, {"sender": 2, "only": "all_reduce", **fault})
    assert report["failures"][0]["ranks"] == [0, 1, 2, 3]
    assert report["suspects"] == [2]


def test_nobody_is_blamed_where_a_sum_cannot_show_who_spoiled_it(ranks):
    report = check_faulty(ranks, 3, {"pattern": "plus one", "sender": 2, "only": "all_reduce"})
    assert (report["verdict"], report["suspects"]) == ("CORRUPT", [])
    assert "cannot tell" in report["blame"][0]


@pytest.mark.parametrize("world", [2, 3])
def test_the_lowest_bit_of_a_float_sum(ranks, world):
    fault = {"pattern": "flip", "receiver": 1, "only": "all_reduce", "bit": 0}
    report = check_faulty(ranks, world, fault, data="float", dtypes=(torch.float32,), steps=2)
    assert (report["suspects"], commonest_pattern(report)) == ([1], "bit flip")


@pytest.mark.parametrize(("name", "pattern"), [("OwnOrder", "ranks disagree"), ("Restless", "not repeatable")])
def test_sums_within_the_bound_must_still_agree(ranks, name, pattern):
    report = check_faulty(ranks, 3, communicator=f"tests.diagnostics.faults:{name}", steps=2)
    assert (report["verdict"], report["suspects"], commonest_pattern(report)) == ("CORRUPT", [], pattern)


@pytest.mark.parametrize(
    ("collective", "site"),
    [("reduce_scatter", "sender"), ("broadcast", "receiver"), ("send", "link"), ("send", "sender")],
)
def test_the_optional_collectives(ranks, collective, site):
    fault = {"pattern": "missing", "only": collective, **SITES[site]}
    report = check_faulty(ranks, 3, fault, communicator="tests.diagnostics.faults:Complete", **SWEEP)
    assert (report["suspects"], list(report["failed_calls"])) == (sorted(SITES[site].values()), [collective])


def test_ranks_beyond_a_bad_link_of_a_ring_are_not_blamed(ranks):
    fault = {"pattern": "flip", "sender": 1, "receiver": 2, "only": "all_gather", "rate": 0.3}
    report = check_faulty(ranks, 4, fault, communicator="tests.diagnostics.faults:Ring", steps=24, decode=GATHERS)
    assert report["ranks"][3]["failures"] > 0
    assert 2 in report["suspects"] and set(report["suspects"]) <= {1, 2}


def test_two_faults_at_once(ranks):
    report = check_faulty(ranks, 4, {"pattern": "flip", "sender": 1}, {"pattern": "flip", "receiver": 3})
    assert report["suspects"] == [1, 3]


def test_groups_of_a_layout_name_world_ranks(ranks):
    report = check_faulty(ranks, 4, {"pattern": "missing", "sender": 3}, layout="tp=2 dp=2", steps=1)
    groups = {(failure["node"], *failure["group"]) for failure in report["failures"]}
    assert groups == {("world", 0, 1, 2, 3), ("tp", 2, 3), ("dp", 1, 3)}
    assert report["suspects"] == [3]


def test_crossing_groups_show_who_adds_a_constant(ranks):
    fault = {"pattern": "plus one", "sender": 2, "only": "all_reduce"}
    assert check_faulty(ranks, 4, fault, layout="tp=2 dp=2", steps=2)["suspects"] == [2]


def test_a_result_of_the_wrong_shape(ranks):
    report = check_faulty(ranks, 3, {"pattern": "short", "receiver": 1}, steps=1)
    assert (report["suspects"], commonest_pattern(report)) == ([1], "wrong shape or type")
