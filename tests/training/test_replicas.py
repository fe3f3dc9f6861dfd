"""Weights that tp replicates stay bit-equal, though each rank rounds its gradient in its own way, as on CUDA."""

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from tests.models import batches, share, tiny_model
from tests.training.test_layouts import CLIP, SGD, assert_matches_one_process


def train_with_noise(layout, zero):
    mesh = rw.init(rw.Layout(**layout), device="cpu")
    trainer = rw.parallelize(tiny_model("qwen3"), mesh, SGD, clip=CLIP, zero=zero, audit_every=1)
    finish, history = trainer._engine.finish, []

    def finish_with_noise():
        finish()
        for local in trainer._sharded_state.parameters:
            if local.tensor.grad is not None:
                local.tensor.grad.mul_(1 + 1e-6 * dist.get_rank())

    trainer._engine.finish = finish_with_noise
    for batch in batches():
        result = trainer.step(share(batch, trainer.data_rank, trainer.data_size))
        history.append((result.loss, result.grad_norm))
    return history, trainer.full_state_dict()


# With 2 key heads, tp=3 and tp=4 copy them. The vocabulary of 61 divides unevenly, which shifts ZeRO's slices.
@pytest.mark.parametrize(("layout", "zero"), [(dict(tp=4), 0), (dict(tp=2, dp=2), 1), (dict(tp=3, dp=2), 3)])
def test_replicas_stay_equal(ranks, layout, zero):
    with torch.random.fork_rng():
        outcomes = ranks.run(rw.Layout(**layout).world_size, train_with_noise, layout, zero)
        assert_matches_one_process(outcomes, "qwen3", True)
