import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

import rankwise as rw

LAYOUT = rw.Layout(model={"h": 2, "w": 1}, data=-1)


def gather_over_every_node():
    mesh = rw.init(LAYOUT, device="cpu")
    gathered = {}
    for name in ("world", *LAYOUT.names):
        parts = [torch.zeros(1, dtype=torch.long) for _ in range(mesh.size(name))]
        dist.all_gather(parts, torch.tensor([dist.get_rank()]), group=mesh.group(name))
        gathered[name] = [part.item() for part in parts]
        assert mesh.rank(name) == dist.get_rank(mesh.group(name))
    assert mesh.group("model") is mesh.group("h")
    assert mesh.group("world") is dist.group.WORLD
    with pytest.raises(rw.InputError, match="no node named 'modle'"):
        mesh.group("modle")
    return gathered


@pytest.mark.parametrize("backend", ["rankwise", "gloo"])
def test_printed_order_is_all_gather_order(ranks, backend):
    for rank, gathered in enumerate(ranks.run(4, gather_over_every_node, backend=backend)):
        for name, members in gathered.items():
            assert [members] == [group for group in LAYOUT.resolve(4).groups(name) if rank in group]


def members_of_the_ends():
    mesh = rw.init(rw.Layout(pp=3), device="cpu")
    assert mesh.subgroup("pp", (0, 1, 2)) is mesh.group("pp")
    ends = mesh.subgroup("pp", (2, 0))
    assert mesh.subgroup("pp", (0, 2)) is ends
    return ends and dist.get_process_group_ranks(ends)


def test_subgroups_are_shared_and_none_for_outsiders(ranks):
    assert ranks.run(3, members_of_the_ends) == [[0, 2], None, [0, 2]]


def shard_with_dtensor():
    mesh = rw.init(LAYOUT, device="cpu")
    device_mesh = mesh.device_mesh()
    assert device_mesh.mesh_dim_names == ("data", "w", "h")
    assert device_mesh["data"].get_group() is mesh.group("data")
    with pytest.raises(rw.InputError, match="overlap"):
        mesh.device_mesh("model", "h")
    whole = torch.arange(4.0).view(2, 2)
    spread = distribute_tensor(whole, mesh.device_mesh("model", "data"), [Shard(0), Shard(1)])
    assert torch.equal(spread.full_tensor(), whole)
    return spread.to_local().item(), mesh.device_mesh("data").mesh.tolist()


def test_device_mesh_has_the_same_placement(ranks):
    assert ranks.run(4, shard_with_dtensor) == [(0, [0, 2]), (2, [1, 3]), (1, [0, 2]), (3, [1, 3])]


def init_with_trees(trees):
    with pytest.raises(rw.InputError) as caught:
        rw.init(rw.Layout.parse(trees[dist.get_rank()]), device="cpu")
    return str(caught.value)


@pytest.mark.parametrize("odd", ["b=2 a=2", "a=2 b=3"])
def test_trees_that_differ_raise_on_every_rank(ranks, odd):
    for message in ranks.run(4, init_with_trees, ["a=2 b=2", "a=2 b=-1", odd, "a=2 b=2"]):
        assert "rank 0, rank 1, rank 3: a=2 b=2" in message
        assert f"rank 2: {odd}" in message


def wait_alone_in_a_subgroup(rank, world, init_method, backend, explicit):
    dist.init_process_group(backend, init_method, timedelta(seconds=60 if explicit else 2), world, rank)
    mesh = rw.init(rw.Layout(pair=2, data=2), device="cpu", timeout=2 if explicit else None)
    if rank > 0:
        return None
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        dist.all_reduce(torch.ones(1), group=mesh.group("world" if explicit else "pair"))
    return time.monotonic() - start


@pytest.mark.parametrize(("backend", "explicit"), [("rankwise", False), ("gloo", True)])
def test_groups_inherit_the_timeout(ranks, backend, explicit):
    assert 1.9 < ranks.run(4, wait_alone_in_a_subgroup, backend, explicit, backend=None, fresh=True)[0] < 30


def init_without_a_launcher(*_):
    with pytest.raises(rw.InputError, match="No launcher"):
        rw.init(rw.Layout(dp=2), device="cpu")
    mesh = rw.init(rw.Layout(dp=-1), device="cpu")
    return mesh.size("dp"), dist.get_backend(), str(mesh)


def test_runs_as_one_process(ranks):
    [(size, backend, shown)] = ranks.run(1, init_without_a_launcher, backend=None)
    assert (size, backend) == (1, "rankwise")
    assert "within a host" in shown
