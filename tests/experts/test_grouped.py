"""The grouped operators against loops in float64, and converted experts against transformers' own."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

import rankwise as rw
from rankwise.ops import patch
from rankwise.ops.activations import SILU
from rankwise.ops.experts import Permutation, gated_experts, grouped_linear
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


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("chosen", "create_graph"), [([0, 2, 3, 4], False), ([0, 2, 3, 4], True), ([4], False)])
def test_fused_experts_match_float64(dtype, tolerance, chosen, create_graph):
    torch.manual_seed(0)
    index = torch.tensor(chosen)[torch.randint(len(chosen), (170, 3))]
    index[0, 0] = 1 if len(chosen) > 1 else 4  # a group of one row
    shapes = (170, 131), (170, 3), (4, 2 * 67, 131), (4, 131, 67)
    given = [(torch.randn(shape) / 3).to(dtype).requires_grad_() for shape in shapes]
    x, scores, gate_up, down = exact = [each.detach().double().requires_grad_() for each in given]
    gate, up = torch.einsum("ti,eoi->teo", x, gate_up).chunk(2, -1)
    shares = (scores[..., None] * torch.nn.functional.one_hot(index, 5)[..., :-1]).sum(1)
    wanted = torch.einsum("te,teh,eoh->to", shares, torch.nn.functional.silu(gate) * up, down)
    got, grad = gated_experts(*given, Permutation(index, 4), SILU), torch.randn(170, 131).to(dtype)
    gradients = torch.autograd.grad(got, given, grad, create_graph=create_graph)
    for one, other in zip((got, *gradients), (wanted, *torch.autograd.grad(wanted, exact, grad.double())), strict=True):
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


@pytest.mark.parametrize("family", ["qwen2_moe", "gpt_oss"])
def test_lora_on_experts_builds_no_table(family):
    stacked = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=3, target_modules=[], target_parameters=stacked, init_lora_weights=False)
    plain = get_peft_model(mixture(family), config)
    fast, batch, saved = rw.optimize(copy.deepcopy(plain)), batches()[0], []
    plain(**batch).loss.backward()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda same: same):
        fast(**batch).loss.backward()
    torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))
    tables = {weight.data_ptr(): weight.shape for weight in fast.parameters() if weight.dim() == 3}
    assert set() < {each.data_ptr() for each in saved if each.shape in tables.values()} <= set(tables)


def test_experts_with_another_forward_keep_it():
    model = mixture()
    experts = model.model.layers[0].mlp.experts
    experts.forward = lambda hidden, index, weights: hidden
    rw.optimize(model)
    assert not patch.levels(experts)
