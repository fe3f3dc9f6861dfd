"""Which ranks share each role."""

import pytest

import rankwise as rw
from rankwise.distributed.roles import role_ranks


def test_a_role_joins_the_ranks_that_differ_only_along_its_axes():
    layout = rw.Layout(tp=2, dp=2, pp=2)
    assert role_ranks(layout, "data") == [[0, 2], [1, 3], [4, 6], [5, 7]]
    assert role_ranks(layout, "same_batch") == [[0, 1, 4, 5], [2, 3, 6, 7]]
    assert role_ranks(layout, "pipeline") == [[0, 4], [1, 5], [2, 6], [3, 7]]


def test_axes_may_be_left_out_or_nested():
    layout = rw.Layout(dp={"near": 2, "far": 2})
    assert role_ranks(layout, "gradient") == [[0, 1, 2, 3]]
    assert role_ranks(layout, "tensor") == [[0], [1], [2], [3]]


def test_ranks_on_an_unknown_axis_are_refused():
    with pytest.raises(rw.InputError, match="alone, not dp=2 other=2"):
        role_ranks(rw.Layout(dp=2, other=2), "data")
