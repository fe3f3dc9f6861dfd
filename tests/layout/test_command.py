import json
import subprocess
import sys

import pytest

from rankwise import Layout
from rankwise.cli.app import run


@pytest.fixture
def layout(capsys):
    def output(arguments):
        assert run(["layout", *arguments.split()]) == 0
        return capsys.readouterr().out

    return output


def test_prints_every_nodes_groups(layout):
    assert layout("model=4 data=-1 --ranks 8").splitlines() == [
        "node      size  groups of world ranks",
        "world     8     [0, 1, 2, 3, 4, 5, 6, 7]",
        "├─ model  4     [[0, 1, 2, 3], [4, 5, 6, 7]]",
        "└─ data   2     [[0, 4], [1, 5], [2, 6], [3, 7]]",
    ]
    assert layout("model=4 data=2") == f"{Layout(model=4, data=2)}\n"


def test_shows_which_groups_cross_hosts(layout):
    _, _, tp, pp, dp, *_ = layout("tp=2 pp=3 dp=2 --ranks-per-host 4").splitlines()
    assert "within a host" in tp
    assert "crosses 2 hosts" in pp
    assert "crosses 2 hosts" in dp
    assert "2 of 4 groups cross hosts" in layout("tp=3 dp=4 --ranks-per-host 4")


def test_json_has_no_children_for_leaves(layout):
    model, data = json.loads(layout("model.h=2 model.w=2 data=2 --json --ranks-per-host 4"))["children"]
    assert [child["name"] for child in model["children"]] == ["h", "w"]
    assert data == {
        "name": "data",
        "size": 2,
        "stride": 4,
        "groups": [[0, 4], [1, 5], [2, 6], [3, 7]],
        "groups_crossing_hosts": 4,
    }


def test_one_rank(layout):
    assert "└─ data   1 of 2      [2, 6]" in layout("model=4 data=2 --rank 6")
    shown = json.loads(layout("model=4 data=2 --rank 6 --ranks-per-host 4 --json"))
    assert shown["coordinates"] == {"world": 6, "model": 2, "data": 1}
    assert shown["crosses_hosts"] == {"world": True, "model": False, "data": True}


def test_help_imports_nothing_heavy():
    commands = "[[], ['--help'], ['train', '--help'], ['schedule', '1f1b']]"
    script = f"import sys; from rankwise.cli.app import run; assert not any(map(run, {commands}))"
    script += "; assert not {'torch', 'numpy', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)


def test_large_worlds_print_compactly_without_torch():
    arguments = ["layout", "tp=8", "pp=16", "dp=1024", "--ranks-per-host", "8"]
    script = f"import sys; from rankwise.cli.app import run; run({arguments}); assert 'torch' not in sys.modules"
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "8192 groups, stride 8: [0, 8, ..., 120]" in shown
    assert len(shown) < 1000


def test_plot_draws_a_panel_for_each_node(layout, tmp_path):
    layout(f"tp=3 dp=2 --ranks-per-host 4 --plot {tmp_path / 'layout.svg'}")
    picture = (tmp_path / "layout.svg").read_text()
    assert all(text in picture for text in ("tp: groups of 3", "dp: groups of 2", "host 1"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a=2 a=2", "repeated"),
        ("a=2 a.b=2", "repeated"),
        ("a=two", "positive whole number"),
        ("a", "neither name=size"),
        ("a=-1", "--ranks"),
        ("a=2 --ranks 3", "world size is 3"),
        ("a=2 --rank 2", "no rank 2"),
        ("a=2 --ranks-per-host 0", "positive"),
        ("a=2 --plot picture.doc", ".png"),
        ("a=2 --colour", "--colour"),
        ("a=4096 b=4096 --json", "at most 4,194,304"),
        ("missing.toml", "No such file"),
    ],
)
def test_bad_input_is_one_line_and_status_2(capsys, arguments, message):
    assert run(["layout", *arguments.split()]) == 2
    shown = capsys.readouterr()
    assert message in shown.err
    assert (shown.out, shown.err.count("\n")) == ("", 1)
