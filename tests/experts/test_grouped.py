"""The grouped operators against loops in float64, and converted experts against transformers' own."""

import copy

import pytest
import torch

import rankwise as rw
from rankwise.ops import patch
from rankwise.ops.experts import Permutation, grouped_linear
from rankwise.ops.wgrad_store import WeightGradStore
from tests.experts.mixtures import mixture
from tests.models import batches


def layer(x, index, scores, weight, bias, transposed):
    permutation = Permutation(index, len(weight))
    rows = grouped_linear(permutation.permute(x), weight, permutation.counts, bias, transposed)
    return permutation.unpermute(rows, scores)


def plain_layer(x, index, scores, weight, bias, transposed):
    outputs = torch.einsum("ti,eio->teo" if transposed else "ti,eoi->teo", x, weight) + bias
    choices = torch.nn.functional.one_hot(index, len(weight) + 1)[..., :-1].to(x.dtype)
    return torch.einsum("tk,tke,teo->to", scores, choices, outputs)


def operands(tokens, width, transposed, dtype):
    torch.manual_seed(tokens)
    index = torch.tensor([0, 2, 3, 4])[torch.randint(4, (tokens, 3))]  # expert 1 is never chosen, and 4 means none
    shapes = (
        (tokens, width),
        (tokens, 3),
        (4, width, width + 5) if transposed else (4, width + 5, width),
        (4, width + 5),
    )
    x, scores, weight, bias = (torch.randn(shape).to(dtype).requires_grad_() for shape in shapes)
    return x, index, scores, weight, bias


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("tokens", "width"), [(0, 3), (1, 3), (7, 9), (170, 131)])
def test_operators_match_float64(tokens, width, dtype, tolerance, transposed):
    given = operands(tokens, width, transposed, dtype)
    exact = [each.detach().double().requires_grad_() if each.requires_grad else each for each in given]
    got, wanted = layer(*given, transposed), plain_layer(*exact, transposed)
    grad = torch.randn(got.shape).to(dtype)
    got.backward(grad)
    wanted.backward(grad.double())
    gradients = [(one.grad, other.grad) for one, other in zip(given, exact, strict=True) if one.requires_grad]
    for one, other in [(got, wanted), *gradients]:
        assert (one - other).norm() <= tolerance * other.norm()


def test_second_derivatives():
    x, index, *rest = operands(3, 2, False, torch.float64)
    assert torch.autograd.gradgradcheck(lambda x, *rest: layer(x, index, *rest, False), (x, *rest), fast_mode=True)


def test_weight_gradients_wait_in_the_store_and_accumulate():
    given = operands(9, 4, False, torch.float32)
    weight, store = given[3], WeightGradStore()
    (wanted,) = torch.autograd.grad(plain_layer(*given, False).sum(), weight)
    for _ in range(2):
        with store:
            layer(*given, False).sum().backward()
        store.flush()
    assert weight.grad is None
    store.pop()
    store.pop()
    torch.testing.assert_close(weight.grad, 2 * wanted)


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_optimized_experts_match_their_own_loop(family):
    plain = mixture(family)
    plain.set_experts_implementation("eager")
    fast = rw.optimize(copy.deepcopy(plain))
    assert patch.Level.KERNEL in patch.levels(fast.model.layers[0].mlp.experts)
    for model in (plain, fast):
        model(**batches(size=40, length=16)[0]).loss.backward()  # enough tokens for the fused gate
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))


def test_experts_with_another_forward_keep_it():
    model = mixture()
    experts = model.model.layers[0].mlp.experts
    experts.forward = lambda hidden, index, weights: hidden
    rw.optimize(model)
    assert not patch.levels(experts)
