from math import prod

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise import InputError, Layout


def test_first_named_node_is_closest_together():
    layout = Layout(model={"h": 2, "w": 2}, data=2)
    assert layout.groups("world") == [list(range(8))]
    assert layout.groups("model") == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert layout.groups("h") == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert layout.groups("w") == layout.groups("model.w") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert layout.groups("data") == [[0, 4], [1, 5], [2, 6], [3, 7]]
    assert layout.coordinates(6) == {"world": 6, "model": 2, "h": 0, "w": 1, "data": 1}


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 4), min_size=4, max_size=4))
def test_a_group_is_the_ranks_that_differ_only_in_its_leaves(sizes):
    a, b, c, d = sizes
    layout = Layout(a=a, outer={"inner": {"b": b, "c": c}, "d": d})
    for name, own in {"a": {0}, "b": {1}, "inner": {1, 2}, "outer": {1, 2, 3}, "d": {3}}.items():
        wanted = {}
        for rank in range(prod(sizes)):
            others = tuple(rank // prod(sizes[:leaf]) % sizes[leaf] for leaf in range(4) if leaf not in own)
            wanted.setdefault(others, []).append(rank)
        assert layout.groups(name) == list(wanted.values())
        for number, group in enumerate(wanted.values()):
            assert {layout.node(name).group_number(rank) for rank in group} == {number}


def test_one_size_is_inferred():
    layout = Layout(model={"h": -1, "w": 2}, data=2)
    assert layout.resolve(12) == Layout(model={"h": 3, "w": 2}, data=2)
    with pytest.raises(InputError, match="needs the number of ranks"):
        layout.groups("data")
    with pytest.raises(InputError, match="multiple of 4"):
        layout.resolve(6)


@pytest.mark.parametrize(
    ("tree", "message"),
    [
        ({}, "at least one"),
        *[({"a": size}, "positive whole number") for size in (0, -2, 2.0, "2", True, None, {}, [2])],
        ({"a": -1, "b": -1}, "more than one -1"),
        ({"a": {"b": 2}, "c": {"b": 2}}, "'b' is repeated: a.b and c.b"),
        ({"world": 2}, "root"),
        ({"a b": 2}, "cannot name"),
        ({"a": 1 << 20, "b": 1 << 20}, "limit"),
    ],
)
def test_bad_trees_are_refused(tree, message):
    with pytest.raises(InputError, match=message):
        Layout(**tree)


def test_unknown_name_and_wrong_product_are_refused():
    with pytest.raises(InputError, match=r"no node named 'dta'.*world, model, data"):
        Layout(model=2, data=2).groups("dta")
    with pytest.raises(InputError, match="4 ranks, but the world size is 6"):
        Layout(model=2, data=2).resolve(6)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.toml", "\ufeffmodel = {h = 2, w = 3}\r\n\r\ndata = -1  # the rest\r\n"),
        ("a.toml", "model.h = 2\nmodel.w = 3\ndata = -1"),
        ("a.JSON", '\ufeff{"model": {"h": 2, "w": 3}, "data": -1}'),
        ("a.json", '{"model.h": 2, "model.w": 3, "data": -1}'),
        ("a.yml", "---\r\nmodel:\r\n  h: 2\r\n  w: 3\r\ndata: -1\r\n"),
    ],
)
def test_files_and_words_give_the_same_layout(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    wanted = Layout(model={"h": 2, "w": 3}, data=-1)
    assert Layout.parse(tmp_path / name) == Layout.parse("model.h=2, model.w=3 data=-1") == wanted


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", b'{"a": 2, "a": 3}', "'a' is repeated"),
        ("a.yaml", b"m: {a: 2}\nm: {b: 2}", "'m' is repeated"),
        ("a.toml", b"a = 2\na = 3\n", "line 2"),
        ("a.yaml", b"a:\n\tb: 2", r"line 2. That line is '\\tb: 2'"),
        ("a.yaml", b"a: &x {b: *x}", "recursive"),
        ("a.yaml", b"[2]", "Expected names"),
        ("a.json", b"[" * 5000, "too deeply"),
        ("a.json", "{}".encode("utf-16"), "not UTF-8"),
        ("a.toml", b" " * 70_000, "at most 64 KiB"),
    ],
    ids=range(9),
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        Layout.parse(tmp_path / name)
