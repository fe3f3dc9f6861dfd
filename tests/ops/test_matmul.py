"""Small integers multiply exactly in any order, so every kernel must give the very same result."""

import itertools

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from rankwise.ops.layers import convert
from rankwise.ops.matmul import matmul, matmul_into

SHAPES = [(1, 1, 1), (8, 4, 32), (64, 256, 96), (63, 19, 33), (37, 515, 95), (300, 258, 49)]


def integers(*shape):
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).float()


def layouts(rows, columns):
    yield integers(rows, columns)
    yield integers(columns, rows).t()
    yield integers(rows + 1, columns + 3)[1:, 3:]
    yield integers(rows, 2 * columns)[:, ::2]
    yield integers(1, columns).expand(rows, columns)


def check_every_layout(rows, depth, columns):
    bias = integers(columns)
    for left, right in itertools.product(layouts(rows, depth), layouts(depth, columns)):
        wanted = left @ right
        assert matmul(left, right, bias).equal(wanted + bias)
        guarded = torch.full((rows + 2, columns), torch.nan)
        matmul_into(guarded[1:-1], left, right, add=False)
        matmul_into(guarded[1:-1], left, right, add=True)
        assert guarded[1:-1].equal(2 * wanted) and guarded[[0, -1]].isnan().all()


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_every_layout(kernel, shape):
    check_every_layout(*shape)


def test_a_value_that_is_not_finite_spoils_only_its_own_row(kernel):
    left, right = integers(2, 5, 7), integers(7, 9)
    left[1, 2, 6] = torch.inf
    torch.testing.assert_close(matmul(left, right), left @ right, equal_nan=True)


def test_wrong_shapes_raise(kernel):
    for right, bias in [(integers(8, 9), None), (integers(7, 9), integers(5))]:
        with pytest.raises(RuntimeError):
            matmul(integers(5, 7), right, bias)


def test_bf16_without_its_instructions_is_widened(kernel, monkeypatch):
    monkeypatch.setattr("rankwise.ops.matmul.has_fast_bf16", lambda: False)
    left, right, out = integers(20, 900).abs(), integers(900, 30).abs(), torch.empty(20, 30)
    assert matmul(left.bfloat16(), right.bfloat16()).equal((left @ right).bfloat16())
    matmul_into(out, left.bfloat16(), right.bfloat16(), add=False)
    assert out.equal(left @ right)


def test_bf16_dot_product_sums_into_fp32_unrounded(dot_product):
    left, right, out = integers(900, 20).abs().t(), integers(900, 30).abs(), torch.ones(20, 30)
    matmul_into(out, left.bfloat16(), right.bfloat16(), add=True)
    assert out.equal(left @ right + 1)
    assert matmul(left + 1 / 1024, right.bfloat16(), dtype=torch.float32).equal((left + 1 / 1024) @ right)
    assert [each.is_paired for each in dot_product] == [True, False]


def test_with_amx_torch_multiplies_in_blocks(dot_product, monkeypatch):
    for name, value in dict(has_amx=lambda: True, _BLOCK_ELEMENTS=50, _MIN_BLOCK_ROWS=1).items():
        monkeypatch.setattr(f"rankwise.ops.matmul.{name}", value)
    left, right, out = integers(9, 23).t(), integers(9, 7), torch.ones(23, 7)
    matmul_into(out, left.bfloat16(), right.bfloat16(), add=True)
    assert out.equal(left @ right + 1) and not dot_product


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_tools_that_watch_torch_still_see_the_matmul(kernel):
    layer, x = nn.Linear(7, 9), integers(5, 7)
    convert(layer)
    with FlopCounterMode(display=False) as counter:
        layer(x)
    assert counter.get_total_flops() == 2 * 5 * 7 * 9
    with torch.no_grad():
        torch.testing.assert_close(torch.jit.trace(layer, x)(x + 1), layer(x + 1))
