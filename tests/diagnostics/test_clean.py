"""Sound backends raise no alarm, and the workloads make the calls that they promise."""

import itertools
from collections import Counter

import pytest
import torch

from rankwise.diagnostics.check.settings import CheckSettings, Replay
from rankwise.diagnostics.check.workloads import Workload
from rankwise.diagnostics.collectives import COLLECTIVES
from rankwise.diagnostics.names import DTYPES
from tests.diagnostics.harness import SMALL_DECODE, check


def assert_clean(reports):
    for report in reports:
        assert (report["verdict"], report["suspects"], report["failures"]) == ("CLEAN", [], [])
        assert report["collectives"] > 0


@pytest.mark.parametrize("backend", ["rankwise", "gloo"])
@pytest.mark.parametrize(
    "world", [*range(1, 6), *(pytest.param(world, marks=pytest.mark.slow) for world in range(6, 10))]
)
def test_no_false_alarm(ranks, world, backend):
    if backend == "gloo" and world > 3:  # A call of Gloo's takes milliseconds where ranks outnumber cores.
        settings = SMALL_DECODE | {"steps": 2}
    else:
        dtypes = (torch.bfloat16, list(DTYPES.values())[world % len(DTYPES)])
        settings = {"steps": 1, "max_size": 512, "dtypes": tuple(dict.fromkeys(dtypes))}
    assert_clean(ranks.run(world, check, settings, backend=backend))


@pytest.mark.parametrize("backend", ["rankwise", "gloo"])
def test_zero3(ranks, backend):
    assert_clean(ranks.run(3, check, {"workload": "zero3", "steps": 1, "dtypes": (torch.float16,)}, backend=backend))


def test_a_duration_ends_the_run(ranks):
    assert_clean(ranks.run(2, check, SMALL_DECODE | {"steps": None, "duration": 0.1}))


@pytest.mark.gpu
@pytest.mark.parametrize("workload", ["sweep", "decode", "zero3"])
def test_on_a_gpu(ranks, workload):
    assert_clean(ranks.run(2, check, {"workload": workload, "steps": 1, "device": "cuda"}, fresh=True))


def calls(world, steps, **settings):
    workload = Workload(CheckSettings("gloo", **settings), world)
    return [case for step in range(steps) for case in workload.step(step)]


def test_decode_makes_the_calls_of_a_decode_step():
    made = Counter((case.collective, case.shape, case.dim) for case in calls(4, 6, workload="decode"))
    wanted = {("all_reduce", (2304, 4096), 0): 3}
    for tokens in (1, 2, 4, 8, 16, 64):
        wanted |= {("all_reduce", (tokens, 4096), 0): 90, ("all_gather", (tokens, 38720), -1): 1}
    assert made == wanted


def test_the_sweep_leaves_nothing_out():
    cases = calls(3, 3)
    assert {case.collective for case in cases} == set(COLLECTIVES)
    assert {(case.root, case.peer) for case in cases if case.collective == "send"} == {
        *itertools.permutations(range(3), 2)
    }
    sums = [case for case in cases if case.collective == "all_reduce"]
    assert {case.dtype for case in sums} == set(DTYPES.values())
    assert {(case.count, case.kind) for case in sums if case.dtype == torch.bfloat16} >= {
        *itertools.product((2**power for power in range(22)), ("int", "float"))
    }
    assert any(case.misalign and case.count % 2 for case in sums)
    assert max(case.nbytes(3) for case in sums) == 16 << 20


@pytest.mark.parametrize("kind", ["int", "float"])
def test_data_picks_one_kind(kind):
    assert {case.kind for case in calls(2, 1, data=kind) if case.collective != "barrier"} == {kind}


@pytest.mark.parametrize("workload", ["sweep", "decode", "zero3"])
def test_every_call_can_be_written_as_a_replay(workload):
    for case in calls(3, 3, workload=workload):
        assert Replay.parse(str(Replay("tp", case))) == Replay("tp", case)
