"""A run that stops still gives a verdict. Deaths are in test_command.py, since the launcher has a part in them."""

from tests.diagnostics.harness import check_faulty


def test_a_rank_that_never_makes_its_call(ranks):
    fault = {"pattern": "sleep", "sender": 1, "only": "all_reduce", "calls": [2]}
    report = check_faulty(ranks, 3, fault, fresh=True, timeout=3)
    assert (report["verdict"], report["suspects"]) == ("HUNG", [1])
    (failure,) = report["failures"]
    assert (failure["pattern"], failure["collective"], failure["call"]) == ("hang", "all_reduce", 1)
    assert "faults.py" in report["blame"][0]


def test_a_job_paused_past_the_timeout_has_not_hung(ranks):
    fault = {"pattern": "pause", "only": "all_reduce", "calls": [2]}
    assert check_faulty(ranks, 1, fault, timeout=2)["verdict"] == "CLEAN"


def test_wrong_results_before_an_exception_are_kept(ranks):
    spoils = {"pattern": "missing", "receiver": 0, "calls": [1]}
    report = check_faulty(ranks, 3, spoils, {"pattern": "raise", "receiver": 2, "calls": [3]}, fresh=True)
    assert (report["verdict"], report["suspects"], report["finished"]) == ("CORRUPT", [0, 2], False)
    assert [failure["pattern"] for failure in report["failures"]] == ["missing contribution", "exception"]
    assert "the cable is loose" in report["blame"][1]


def test_the_rank_that_the_backend_names(ranks):
    report = check_faulty(ranks, 3, communicator="tests.diagnostics.faults:Mismatched", fresh=True)
    assert (report["verdict"], report["suspects"]) == ("HUNG", [2])
