"""The LoRA operator against its formula in float64."""

import pytest
import torch

from rankwise.ops.lora import lora_linear
from rankwise.ops.wgrad_store import WeightGradStore

FP32, BF16 = torch.float32, torch.bfloat16


def operands(dtype=FP32, low_dtype=FP32):
    """The input, which is not dense, the two factors, and the frozen weight and bias."""
    torch.manual_seed(0)
    trained = (
        torch.randn(7, 3, 37, dtype=dtype).transpose(0, 1),
        *(torch.randn(each, dtype=low_dtype) for each in ((5, 37), (19, 5))),
    )
    return [
        *(each.requires_grad_() for each in trained),
        torch.randn(19, 37, dtype=dtype),
        torch.randn(19, dtype=dtype),
    ]


def ours(x, down, up, weight, bias, drop=lambda x: x):
    return lora_linear(x, drop(x), weight.t().contiguous(), bias, True, down, up, 0.5)


def formula(*tensors, drop=lambda x: x):
    x, down, up, weight, bias = (each.double() for each in tensors)
    return x @ weight.t() + bias + 0.5 * drop(x) @ down.t() @ up.t()


def assert_near(found, wanted, tolerance):
    for each, exact in zip(found, wanted, strict=True):
        assert (each - exact).double().norm() <= tolerance * exact.double().norm()


@pytest.mark.parametrize("options", [{}, {"drop": torch.relu}], ids=["plain", "dropout"])
@pytest.mark.parametrize(
    ("dtypes", "autocast"), [((FP32, FP32), False), ((FP32, FP32), True), ((BF16, FP32), False), ((BF16, BF16), False)]
)
def test_values_and_gradients(dot_product, dtypes, autocast, options):
    tensors, is_bf16 = operands(*dtypes), autocast or BF16 in dtypes
    with torch.autocast("cpu", enabled=autocast):
        out = ours(*tensors, **options)
    assert out.dtype == (BF16 if is_bf16 else FP32)
    results = [
        [each, *torch.autograd.grad(each, tensors[:3], out.detach())] for each in (out, formula(*tensors, **options))
    ]
    assert_near(*results, 0.02 if is_bf16 else 1e-5)
    assert any(each.is_paired for each in dot_product) == is_bf16


@pytest.mark.parametrize("options", [{}, {"drop": torch.relu}], ids=["plain", "dropout"])
def test_second_derivative(options):
    tensors = operands()

    def second(function):
        first = torch.autograd.grad(function(*tensors, **options).square().sum(), tensors[:3], create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in first), tensors[:3])

    assert_near(second(ours), second(formula), 1e-5)


def test_gradients_of_the_factors_can_be_deferred():
    tensors = operands()
    with WeightGradStore() as store:
        ours(*tensors).add_(1).sum().backward()
    assert tensors[1].grad is tensors[2].grad is None
    store.flush()
    store.pop()
    assert_near([each.grad for each in tensors[:3]], torch.autograd.grad(formula(*tensors).sum(), tensors[:3]), 1e-5)
