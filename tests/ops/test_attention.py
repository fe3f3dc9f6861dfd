"""The attention operator against its definition in float64, in every variant that this processor can run or emulate."""

import random

import pytest
import torch

import rankwise.ops.attention as operator
from rankwise.errors import InputError
from rankwise.ops.attention import Mask, attention, causal_mask, cpu, document_starts
from rankwise.ops.variant import Variant

VARIANTS = {"torch": None, "8 lanes": Variant(8), "16 lanes": Variant(16), "bf16 pairs": Variant(16, True, True)}


@pytest.fixture(params=[*VARIANTS, "native"])
def dtypes(request, monkeypatch):
    """Sends attention to one variant, and gives the dtypes that it takes."""
    if request.param == "native":
        if cpu.choose_variant(torch.bfloat16, False) != Variant(16, True):
            pytest.skip("this processor has no bf16 dot product")
        return [torch.bfloat16]
    monkeypatch.setattr(operator, "choose_variant", lambda *_: VARIANTS[request.param])
    return [torch.bfloat16] if request.param == "bf16 pairs" else [torch.float32, torch.bfloat16]


def definition(query, key, value, seen, scale, softcap=None, sinks=None, kept=1):
    key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    scores = scale * query @ key.mT
    weights = (softcap * torch.tanh(scores / softcap) if softcap else scores).exp() * seen
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp().view(-1, 1, 1))
    return ((weights / total.where(total > 0, 1) * kept) @ value).transpose(1, 2)


def strided(draw, shape, dtype):
    """With its axes in any order in memory, and gaps between them."""
    order = draw.sample(range(4), 4) if draw.random() < 0.2 else [*draw.sample(range(3), 3), 3]
    whole = torch.randn([shape[axis] + draw.randint(0, 1) for axis in order]).to(dtype)
    return whole.permute([order.index(axis) for axis in range(4)])[tuple(slice(-size, None) for size in shape)]


def random_mask(draw, rows, length, keys):
    """A mask, and what it means."""
    index, kind = torch.arange(keys), draw.choice(["none", "any", "causal", "causal"])
    if kind == "none":
        return None, torch.ones(1, 1, length, keys)
    visible = torch.rand(rows, keys) < 0.8 if draw.random() < 0.4 else None
    if kind == "any":
        start = torch.randint(-3, keys + 3, (draw.choice([1, rows]), length))
        stop = start + torch.randint(-2, draw.choice([5, keys + 5]), start.shape)
        mask, seen = Mask(start, stop, visible), (index >= start[..., None]) & (index < stop[..., None])
    else:
        queries = torch.randperm(keys).repeat(length)[:length].sort().values
        positions, window = torch.randint(draw.choice([9, 90, 9999]), (rows, keys)), draw.choice([None, 1, 7, 70])
        mask, numbers = causal_mask(queries, document_starts(positions), window, visible), (positions == 0).cumsum(1)
        distance = queries[:, None] - index
        seen = (numbers[:, queries, None] == numbers[:, None]) & (distance >= 0) & (distance < (window or keys))
    return mask, (seen if visible is None else seen & visible[:, None])[:, None]


def results(function, inputs, grad):
    inputs = [each.detach().requires_grad_() for each in inputs]
    out = function(*inputs)
    return out, *torch.autograd.grad(out, inputs, grad.to(out.dtype))


def assert_near(found, wanted, dtype):
    for ours, exact in zip(found, wanted, strict=True):
        limit = (3e-6 if dtype == torch.float32 else 2e-2) * (exact.norm() + exact.numel() ** 0.5 * 0.3)
        assert ours.shape == exact.shape and (ours.double() - exact).norm() <= limit


def test_any_shapes_strides_masks_and_options(dtypes, monkeypatch):
    for seed in range(30):
        draw = random.Random(seed)
        torch.manual_seed(seed)
        rows, key_heads, group = draw.randint(1, 2), draw.randint(1, 2), draw.randint(1, 3)
        length, keys = (draw.choice([1, 5, 33, 64, 129, 270]) for _ in range(2))
        width, value_width = (draw.choice([1, 7, 32, 40, 64]) for _ in range(2))
        value_width = draw.choice([width, value_width])
        dtype, threads = draw.choice(dtypes), draw.choice([1, 3])
        monkeypatch.setattr(cpu, "_threads", lambda threads=threads: threads)
        shapes = (key_heads * group, length, width), (key_heads, keys, width), (key_heads, keys, value_width)
        inputs = [strided(draw, (rows, *shape), dtype) for shape in shapes]
        inputs += [torch.randn(key_heads * group)] * (draw.random() < 0.4)
        grad = strided(draw, (rows, length, key_heads * group, value_width), dtype)
        (mask, seen), softcap = random_mask(draw, rows, length, keys), draw.choice([None, None, 1.5, 50.0])
        scale = draw.choice([1, 1.7]) * width**-0.5

        def ours(query, key, value, sinks=None, mask=mask, scale=scale, softcap=softcap):
            return attention(query, key, value, mask, scale=scale, softcap=softcap, sinks=sinks)

        def exact(query, key, value, sinks=None, seen=seen, scale=scale, softcap=softcap):
            return definition(query, key, value, seen, scale, softcap, sinks)

        assert_near(results(ours, inputs, grad), results(exact, [each.double() for each in inputs], grad), dtype)


