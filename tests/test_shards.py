import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rankwise.shards import Shard, whole_box, within


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_boxes_place_every_held_element_once(shape, data):
    dim = data.draw(st.integers(0, len(shape) - 1))
    held = data.draw(st.lists(st.integers(0, shape[dim] - 1), unique=True))
    owned = [index for index in held if data.draw(st.booleans())]
    shard = Shard(tuple(shape), dim, tuple((i, i + 1) for i in held), tuple((i, i + 1) for i in owned))
    whole = torch.arange(math.prod(shape)).view(shape)
    local = shard.take(whole).flatten()
    start = data.draw(st.integers(0, len(local)))
    values = local[start : data.draw(st.integers(start, len(local)))]

    for owned_only, indices in [(False, held), (True, owned)]:
        seen = []
        for box, view in shard.boxes(values, start, owned_only):
            assert torch.equal(view, whole[within(box, whole_box(shape))])
            seen += view.flatten().tolist()
        allowed = set(whole.index_select(dim, torch.tensor(indices, dtype=torch.long)).flatten().tolist())
        assert sorted(seen) == sorted(allowed.intersection(values.tolist()))


def test_a_scalar_is_one_box_for_its_owner_alone():
    scalar = torch.tensor(3.0)
    assert list(Shard.whole(()).boxes(scalar, 0, owned_only=True)) == [((), scalar)]
    assert list(Shard.whole((), owner=False).boxes(scalar, 0, owned_only=True)) == []


def test_a_shard_of_a_shard_is_cut_along_two_dimensions():
    whole, columns = torch.arange(5 * 6 * 2).view(5, 6, 2), ((0, 1), (3, 5))
    shard = Shard((5, 6, 2), 0, ((2, 4),), ((2, 4),)).cut(Shard((2, 6, 2), 1, columns, columns))
    local = shard.take(whole)
    assert local.equal(whole[2:4, [0, 3, 4]])
    assert shard.local_shape == local.shape
    boxes = list(shard.boxes(local.flatten()[3:11], 3))
    assert sum(view.numel() for _, view in boxes) == 8
    assert all(whole[within(box, whole_box(whole.shape))].equal(view) for box, view in boxes)
