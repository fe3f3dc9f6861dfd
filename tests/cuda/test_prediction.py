"""On GPUs a step is predicted to repeat the last. One that does not must still give the right result."""

from unittest import mock

import pytest
import torch

import rankwise as rw
from rankwise.train import parallelize
from tests.models import assert_same_weights, batches, share, tiny_model
from tests.training.test_layouts import SGD

pytestmark = pytest.mark.gpu


class Unsteady:
    """Makes a model's last block depend on the step and the rank, as LayerDrop or a rarely used branch would."""

    def __init__(self, model, change):
        self.is_changed, self.calls, self._change, self._config = False, 0, change, model.config
        model.model.layers[-1].register_forward_hook(self._after_block)
        model.register_forward_pre_hook(self._before_model)

    def _before_model(self, *_):
        self.calls += 1
        self._config.num_hidden_layers = 2 if self.is_changed and self._change == "skip" else 3

    def _after_block(self, block, _, output):
        if self.is_changed and self._change == "write":
            block.mlp.up_proj.weight.data.mul_(2)
        if self.is_changed and self._change == "detach":
            return output.detach()
        return output * block.rare if self.is_changed and self._change == "use" else output


def train_unsteadily(zero, change, predicts):
    """Rank 1 changes its path in the fourth step, which is predicted."""
    mesh, model = rw.init(rw.Layout(dp=2), device="cuda"), tiny_model(layers=3, attention_dropout=0.1)
    model.model.layers[-1].rare = torch.nn.Parameter(torch.ones(32))
    choose = parallelize._predicted_lockstep if predicts else lambda *_: None
    with mock.patch.object(parallelize, "_predicted_lockstep", choose):
        trainer = rw.parallelize(model, mesh, SGD, zero=zero, bucket_mb=0.02)
    unsteady, losses = Unsteady(model, change), []  # only now, or its hooks would rule out predicting the order
    for step, batch in enumerate(batches(5, size=4)):
        unsteady.is_changed = (step, mesh.rank()) == (3, 1)
        losses.append(trainer.step(share(batch, mesh.rank(), 2)).loss)
    return losses, trainer.full_state_dict(), unsteady.calls


@pytest.mark.parametrize(("zero", "change"), [(0, "use"), (2, "use"), (3, "use"), (3, "skip"), (3, "detach")])
def test_a_mispredicted_step_runs_again_and_gives_the_same_result(ranks, zero, change):
    (losses, weights, calls), (wanted_losses, wanted, plain_calls) = (
        ranks.run(2, train_unsteadily, zero, change, predicts)[0] for predicts in (True, False)
    )
    assert (calls, plain_calls) == (6, 5) and losses == pytest.approx(wanted_losses, rel=1e-6)
    assert_same_weights(weights, wanted, 1e-6)


def write_to_a_weight():
    with pytest.raises(rw.UnsupportedError, match=r"changes model\.layers\.2\.mlp\.up_proj\.weight in place"):
        train_unsteadily(3, "write", True)


def test_a_write_in_a_predicted_step_is_refused_on_all_ranks(ranks):
    ranks.run(2, write_to_a_weight)


def predicts_order(hooked_rank):
    mesh, model = rw.init(rw.Layout(dp=2), device="cuda"), tiny_model()
    if mesh.rank() == hooked_rank:
        model.model.norm.register_forward_hook(lambda *_: None)
    return rw.parallelize(model, mesh, SGD, zero=3)._prediction._predicts_order


def test_a_hook_on_any_rank_may_communicate_so_no_order_is_predicted(ranks):
    assert [ranks.run(2, predicts_order, rank) for rank in (None, 1)] == [[True, True], [False, False]]
