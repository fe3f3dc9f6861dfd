"""Training steps on a CUDA device: their results, and how often the host waits for its GPU or for other hosts."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise import _compat
from rankwise.backend.routes import Routes
from tests.experts.mixtures import mixture
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process
from tests.training.test_layouts import SGD, assert_matches_one_process, train
from tests.training.test_whole_matrix import PolarDescent, polar_and_sgd

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "zero-1": (dict(dp=2), dict(zero=1)),
    "zero-3": (dict(dp=2), dict(zero=3, recompute=True)),
    "tp": (dict(tp=2), {}),
    "pp": (dict(pp=2), dict(schedule="zb-v")),
}


def count_labels(microbatch):
    return (microbatch["labels"][:, 1:] != -100).sum()


def with_buffer():
    model = tiny_model()
    model.model.norm.register_buffer("statistic", torch.zeros(3))
    return model


class Case(NamedTuple):
    layout: dict
    settings: dict
    syncs: int | None = 3
    document: int | None = None
    model: Callable = tiny_model


WAITS = {
    **{name: Case(*case, 5 if name == "zero-3" else 3) for name, case in LAYOUTS.items()},
    "tied": Case(dict(pp=2), dict(schedule="1f1b")),
    "positions": Case(dict(dp=2), {}, document=9),
    "packed": Case(dict(dp=2), dict(zero=2), 2, document=4),
    "count": Case(dict(dp=2), dict(plan=rw.Plan(count=count_labels)), 2),
    "buffer": Case(dict(dp=2), {}, model=with_buffer),
    "whole-matrix": Case(dict(dp=2), dict(zero=1, optimizer=polar_and_sgd)),
    "balancing": Case(
        dict(dp=2), dict(zero=3, microbatches=1), None, model=partial(mixture, "mixtral", output_router_logits=True)
    ),
}


@contextmanager
def collectives():
    """Gives a list that afterwards has each collective's kind of device and its ranks."""
    groups = _compat.process_groups()  # not those inside the simulated NCCL
    members, calls = {group.routes: tuple(dist.get_process_group_ranks(group)) for group in groups}, []
    with ExitStack() as stack:
        for group in groups:  # the fast path would bypass `Routes`
            stack.enter_context(mock.patch.object(group, "_fast_path", lambda *_: False))
        start = stack.enter_context(mock.patch.object(Routes, "start", autospec=True, side_effect=Routes.start))
        yield calls
    made = (each.args for each in start.call_args_list)
    calls += [(call.place.name, members[routes]) for routes, call, *_ in made if routes in members]


def waits(case):
    """Where the third step waits for the GPU, and the devices of its collectives."""
    mesh = rw.init(rw.Layout(**case.layout), device="cuda")
    trainer = rw.parallelize(case.model(), mesh, **dict(optimizer=SGD, clip=1.0, microbatches=3) | case.settings)
    batch = share(batches()[0], trainer.data_rank, trainer.data_size)
    if case.document:
        batch["position_ids"] = torch.arange(9).expand_as(batch["input_ids"]) % case.document
    for _ in range(2):
        trainer.step(batch)
    with warnings.catch_warnings(record=True) as caught, collectives() as calls:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.step(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{Path(each.filename).name}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]
    return syncs, {place for place, _ in calls}


@pytest.mark.parametrize("name", WAITS)
def test_host_syncs_a_step_and_no_host_collectives(ranks, name):
    """To agree on packing until it is proved, to check the loss's counts, to read the loss, and two for ZeRO-3."""
    for syncs, places in ranks.run(2, waits, WAITS[name]):
        assert places == {"CUDA"} and WAITS[name].syncs in (len(syncs), None), " ".join(syncs)


def train_whole_matrices():
    model = tiny_model(layers=2)
    model.model.unused = torch.nn.Parameter(torch.ones(4, 4))
    reference, mesh = deepcopy(model), rw.init(rw.Layout(dp=2), device="cuda")
    trainer = rw.parallelize(model, mesh, lambda weights: PolarDescent(matrices(weights)), zero=1)
    for batch in batches():
        trainer.step(share(batch, trainer.data_rank, 2))
    train_in_one_process(reference, batches(), lambda weights: PolarDescent(matrices(weights)))
    return trainer.full_state_dict(), reference.state_dict()


def matrices(weights):
    return [weight for weight in weights if weight.ndim == 2]


def test_a_whole_matrix_optimizer_leaves_a_weight_without_a_gradient_alone(ranks):
    assert_same_weights(*ranks.run(2, train_whole_matrices)[0])


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_match_one_process(ranks, name):
    layout, settings = LAYOUTS[name]
    outcomes = ranks.run(2, train, layout, "llama", True, dict(settings, microbatches=3), "cuda")
    assert_matches_one_process(outcomes, "llama", True)
