import pickle
import random

import pytest

import rankwise as rw
from rankwise.errors import InputError
from rankwise.schedules import Costs, Schedule, named, simulate
from rankwise.schedules import schedule as schedule_module
from tests.schedules.oracle import replay


def rows(*lines):
    """The word F01 is F of stage 0 on microbatch 1."""
    return [[(word[0], int(word[1]), int(word[2])) for word in line.split()] for line in lines]


def test_a_schedule_may_place_stages_unevenly_and_reorder_microbatches():
    schedule = rw.Schedule(rows("F00 F01 F20 F21 B21 B20 B01 B00", "F10 F11 B11 B10"))
    assert (schedule.stage_ranks, schedule.microbatches, schedule.splits_backward) == ((0, 1, 0), 2, False)
    timeline = simulate(schedule, Costs([1, 2, 1], [1, 1, 1], [1, 0, 0], latency=1, memory=[1, 5, 2]))
    assert (timeline.makespan, timeline.peaks, timeline.busy) == (16, [6, 10], [10, 6])


def test_a_deadlock_names_the_cycle_and_not_its_victims():
    with pytest.raises(InputError) as error:
        Schedule(rows("F00 F01 B00 B01", "F10 B10 F11 B11", "F20 F21 B20 B21"))
    assert str(error.value).splitlines()[:3] == [
        "The schedule would deadlock:",
        "  rank 1 stops at its action 1, B(stage 1, microbatch 0): it needs B(stage 2, microbatch 0), "
        "which is action 2 of rank 2",
        "  rank 2 stops at its action 1, F(stage 2, microbatch 1): it needs F(stage 1, microbatch 1), "
        "which is action 2 of rank 1",
    ]


def test_shuffled_schedules_are_refused_exactly_when_the_oracle_deadlocks():
    rng, refused = random.Random(0), 0
    for _ in range(300):
        shuffled = [list(row) for row in named(rng.choice(["zb-v", "zb-h1", "interleaved"]), 3, 3).ranks]
        for row in shuffled:
            if rng.random() < 0.5:
                row.insert(rng.randrange(len(row)), row.pop(rng.randrange(len(row))))
        try:
            schedule = Schedule(shuffled)
        except InputError as error:
            refused += "deadlock" in str(error)
            with pytest.raises(AssertionError, match="deadlock"):
                replay(shuffled, Costs())
        else:
            assert simulate(schedule).makespan == replay(shuffled, Costs())[0]
            assert all([a for a in schedule.order if a in row] == row for row in shuffled)
    assert 50 < refused < 250


@pytest.mark.parametrize(
    ("ranks", "message"),
    [
        ([], "a list of actions for each rank"),
        ([*rows("F00 B00"), []], "Rank 1 needs a list of one or more actions"),
        ([[("X", 0, 0)]], r"Action 0 of rank 0 is \('X', 0, 0\)"),
        ([[("F", 0, 0), ("B", 0, -1)]], "Action 1 of rank 0"),
        ([[("F", 0.0, True)]], "whole numbers"),
        ([[("F", 0, 10**15)]], "too large"),
        (rows("F00", "B00"), "Stage 0 appears on ranks 0 and 1"),
        (rows("F00 B00", "F20 B20"), "No rank runs stage 1"),
        (rows("F00 F00 B00"), r"runs F\(stage 0, microbatch 0\) again as its action 1"),
        (rows("F00 B00 W00", "F10 B10"), r"Rank 1 never runs W\(stage 1, microbatch 0\)"),
        (rows("F00 W00 B00"), r"rank 0 stops at its action 1, W.*action 2 of rank 0"),
    ],
)
def test_faults_are_named(ranks, message):
    with pytest.raises(InputError, match=message):
        Schedule(ranks)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_round_trip_as_editors_save_them(tmp_path, encoding):
    schedule = named("zb-v", 2, 3)
    (tmp_path / "own.json").write_text("\n" + schedule.to_json(), encoding=encoding, newline="\r\n")
    loaded = Schedule.load(tmp_path / "own.json")
    assert (loaded, loaded.name) == (schedule, "zb-v")
    assert pickle.loads(pickle.dumps(loaded)) == schedule != named("interleaved", 2, 3)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not valid JSON"),
        (b'{"ranks": [[["F", 0, 0],]]}', "not valid JSON.*line 1"),
        (b"\xff\xfa\x01", "not valid JSON"),
        (b"[" * 100_000, "not valid JSON"),
        (b"[]", 'no "ranks" key'),
        (b'{"ranks": 4}', "a list of actions for each rank, not 4"),
        (b'{"ranks": [], "name": "\\u001b[2J"}', "printable"),
        (b" " * 2**21, "at most 1 MiB"),
    ],
    ids=range(8),
)
def test_bad_files_are_refused_by_name(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(schedule_module, "MAX_FILE_BYTES", 2**20)
    (tmp_path / "bad.json").write_bytes(content)
    with pytest.raises(InputError, match=f"bad.json: .*{message}"):
        Schedule.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "bad",
    [{"forward": -1}, {"backward": float("nan")}, {"weight": [1, float("inf")]}, {"latency": [1]}, {"memory": "1"}],
)
def test_bad_costs_are_refused(bad):
    with pytest.raises(InputError, match=f"The {next(iter(bad))} cost must be a number"):
        Costs(**bad)


def test_costs_must_match_the_stages():
    with pytest.raises(InputError, match="2 forward costs for 4 stages"):
        simulate(named("zb-v", 2, 2), Costs([1, 2]))
