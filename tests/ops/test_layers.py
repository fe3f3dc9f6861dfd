import copy
import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

import rankwise as rw
from rankwise.hf.models import HF_LAYERS
from rankwise.ops.layers import convert
from tests.models import batches, tiny_model

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
INPUTS = {
    "vector": lambda: torch.randn(96),
    "matrix": lambda: torch.randn(300, 96),
    "columns": lambda: torch.randn(96, 37).t(),
    "batch": lambda: torch.randn(3, 17, 96),
    "transposed batch": lambda: torch.randn(17, 3, 96).transpose(0, 1),
    "strided": lambda: torch.randn(2, 3, 5, 192)[..., ::2],
    "empty": lambda: torch.randn(0, 4, 96),
}


def twins(bias=True, features=80, **factory):
    torch.manual_seed(0)
    plain, split = nn.Linear(96, features, bias, **factory), rw.SplitLinear(96, features, bias, **factory)
    split.load_state_dict(plain.state_dict())
    return plain, split


def results(layer, x, deferred=False, apply=lambda layer, x: layer(x)):
    x = x.detach().requires_grad_()
    store = rw.WeightGradStore()
    with store if deferred else nullcontext():
        output = apply(layer, x)
    torch.manual_seed(1)
    output.backward(torch.randn(output.shape).to(output))
    store.flush()
    store.pop()
    return [output, x.grad, *(parameter.grad for parameter in layer.parameters())]


assert_bit_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("form", INPUTS)
def test_bit_equal_to_linear(form, dtype, device):
    for bias in (True, False):
        for features in (80, 1):
            for deferred in (True, False):
                plain, split = twins(bias, features, dtype=dtype, device=device)
                x = INPUTS[form]().to(device, dtype)
                assert_bit_equal(results(split, x, deferred), results(plain, x))


@pytest.mark.parametrize("deferred", [True, False])
def test_bit_equal_to_conv1d(deferred):
    plain, split, x = Conv1D(80, 96), rw.SplitConv1D(80, 96), torch.randn(3, 17, 96)
    split.load_state_dict(plain.state_dict())
    assert_bit_equal(results(split, x, deferred), results(plain, x))


@pytest.mark.parametrize("deferred", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_main_grad_takes_the_gradient(dtype, deferred):
    plain, split = twins(dtype=dtype)
    split.weight.main_grad = torch.zeros(80, 96)
    x = torch.randn(700, 96, dtype=dtype)
    results(plain, x), results(split, x, deferred)
    assert split.weight.grad is None
    assert_bit_equal(split.weight.main_grad, plain.weight.grad.float())


def under_autocast(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        return layer(x)


USES = {
    "autocast": under_autocast,
    "checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=False),
    "reentrant checkpoint": lambda layer, x: checkpoint(layer, x, use_reentrant=True),
    "twice": lambda layer, x: layer(layer(x).tanh()),
    "weight used elsewhere": lambda layer, x: layer(x) @ layer.weight,
    "output changed in place": lambda layer, x: layer(x).relu_(),
    "transposed gradient": lambda layer, x: layer(x).transpose(0, 1),
}


@pytest.mark.parametrize("use", USES)
def test_deferring_is_right_in_any_use(use):
    plain, split = twins(features=96)
    x = torch.randn(3, 17, 96)
    assert_bit_equal(results(split, x, True, USES[use]), results(plain, x, apply=USES[use]))


@pytest.mark.parametrize("trains", [True, False])
def test_bit_equal_where_neither_input_nor_gradient_is_contiguous(trains):
    layers, x = twins(), INPUTS["transposed batch"]()
    for layer in layers:
        layer.weight.requires_grad_(trains)
    assert_bit_equal(*(results(layer, x, True, lambda layer, x: layer(x).transpose(0, 2)) for layer in layers))


def test_batches_run_oldest_first_and_release_their_activations():
    _, layer = twins()
    store, alive = rw.WeightGradStore(), []
    gc.disable()
    try:
        for scale in (1.0, 2.0):
            x = torch.full((1, 96), scale)
            with store:
                layer(x).sum().backward()
            store.flush()
            alive.append(weakref.ref(x.untyped_storage()))
        del x
        assert layer.weight.grad is None and layer.bias.grad is not None
        store.pop()
        assert layer.weight.grad.unique().tolist() == [1.0]
        assert [reference() is None for reference in alive] == [True, False]
    finally:
        gc.enable()
    store.pop()
    assert layer.weight.grad.unique().tolist() == [3.0]
    with pytest.raises(rw.TrainingError, match="flush"):
        store.pop()


def test_stepping_with_gradients_pending_raises_until_they_are_cleared():
    _, layer = twins()
    optimizer, before = torch.optim.SGD(layer.parameters(), lr=1), layer.bias.detach().clone()
    with rw.WeightGradStore() as store:
        layer(torch.randn(2, 96)).sum().backward()
    with pytest.raises(rw.TrainingError, match="pending"):
        optimizer.step()
    assert torch.equal(layer.bias, before)
    store.clear()
    optimizer.step()
    assert layer.weight.grad is None and not torch.equal(layer.bias, before)


@pytest.mark.parametrize("which", ["input", "gradient"])
def test_a_tensor_overwritten_before_pop_is_reported(which):
    _, layer = twins()
    tensors = {"input": torch.randn(2, 96), "gradient": torch.randn(2, 80)}
    with rw.WeightGradStore() as store:
        layer(tensors["input"]).backward(tensors["gradient"])
    store.flush()
    tensors[which].zero_()
    with pytest.raises(rw.TrainingError, match="in place"):
        store.pop()


def test_autograd_grad_and_second_derivatives_leave_nothing_behind():
    def derivatives(layer):
        x = torch.ones(2, 96, requires_grad=True)
        (of_input,) = torch.autograd.grad(layer(x).square().sum(), x, create_graph=True)
        return of_input, torch.autograd.grad(of_input.square().sum() + layer(x).sum(), layer.weight)

    plain, split = twins()
    with rw.WeightGradStore() as store:
        torch.testing.assert_close(derivatives(split), derivatives(plain))
    store.flush()
    store.pop()
    assert split.weight.grad is None


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_converted_model_writes_equal_gradients_to_its_sinks(family, kernel):
    plain = tiny_model(family)
    plain.get_input_embeddings().padding_idx = 3
    model = copy.deepcopy(plain)
    convert(model, HF_LAYERS)
    buffers = {}

    def sink(weight):
        fresh = weight not in buffers
        return buffers.setdefault(weight, torch.full_like(weight, torch.nan)), fresh

    for weight in model.parameters():
        weight.grad_sink = partial(sink, weight)
    for batch in batches(2):
        plain(**batch).loss.backward()
        model(**batch).loss.backward()
    for weight, wanted in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(buffers[weight] if weight.dim() == 2 else weight.grad, wanted.grad)
