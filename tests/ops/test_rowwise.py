"""Each row-wise kernel against torch in float64, on odd shapes and strides, with vectors of 8 and of 16 lanes."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from rankwise.distributed.group import Group
from rankwise.ops import rowwise
from rankwise.ops.activations import GELU_TANH, SILU, gated
from rankwise.ops.cross_entropy import Logits, cross_entropy
from rankwise.ops.rms_norm import rms_norm
from rankwise.ops.rotary import can_rotate, rotary
from rankwise.parallel.tensor.layers import Vocabulary

pytestmark = pytest.mark.usefixtures("lanes", "small_kernels")
quick = settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
dtypes = st.sampled_from([torch.float32, torch.bfloat16])
sizes, widths = st.integers(1, 5), st.sampled_from([2, 3, 7, 8, 16, 17, 31, 33, 50, 97])
layouts = st.sampled_from(["dense", "sliced", "spaced", "reversed"])


def tensor(shape, dtype, layout="dense", scale=1.0):
    values = (scale * torch.randn(shape, generator=torch.Generator().manual_seed(int(sum(shape) * scale)))).to(dtype)
    if layout == "reversed":
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    wide = values.new_full((*shape[:-1], 2 * shape[-1] + 1), torch.nan)
    return {"dense": values, "sliced": wide[..., 1 : shape[-1] + 1], "spaced": wide[..., 1::2]}[layout].copy_(values)


def assert_rounded(found, exact):
    """Within one rounding to its dtype, and fp32's error on the way."""
    error = torch.finfo(found.dtype).eps / 2 * exact.abs() + 1e-5 * max(exact.abs().max(), 1)
    assert ((found.double() - exact).abs() <= error).all()


def assert_same_both_ways(ours, exact, *inputs, layout="dense"):
    leaves, wide = (
        [each.requires_grad_() for each in inputs],
        [each.double().detach().requires_grad_() for each in inputs],
    )
    found, wanted = ours(*leaves), exact(*wide)
    grad = tensor(found.shape or (1,), found.dtype, layout, 1.5).reshape(found.shape)
    assert_rounded(found, wanted)
    for is_recorded in (False, True):  # the second takes torch's operators, which may round several times
        gradients = torch.autograd.grad(found, leaves, grad, retain_graph=True, create_graph=is_recorded)
        if is_recorded and any(each.dtype != torch.float32 for each in (found, *inputs)):
            return
        for pair in zip(gradients, torch.autograd.grad(wanted, wide, grad.double(), retain_graph=True), strict=True):
            assert_rounded(*pair)


@quick
@given(sizes, widths, st.tuples(dtypes, dtypes, dtypes), layouts, st.sampled_from([0.0, 1.0]))
def test_rms_norm(rows, width, kinds, layout, offset):
    assert_same_both_ways(
        lambda x, weight: rms_norm(x, weight, 0.01, offset, kinds[2]),
        lambda x, weight: functional.rms_norm(x, (width,), weight + offset, 0.01),
        tensor((3, rows, width), kinds[0], layout),
        tensor((width,), kinds[1], layout),
        layout=layout,
    )


@quick
@given(sizes, widths, dtypes, layouts, st.booleans(), st.booleans(), st.sampled_from([1.0, 4.0, 100.0]))
def test_activations(rows, width, dtype, layout, is_silu, has_up, scale):
    exact = functional.silu if is_silu else torch.nn.GELU("tanh")
    inputs = tensor((2, rows, width), dtype, layout, scale), tensor((2, rows, width), dtype, layout, 2.0)
    assert_same_both_ways(
        lambda gate, up=None: gated(gate, up, SILU if is_silu else GELU_TANH),
        lambda gate, up=1: exact(gate) * up,
        *inputs[: 1 + has_up],
        layout=layout,
    )


@quick
@given(sizes, sizes, widths, st.tuples(dtypes, dtypes, dtypes), layouts, st.sampled_from([1, 3]))
def test_rotary(heads, tokens, half, kinds, layout, tables):
    x = tensor((3, tokens, heads, 2 * half), kinds[0], layout).transpose(1, 2)
    cos, sin = (tensor((tables, tokens, 2 * half), kinds[1], layout, scale) for scale in (1.0, 2.0))
    turn = torch.kron(torch.tensor([[0, 1], [-1, 0]]), torch.eye(half)).double()
    assert can_rotate(x, cos, sin) and not can_rotate(x, cos[..., 2:], sin[..., 2:])
    assert_same_both_ways(
        lambda x: rotary(x, cos, sin, kinds[2]), lambda x: x * cos[:, None] + x @ turn * sin[:, None], x, layout=layout
    )


@quick
@given(sizes, widths, dtypes, st.sampled_from([1.0, 30.0]))
def test_cross_entropy(rows, width, dtype, scale):
    logits, targets = tensor((rows + 2, width), dtype, scale=scale), torch.arange(rows + 2) % (width - 1)
    logits[-1, -1], targets[0] = -torch.inf, -100
    targets[1] = logits[1].argmax()
    assert rowwise.applies(logits)
    assert_same_both_ways(
        lambda x: cross_entropy(Logits(x, Vocabulary(width, Group())), targets, torch.zeros(()), 0.5),
        lambda x: functional.cross_entropy(x, targets, reduction="sum") / 2,
        logits,
    )


def test_nan_is_not_hidden():
    x = tensor((2, 19), torch.bfloat16)
    x[0, 3] = x[1, 18] = torch.nan
    assert gated(x, None, SILU).isnan().equal(x.isnan())
    assert rms_norm(x, torch.ones(19), 0.1, 0.0, x.dtype).isnan().all()
    assert cross_entropy(Logits(x, Vocabulary(19, Group())), torch.tensor([0, 0]), torch.zeros(()), 1.0).isnan()


@pytest.mark.parametrize("may_defer", [True, False])
def test_cross_entropy_with_a_head_in_several_chunks(monkeypatch, may_defer):
    monkeypatch.setattr("rankwise.ops.cross_entropy._CHUNK_BYTES", 1)
    x, weight = (tensor(shape, torch.float32).requires_grad_() for shape in ((12, 4), (19, 4)))
    targets = torch.arange(12)
    loss = cross_entropy(Logits(x, Vocabulary(19, Group()), weight), targets, torch.zeros(()), 1.0, may_defer)
    wanted = functional.cross_entropy(x @ weight.t(), targets, reduction="sum")
    torch.testing.assert_close(*([*torch.autograd.grad(each, (x, weight)), each] for each in (loss, wanted)))


def test_bits_do_not_depend_on_the_threads(monkeypatch):
    x = tensor((263, 530), torch.bfloat16)
    weight = tensor((530,), torch.float32).requires_grad_()

    def results(threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        return torch.autograd.grad(rms_norm(x, weight, 0.1, 0.0, torch.float32), weight, x.float())

    assert all(map(torch.equal, results(4), results(1)))
