"""Training steps on a CUDA device: their results, and how often the host waits for its GPU or for other hosts."""

import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch

import rankwise as rw
from rankwise import _compat
from rankwise.backend.routes import Routes
from tests.models import batches, share, tiny_model
from tests.training.test_layouts import SGD, assert_matches_one_process, train

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "zero-1": (dict(dp=2), dict(zero=1)),
    "zero-3": (dict(dp=2), dict(zero=3, recompute=True)),
    "tp": (dict(tp=2), {}),
    "pp": (dict(pp=2), dict(schedule="zb-v")),
}


def count_labels(microbatch):
    return (microbatch["labels"][:, 1:] != -100).sum()


WAITS = {  # layout, settings, the length of a document, and the syncs
    **{name: (*case, None, 3 + (name == "zero-3")) for name, case in LAYOUTS.items()},
    "tied": (dict(pp=2), dict(schedule="1f1b"), None, 3),
    "positions": (dict(dp=2), {}, 9, 3),
    "packed": (dict(dp=2), dict(zero=2), 4, 2),
    "count": (dict(dp=2), dict(plan=rw.Plan(count=count_labels)), None, 2),
}


def waits(layout, settings, document):
    """Where the third step waits for the GPU, and its collectives between hosts."""
    mesh = rw.init(rw.Layout(**layout), device="cuda")
    trainer = rw.parallelize(tiny_model(layers=4), mesh, SGD, clip=1.0, microbatches=3, **settings)
    batch = share(batches()[0], trainer.data_rank, trainer.data_size)
    if document:
        batch["position_ids"] = torch.arange(9).expand_as(batch["input_ids"]) % document
    for _ in range(2):
        trainer.step(batch)
    groups = _compat.process_groups()  # not those inside the simulated NCCL
    for group in groups:
        group._fast_path = lambda *_: False  # it would bypass `Routes`
    spy = mock.patch.object(Routes, "start", autospec=True, side_effect=Routes.start)
    with warnings.catch_warnings(record=True) as caught, spy as start:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.step(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs = [f"{Path(each.filename).name}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]
    ours = {group.routes for group in groups}
    return syncs, {each.args[1].place.name for each in start.call_args_list if each.args[0] in ours}


@pytest.mark.parametrize("name", WAITS)
def test_host_syncs_a_step_and_no_host_collectives(ranks, name):
    """To agree on packing until it is proved, to check the loss's counts, to read the loss, and ZeRO-3's checksums."""
    *case, wanted = WAITS[name]
    for syncs, places in ranks.run(2, waits, *case):
        assert (len(syncs), places) == (wanted, {"CUDA"}), " ".join(syncs)


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_match_one_process(ranks, name):
    layout, settings = LAYOUTS[name]
    outcomes = ranks.run(2, train, layout, "llama", True, dict(settings, microbatches=3), "cuda")
    assert_matches_one_process(outcomes, "llama", True)
