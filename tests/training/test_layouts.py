"""Every mix of tp, dp, ZeRO and pp against plain one-process training."""

from functools import partial

import pytest
import torch

import rankwise as rw
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)
CLIP = 0.5


def train(layout, family, tied, settings, device="cpu"):
    mesh = rw.init(rw.Layout(**{"dp": 1, **layout}), device=device)
    # Only rank 0's weights count, however the others were seeded.
    model = tiny_model(family, tied=tied, seed=mesh.rank())
    trainer = rw.parallelize(model, mesh, SGD, clip=CLIP, audit_every=3, **settings)
    results = [trainer.step(share(batch, trainer.data_rank, trainer.data_size)) for batch in batches()]
    return [(result.loss, result.grad_norm) for result in results], trainer.full_state_dict()


def case(family="llama", tied=True, **choices):
    layout = {axis: choices.pop(axis) for axis in list(choices) if axis in ("tp", "dp", "pp")}
    name = "-".join([family, "tied" if tied else "untied", *(f"{k}={v}" for k, v in (layout | choices).items())])
    return pytest.param(layout, family, tied, choices, id=name)


MATRIX = [
    case(microbatches=5),
    case("gpt2", dp=2),
    case(dp=3, microbatches=2),
    case("gpt2", dp=3, zero=1),
    case("qwen3", dp=4, zero=2, microbatches=4, recompute=True),
    case("gemma2", dp=3, zero=3, microbatches=2, recompute=True),
    case("gpt2", tp=2, dp=2, zero=1),
    case("qwen3", False, dp=2, tp=3, zero=3, microbatches=2),
    case("gemma2", tp=2, pp=2, microbatches=3, recompute=True),
    *(case("gpt2", dp=2, pp=2, zero=zero, schedule="zb-h1", microbatches=3) for zero in range(4)),
    case(pp=2, dp=2, zero=3, schedule="zb-v", microbatches=4, recompute=True),
    case("qwen3", False, pp=3, dp=2, zero=2, schedule="interleaved", microbatches=2),
    case("gpt2", tp=2, dp=2, pp=2, zero=1, schedule="1f1b", microbatches=2),
    case(tp=2, dp=2, pp=2, zero=3, schedule="zb-v", microbatches=4),
]


def assert_matches_one_process(outcomes, family, tied):
    reference = tiny_model(family, tied=tied)
    wanted = train_in_one_process(reference, batches(), SGD, CLIP)
    assert all(norm > CLIP for _, norm in wanted), "clipping must be active"
    history, weights = outcomes[0]
    torch.testing.assert_close(history, wanted, rtol=1e-5, atol=1e-5)
    assert all(other == (history, {}) for other in outcomes[1:])
    assert_same_weights(weights, reference.state_dict())


def world_of(layout):
    return rw.Layout(**{"dp": 1, **layout}).world_size


def on_gloo(each):
    is_large = world_of(each.values[0]) > 3
    return pytest.param(*each.values, "gloo", id=f"{each.id}-gloo", marks=[pytest.mark.slow] * is_large)


@pytest.mark.parametrize(
    ("layout", "family", "tied", "settings", "backend"),
    [*(pytest.param(*each.values, "rankwise", id=each.id) for each in MATRIX), *map(on_gloo, MATRIX)],
)
def test_layout_matches_one_process(ranks, layout, family, tied, settings, backend):
    outcomes = ranks.run(world_of(layout), train, layout, family, tied, settings, backend=backend)
    assert_matches_one_process(outcomes, family, tied)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "family", "tied", "settings"), MATRIX)
def test_layout_matches_one_process_on_cuda(ranks, layout, family, tied, settings):
    outcomes = ranks.run(world_of(layout), train, layout, family, tied, settings, "cuda")
    assert_matches_one_process(outcomes, family, tied)
