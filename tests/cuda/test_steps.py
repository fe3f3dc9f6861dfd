"""Training steps on a CUDA device: their results, and how often they make the host wait for the GPU."""

import warnings
from pathlib import Path

import pytest
import torch

import rankwise as rw
from tests.models import batches, share, tiny_model
from tests.training.test_layouts import SGD, assert_matches_one_process, train

pytestmark = pytest.mark.gpu

LAYOUTS = {
    "zero-1": (dict(dp=2), dict(zero=1)),
    "zero-3": (dict(dp=2), dict(zero=3, recompute=True)),
    "tp": (dict(tp=2), {}),
    "pp": (dict(pp=2), dict(schedule="zb-v")),
}


def host_syncs(layout, settings):
    """Where a step after the first two waits for the GPU."""
    mesh = rw.init(rw.Layout(**layout), device="cuda")
    trainer = rw.parallelize(tiny_model(), mesh, SGD, clip=1.0, microbatches=3, **settings)
    *first, last = (share(batch, trainer.data_rank, trainer.data_size) for batch in batches())
    for batch in first:
        trainer.step(batch)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            trainer.step(last)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return [f"{Path(each.filename).name}:{each.lineno}" for each in caught if "synchronizing" in str(each.message)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_host_syncs_a_step(ranks, name):
    """To agree on packing, to check the loss's counts, and to read the loss. ZeRO-3 also reads its checksums."""
    for syncs in ranks.run(2, host_syncs, *LAYOUTS[name]):
        assert len(syncs) == 3 + (name == "zero-3"), " ".join(syncs)


@pytest.mark.parametrize("name", LAYOUTS)
def test_two_ranks_match_one_process(ranks, name):
    layout, settings = LAYOUTS[name]
    outcomes = ranks.run(2, train, layout, "llama", True, dict(settings, microbatches=3), "cuda")
    assert_matches_one_process(outcomes, "llama", True)