def test_backward_drops_what_forward_dropped(dtypes):
    torch.manual_seed(0)
    dtype, length = dtypes[0], 96
    inputs = [torch.randn(2, heads, length, 16).to(dtype) for heads in (2, 1, 1)]
    grad = torch.randn(2, length, 2, 16).to(dtype)

    def ours(query, key, value, seed=1):
        torch.manual_seed(seed)
        return attention(query, key, value, dropout=0.25)

    identity = torch.eye(length, dtype=dtype).expand(2, 1, -1, -1)
    kept, other = (ours(inputs[0] * 0, inputs[1], identity, seed).transpose(1, 2) != 0 for seed in (1, 2))
    assert kept.double().mean() == pytest.approx(0.75, abs=0.01)
    for neighbour in (other, *(kept.roll(1, axis) for axis in range(4))):
        assert (kept & neighbour).double().mean() == pytest.approx(0.75**2, abs=0.015)
    wanted = results(lambda *each: definition(*each, 1, 0.25, kept=kept / 0.75), [x.double() for x in inputs], grad)
    assert_near(results(ours, inputs, grad), wanted, dtype)


def test_huge_scores_are_exact_and_nan_spreads(dtypes):
    query, key, value = (torch.randn(1, 1, 70, 8, generator=torch.Generator().manual_seed(n)) for n in range(3))
    query, key, value = (each.to(dtypes[0]) for each in (query * 1e6, key, value))
    best = (query.double() @ key.double().mT).argmax(-1).flatten()
    torch.testing.assert_close(attention(query, key, value)[0, :, 0], value[0, 0, best])
    key[0, 0, 3, 0] = torch.nan
    for softcap in (None, 5.0):
        assert attention(query, key, value, softcap=softcap).isnan().all()


def test_threads_repeat_their_bits():
    inputs, grad = [torch.randn(1, heads, 300, 32) for heads in (3, 1, 1)], torch.randn(1, 300, 3, 32)
    mask, before = causal_mask(torch.arange(300)), torch.get_num_threads()
    alone = results(lambda *each: attention(*each, mask), inputs, grad)
    torch.set_num_threads(2)
    try:
        first, second = (results(lambda *each: attention(*each, mask), inputs, grad) for _ in range(2))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, first, second))
    torch.testing.assert_close(first, alone)


def test_a_second_derivative():
    def penalty_grad(function, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)

    x, mask = torch.randn(1, 2, 9, 4), causal_mask(torch.arange(9))
    wanted = penalty_grad(lambda x: definition(x, x, x, torch.ones(9, 9).tril(), 0.5), x.double())
    assert_near(penalty_grad(lambda x: attention(x, x, x, mask), x), wanted, torch.float32)


def test_what_is_saved_grows_with_length_not_its_square(dtypes):
    def saved_bytes(length):
        x, sizes = torch.randn(1, 1, length, 8, dtype=dtypes[0], requires_grad=True), {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            attention(x, x, x, causal_mask(torch.arange(length), window=400), softcap=9.0)
        return sum(sizes.values())

    assert 0 < saved_bytes(1024) <= 2 * saved_bytes(512)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key": torch.ones(1, 3, 5, 4), "value": torch.ones(1, 3, 5, 4)}, "key heads that divide"),
        ({"mask": causal_mask(torch.arange(4))}, r"\(1, 4\), where \(1, 5\)"),
        ({"sinks": torch.ones(3)}, "each of the 2 heads"),
        ({"dropout": 2.0}, "from 0 to 1"),
    ],
)
def test_arguments_that_do_not_fit_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        attention(**dict.fromkeys(("query", "key", "value"), torch.ones(1, 2, 5, 4)) | options)
