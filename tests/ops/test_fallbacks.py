"""Wherever a fast path's assumptions fail, a converted layer gives what torch's own does, on every kernel."""

import copy

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional

from rankwise.ops.layers import convert


def assert_same_when_converted(use, layer=None):
    torch.manual_seed(0)
    layer, x = layer or nn.Linear(32, 48), torch.randn(20, 32)
    converted = copy.deepcopy(layer)
    convert(converted)
    torch.testing.assert_close(use(converted, x.clone()), use(layer, x.clone()), atol=1e-4, rtol=1e-4)


BIASES = {
    "a column": lambda table: table[:, 1],
    "expanded": lambda table: table[0, :1].expand(48),
    "one value": lambda table: table[0, :1],
    "a row matrix": lambda table: table[None, :, 0].contiguous(),
    "a lazy negation": lambda table: torch._neg_view(table[:, 0].contiguous()),
}


@pytest.mark.parametrize("bias", BIASES)
def test_a_bias_that_is_not_a_dense_vector(kernel, bias):
    def use(layer, x):
        table = torch.arange(96.0).view(48, 2).requires_grad_()
        output = torch.func.functional_call(layer, {"bias": BIASES[bias](table)}, x)
        return output, torch.autograd.grad(output.sin().sum(), table)

    assert_same_when_converted(use)


def tangent(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.cos()))).tangent


def tangent_without_grad(layer, x):
    with torch.no_grad():
        return tangent(layer, x)


def tangent_of_the_bias(layer, x):
    with forward_ad.dual_level():
        bias = forward_ad.make_dual(layer.bias, torch.ones(48))
        return forward_ad.unpack_dual(torch.func.functional_call(layer, {"bias": bias}, x)).tangent


def tangent_through_backward(layer, x):
    output = layer(x.requires_grad_())
    with forward_ad.dual_level():
        (gradient,) = torch.autograd.grad(output, x, forward_ad.make_dual(output.detach(), output.detach().cos()))
        return forward_ad.unpack_dual(gradient).tangent


def batched_backward(layer, x):
    return torch.autograd.functional.jacobian(lambda x: layer(x).sum(1), x, vectorize=True)


def hessian_vector_product(layer, x):
    (gradient,) = torch.autograd.grad(layer(x).sin().sum(), layer.weight, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), layer.parameters())


def per_sample_gradients(layer, x):
    loss = torch.func.grad(lambda weights, row: torch.func.functional_call(layer, weights, row).sin().sum())
    return torch.vmap(loss, (None, 0))(dict(layer.named_parameters()), x)


class DoubleLinear(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return 2 * result if func is functional.linear else result


def under_a_function_mode(layer, x):
    with DoubleLinear():
        return layer(x)


def with_a_patched_function(layer, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(functional, "linear", lambda *arguments: 2 * torch._C._nn.linear(*arguments))
        return layer(x)


def with_a_patched_class(layer, x):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight.sign().t())
        return layer(x)


def one_vector(layer, x):
    return layer(x[0])


@pytest.mark.parametrize(
    "use",
    [
        tangent,
        tangent_without_grad,
        tangent_of_the_bias,
        tangent_through_backward,
        batched_backward,
        hessian_vector_product,
        per_sample_gradients,
        under_a_function_mode,
        with_a_patched_function,
        with_a_patched_class,
        one_vector,
    ],
)
def test_linear(kernel, use):
    assert_same_when_converted(use)


@pytest.mark.parametrize("option", [{"padding_idx": -1}, {"max_norm": 0.5}, {"scale_grad_by_freq": True}], ids=str)
def test_embedding_options_set_after_conversion(option):
    def use(layer, _):
        vars(layer).update(option)
        output = layer(torch.tensor([4, 1, 1, 0]))
        return output, torch.autograd.grad(output.sin().sum(), layer.weight)

    assert_same_when_converted(use, nn.Embedding(5, 3))
