"""The tables of right results, against sums made directly from each rank's input."""

from dataclasses import replace
from functools import reduce

import pytest
import torch

from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.data import PERIOD, Data

CPU = torch.device("cpu")


def inputs(data, case):
    rows = torch.empty(data.world, case.count, dtype=case.dtype)
    for rank, row in enumerate(rows):
        data.fill_input(case, rank, row)
    return rows


@pytest.mark.parametrize("world", [9, 300])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int8, torch.uint8], ids=str)
def test_whole_numbers_add_exactly_in_their_own_dtype(dtype, world):
    data, case = Data(0, world, CPU), Case("all_reduce", dtype, (2000,), draw=5)
    rows = inputs(data, case)
    in_turn = reduce(torch.add, rows.flip(0))
    assert torch.equal(in_turn.double(), rows.double().sum(0))
    assert data.matches(case, 0, in_turn[None])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_the_bound_passes_any_order_and_fails_a_missing_rank(dtype):
    data, case = Data(0, 5, CPU), Case("all_reduce", dtype, (PERIOD + 7,), kind="float")
    rows = inputs(data, case)
    assert not data.wrong(case, 0, reduce(torch.add, rows.flip(0))[None]).any()
    assert data.wrong(case, 0, reduce(torch.add, rows[1:])[None]).float().mean() > 0.99
    assert data.wrong(case, 0, torch.full_like(rows[:1], torch.nan)).all()


def test_inputs_vary_by_rank_position_call_seed_and_group():
    data, case = Data(0, 2, CPU), Case("all_reduce", torch.bfloat16, (1000,))
    first, other_rank = inputs(data, case)
    others = (inputs(data, replace(case, draw=1)), inputs(Data(1, 2, CPU), case), inputs(Data(0, 2, CPU, 2), case))
    for other in (other_rank, first.roll(1), *(rows[0] for rows in others)):
        assert (first == other).float().mean() < 0.05
