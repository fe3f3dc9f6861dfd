import json
import re
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from rankwise.cli.app import run
from rankwise.schedules import KINDS, Costs, Schedule, named, simulate
from rankwise.schedules.drawing import draw
from tests.schedules.oracle import SMALL, replay

PAPER = "--ranks 8 --microbatches 24 --costs 18522,18086,9337 --latency 601 --w-memory 0.366412"


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)

    def call(arguments, status=0):
        assert run(["schedule", *arguments.split()]) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return call


def test_a_small_schedule_is_drawn_with_its_microbatches(command):
    lines = [line.rstrip() for line in command("zb-h1 --ranks 2 --microbatches 3").splitlines()]
    assert lines[2:4] == ["rank 0 F0 F1 ...B0 W0 F2 B1 W1 B2 W2", "rank 1 ...F0 B0 F1 B1 W0 F2 B2 W1 W2"]
    assert [line.split("  ")[:2] for line in lines[-4:]] == [
        ["step time", ""],
        ["bubble rate", "10.00%"],
        ["lower bound", "10"],
        ["peak memory", "2"],
    ]


@pytest.mark.parametrize("costs", [Costs(), Costs(1, 1.2, 0.8, latency=0.05)])
@pytest.mark.parametrize("width", [79, 80, 81, 100])
def test_a_wrapped_drawing_shows_every_action_whole_and_in_its_column(costs, width):
    timeline = simulate(named("zb-v", 3, 11), costs)
    lines = draw(timeline, width).plain.splitlines()
    assert max(map(len, lines)) <= width
    unwrapped = draw(timeline, 1000).plain.splitlines()
    for rank in range(3):
        bands = [line for line in lines if line.startswith(f"rank {rank}")]
        assert len(bands) > 1
        assert re.findall(r"[FBWfbw]\d+", "|".join(bands)) == re.findall(r"[FBWfbw]\d+", unwrapped[rank])
    last_band = [line for line in lines if line.startswith("rank")][-3:]
    assert len(set(map(len, last_band))) == 1


def test_a_large_drawing_keeps_the_shares_of_short_passes_and_gaps():
    timeline = simulate(named("zb-h1", 8, 64), Costs(3, 3, 1, latency=0.2))
    row = draw(timeline, 107).plain.splitlines()[3].removeprefix("rank 3 ")
    assert len(row) == 100
    assert row.count("W") == pytest.approx(100 * 64 / timeline.makespan, abs=2)
    assert row.count(".") == pytest.approx(100 * timeline.bubble_rate, abs=2)


def test_json_holds_the_schedule_that_was_timed_and_can_be_read_back(command, tmp_path):
    printed = command(f"auto {PAPER} --memory-limit 16 --stages-per-rank 2 --json found.json")
    saved = json.loads((tmp_path / "found.json").read_text())
    makespan, peaks = replay(saved["ranks"], SMALL)
    assert f"step time    {makespan:.0f}\n" in printed
    assert (saved["makespan"], saved["peak_memory"]) == pytest.approx((makespan, max(peaks)))
    assert command(f"found.json {PAPER}") == printed


def test_the_comparison_marks_what_does_not_fit(command):
    rows = {line.split()[0]: line for line in command(f"{PAPER} --memory-limit 8").splitlines()[3:11]}
    assert list(rows) == [*KINDS, "auto"]
    assert "24.31%" in rows["1f1b"]
    assert [kind for kind, line in rows.items() if "too much" in line] == ["gpipe", "interleaved", "zb-h2"]


def test_a_comparison_takes_its_sizes_from_a_file(command, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps({"name": "[red]mine", "ranks": named("1f1b", 3, 5).ranks}))
    lines = command("own.json ZB-H1 --json last.json").splitlines()
    assert lines[0] == "3 ranks, 5 microbatches"
    assert [line.split()[:3] for line in lines[3:]] == [["[red]mine", "3", "21"], ["zb-h1", "3", "17"]]
    assert Schedule.load("last.json") == named("zb-h1", 3, 5)


def test_pictures_keep_a_users_name_as_text(command, tmp_path):
    name = r"<b>$\x$ [red]&"
    (tmp_path / "own.json").write_text(json.dumps({"name": name, "ranks": [[["F", 0, 0], ["B", 0, 0]]]}))
    assert command("own.json --plot own.svg").startswith(name)
    assert name in "".join(ElementTree.parse(tmp_path / "own.svg").getroot().itertext())
    command("1f1b zb-v --ranks 2 --microbatches 2 --plot all.PNG")
    assert (tmp_path / "all.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("zbv", "no schedule or file named 'zbv'"),
        ("missing.json", "Cannot read the schedule missing.json"),
        ("stuck.json", "rank 0 stops at its action 0"),
        ("own.json --ranks 3", "--ranks is 3, but own.json has 2"),
        ("1f1b zb-v --memory-limit -1", "memory limit must be a number, 0 or more"),
        ("1f1b --costs 1,2", "Give three numbers"),
        ("1f1b --costs 0,0,0", "nothing to time"),
        ("1f1b --ranks 0", "1 or more, not 0"),
        ("--ranks 1000000", "too large"),
        ("zb-h2 --memory-limit 4", "rank 0 holds 5 after F(stage 0, microbatch 4)"),
        ("auto --memory-limit 0.5", "Raise the limit to 1 or more"),
        ("1f1b --plot out.txt", "names no picture format"),
        ("1f1b --json nowhere/out.json", "there is no folder nowhere"),
        ("1f1b --json .", "Cannot write ."),
    ],
)
def test_bad_input_exits_2_with_a_message(command, tmp_path, arguments, message):
    (tmp_path / "stuck.json").write_text('{"ranks": [[["B", 0, 0], ["F", 0, 0]]]}')
    (tmp_path / "own.json").write_text(named("1f1b", 2, 2).to_json())
    assert message in command(arguments, status=2)


def test_a_named_schedule_loads_no_heavy_library():
    script = (
        "import sys; from rankwise.cli.app import run; assert run(['schedule', 'v-half']) == 0;"
        "sys.exit(' '.join({'torch', 'numpy', 'numba', 'matplotlib'} & set(sys.modules)) or 0)"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
