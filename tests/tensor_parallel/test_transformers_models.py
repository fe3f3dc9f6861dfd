import pytest

from tests.models import FAMILIES, tiny_model
from tests.tensor_parallel.oracle import assert_matches_whole


def _match(family, overrides):
    model = tiny_model(family, layers=2, **overrides)
    split = assert_matches_whole(model)
    return {name: split.shards[name] for name, _ in model.named_parameters()}


def _assert_each_element_is_owned_once(shards_by_rank):
    for name, first in shards_by_rank[0].items():
        owned = [i for shards in shards_by_rank for start, stop in shards[name].owned for i in range(start, stop)]
        assert sorted(owned) == list(range(first.shape[first.dim])), name


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_one_process(ranks, family, world):
    shards = ranks.run(world, _match, family, {"tied": world != 3}, backend="gloo")
    _assert_each_element_is_owned_once(shards)
    matrices = [shard for name, shard in shards[0].items() if len(shard.shape) == 2 and "wpe" not in name]
    assert all((shard.local_shape != shard.shape) == (world > 1) for shard in matrices)
