"""On GPUs a step is predicted to repeat the last. One that does not must still give one plain process's result."""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.train import parallelize
from rankwise.train.trainer import Trainer
from tests.cuda.test_launch_order import assert_one_order
from tests.cuda.test_steps import collectives
from tests.experts.mixtures import mixture
from tests.models import assert_same_weights, batches, share, tiny_model
from tests.training.test_layouts import SGD

pytestmark = pytest.mark.gpu

CHANGED_STEP = 4  # the last. The one before it is predicted too.
BATCHES = batches(CHANGED_STEP + 1, size=8, length=8)


def build(layout):
    return mixture("mixtral", experts=4, layers=3) if "ep" in layout else tiny_model(layers=3)


@contextmanager
def path_of(model, change, step, data_rank):
    """Changes a stock model's step on data rank 1, as LayerDrop or an image in one rank's batch would."""
    is_changed = step == CHANGED_STEP and (data_rank == 1 or change == "all add")
    drops_block = is_changed if change == "skip" else not is_changed and change in ("add", "all add")
    model.config.num_hidden_layers = 2 if drops_block else 3
    norm = model.model.layers[1].input_layernorm.weight
    is_frozen = is_changed and change == "unused" and norm.requires_grad
    if is_frozen:
        norm.requires_grad_(False)
    yield {"attention_mask": torch.ones(4, 8, dtype=torch.long)} if is_changed and change == "inputs" else {}
    model.config.num_hidden_layers = 3
    if is_frozen:
        norm.requires_grad_(True)


def in_one_process(layout, change):
    model, losses = build(layout), []
    optimizer = SGD(model.parameters())
    for step, batch in enumerate(BATCHES):
        losses.append(0)
        for rank in range(2):
            with path_of(model, change, step, rank) as inputs:
                targets = (batch["labels"][:, 1:] != -100).sum()
                loss = model(**share(batch, rank, 2), **inputs, num_items_in_batch=targets).loss
                loss.backward()
            losses[-1] += loss.item()
        optimizer.step()
        optimizer.zero_grad()
    return losses, model.state_dict()


def train(layout, change, settings, add_code=None):
    """Also each step's attempts, and its collectives."""
    mesh, model = rw.init(rw.Layout(**layout), device="cuda", timeout=30), build(layout)
    trainer = rw.parallelize(model, mesh, SGD, bucket_mb=0.01, microbatches=2, **settings)
    losses, attempts, calls = [], [], []
    for step, batch in enumerate(BATCHES):
        with ExitStack() as stack:
            if add_code and step == CHANGED_STEP:
                stack.enter_context(add_code(model, mesh))
            inputs = stack.enter_context(path_of(model, change, step, trainer.data_rank))
            attempt = trainer._compute_gradients = mock.Mock(wraps=partial(Trainer._compute_gradients, trainer))
            calls.append(stack.enter_context(collectives()))
            losses.append(trainer.step(share(batch, trainer.data_rank, 2) | inputs).loss)
        attempts.append(attempt.call_count)
    return losses, trainer.full_state_dict(), attempts, calls


def case(change, zero=3, recompute=False, schedule="auto", **layout):
    name = "-".join([*layout, f"zero{zero}", change.replace(" ", "_")])
    return pytest.param(layout, change, dict(zero=zero, recompute=recompute, schedule=schedule), id=name)


CASES = [
    case("add", 0, dp=2),
    case("skip", 2, dp=2),
    case("skip", dp=2),
    case("add", dp=2, recompute=True),
    case("unused", dp=2),
    case("add", tp=2, dp=2),
    case("skip", cp=2, dp=2, recompute=True),
    case("all add", ep=2),
    case("all add", tp=2, ep=2),
    case("unused", pp=2, dp=2, schedule="1f1b"),
    case("inputs", pp=2, dp=2, schedule="zb-h1"),
]


@pytest.mark.parametrize(("layout", "change", "settings"), CASES)
def test_a_mispredicted_step_runs_again_and_equals_one_process(ranks, layout, change, settings):
    outcomes = ranks.run(rw.Layout(**layout).world_size, train, layout, change, settings)
    (losses, weights, attempts, _), (wanted_losses, wanted) = outcomes[0], in_one_process(layout, change)
    assert attempts == [1, 1, 1, 1, 2] and losses == pytest.approx(wanted_losses, rel=1e-5)
    assert_same_weights(weights, wanted)
    for *_, calls in outcomes:
        assert [any(place != "CUDA" for place, _ in step) for step in calls[-2:]] == [False, True]
    assert_one_order([calls[CHANGED_STEP] for *_, calls in outcomes])


def all_reduce(*_):
    dist.all_reduce(torch.ones(1, device="cuda"))


def hook(model, _):
    return model.model.norm.register_forward_hook(all_reduce)


def global_hook(model, _):
    return torch.nn.modules.module.register_module_forward_hook(lambda at, *_: all_reduce() if at is model else None)


def gradient_hook(model, _):
    return model.model.norm.weight.register_hook(all_reduce)


def loss_function(model, _):
    stock = model.loss_function
    return mock.patch.object(model, "_loss_function", lambda **inputs: all_reduce() or stock(**inputs), create=True)


def forward(model, _):
    stock = model.model.norm.forward
    return mock.patch.object(model.model.norm, "forward", lambda hidden: all_reduce() or stock(hidden))


def hook_on_one_rank(model, mesh):
    return model.model.norm.register_forward_hook(lambda *_: None) if mesh.rank() else nullcontext()


@pytest.mark.parametrize("add_code", [hook, global_hook, gradient_hook, loss_function, forward, hook_on_one_rank])
def test_user_code_that_is_added_later_may_communicate(ranks, add_code):
    """In the very step in which a rank leaves the predicted order. That step is not predicted."""
    _, weights, attempts, _ = ranks.run(2, train, dict(dp=2), "unused", dict(zero=3), add_code)[0]
    assert attempts == [1] * 5
    assert_same_weights(weights, in_one_process({}, "unused")[1])


def write_to_a_weight():
    def write(model, mesh):
        def double(block, *_):
            block.mlp.up_proj.weight.data.mul_(1 + mesh.rank())

        double.__module__ = "transformers"
        return model.model.layers[2].register_forward_hook(double)

    with pytest.raises(rw.UnsupportedError, match=r"changes model\.layers\.2\.mlp\.up_proj\.weight in place"):
        train(dict(dp=2), "nothing", dict(zero=3), write)


def test_a_write_in_a_predicted_step_is_refused_on_all_ranks(ranks):
    ranks.run(2, write_to_a_weight)


def losses_with_dropout(predicts):
    with ExitStack() as stack:
        stack.enter_context(mock.patch(f"{__name__}.tiny_model", partial(tiny_model, attention_dropout=0.1)))
        if not predicts:
            stack.enter_context(mock.patch.object(parallelize, "_predicted_lockstep", lambda *_: None))
        return train(dict(dp=2), "skip", dict(zero=3))[0]


def test_the_second_attempt_draws_the_same_random_numbers(ranks):
    predicted, plain = (ranks.run(2, losses_with_dropout, predicts)[0] for predicts in (True, False))
    assert predicted == pytest.approx(plain, rel=1e-6)
