"""Optimizers that need whole tensors, and lists of optimizers, against the same ones in one plain process."""

from functools import partial
from unittest import mock

import pytest
import torch

import rankwise as rw
from rankwise.parallel.data import whole_matrix
from tests.experts.mixtures import mixture
from tests.models import assert_same_weights, batches, share, tiny_model


class PolarDescent(torch.optim.Optimizer):
    """Muon's idea in float64. Muon itself rounds to bf16, which turns a last-bit difference into a visible one."""

    def __init__(self, parameters, lr=0.02):
        super().__init__(parameters, dict(lr=lr))
        self.updates = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for matrix in (each for each in group["params"] if each.grad is not None):
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                x = momentum.mul_(0.9).add_(matrix.grad).double()
                x = x / x.norm()
                for _ in range(3):
                    x = 1.5 * x - 0.5 * x @ x.T @ x
                matrix.mul_(0.99).sub_(x.float(), alpha=group["lr"] * matrix.shape[0] / matrix.shape[1])
                self.updates += 1


def polar_and_sgd(parameters):
    matrices, others = ([each for each in parameters if (each.ndim == 2) == side] for side in (True, False))
    return [PolarDescent(matrices), torch.optim.SGD(others, lr=0.1, momentum=0.5)]


def adafactor(parameters):
    return [torch.optim.Adafactor(parameters, lr=0.01, eps=(1e-6, 1e-3))]


def build(family):
    return mixture(family, experts=3) if family == "gpt_oss" else tiny_model(family, layers=2)


DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.7)


def in_one_process(family, factory):
    model = build(family)
    optimizers = factory(list(model.parameters()))
    schedulers = list(map(DECAY, optimizers))
    for batch in batches():
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for each in (*optimizers, *schedulers):
            each.step()
        model.zero_grad()
    return model.state_dict()


def train_and_change_layout(family, factory, layouts, folder):
    """A step at each layout, with a checkpoint between them."""
    updates = []
    for step, (batch, (layout, zero)) in enumerate(zip(batches(), layouts, strict=True)):
        mesh = rw.init(rw.Layout(**layout))
        trainer = rw.parallelize(build(family), mesh, factory, zero=zero, clip=0.5, microbatches=2, scheduler=DECAY)
        if step:
            trainer.load(folder)
        with mock.patch.object(whole_matrix, "_BATCH_ELEMENTS_A_RANK", 2000):
            trainer.step(share(batch, trainer.data_rank, trainer.data_size))
        trainer.save(folder)
        updates.append(getattr(trainer.optimizer.optimizers[0], "updates", None))
    return trainer.full_state_dict(), updates


@pytest.mark.parametrize(
    ("world", "family", "factory", "layouts"),
    [
        (2, "gpt2", polar_and_sgd, [(dict(dp=2), 0), (dict(tp=2), 0), (dict(dp=2), 3)]),
        (4, "llama", polar_and_sgd, [(dict(tp=2, dp=2), 1), (dict(dp=2, pp=2), 2), (dict(tp=4), 0)]),
        (2, "llama", adafactor, [(dict(dp=2), 1), (dict(pp=2), 0), (dict(tp=2), 0)]),
        (2, "gpt_oss", adafactor, [(dict(ep=2), 0), (dict(cp=2), 1), (dict(ep=2), 3)]),
    ],
)
def test_every_layout_equals_one_process(ranks, tmp_path, world, family, factory, layouts):
    outcomes = ranks.run(world, train_and_change_layout, family, factory, layouts, tmp_path)
    assert_same_weights(outcomes[0][0], in_one_process(family, factory))
    if factory is polar_and_sgd:
        matrices = sum(each.ndim == 2 for each in tiny_model(family, layers=2).parameters())
        for by_rank in zip(*(updates for _, updates in outcomes), strict=True):
            assert sum(by_rank) == matrices, "each matrix is updated once"
            assert min(by_rank) > 0


def refuse_an_overlap():
    def twice(parameters):
        return [torch.optim.SGD(parameters), torch.optim.AdamW(parameters[:1])]

    with pytest.raises(rw.InputError, match="same parameter"):
        rw.parallelize(tiny_model(layers=1), rw.init(rw.Layout(dp=1)), twice)


def test_two_optimizers_cannot_share_a_parameter(ranks):
    ranks.run(1, refuse_an_overlap)
