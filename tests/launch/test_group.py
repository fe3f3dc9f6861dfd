"""`Group`'s side channel, and the helpers that all ranks decide by."""

import pytest
import torch
import torch.distributed as dist

from rankwise.distributed.agreement import on_all_ranks, require_same
from rankwise.distributed.group import Group
from rankwise.errors import InputError, outvoted


def talk_beside_a_backend_with_no_cpu():
    process_group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    group = Group(process_group)
    group._backends = "cuda:nccl"
    group.open_side_channel()
    group.process_group = None  # only the side channel is left
    assert group.all_gather_ints(dist.get_rank(), -7) == [[1, -7], [2, -7]]
    message = torch.tensor([group.rank + 5])
    (group.recv(message, 0) if group.rank else group.send(message, 1)).wait()
    assert message.item() == 5


def test_the_side_channel_needs_no_cpu_backend(ranks):
    ranks.run(3, talk_beside_a_backend_with_no_cpu)


def disagree_in_a_subgroup():
    process_group = dist.new_group([1, 2])
    if dist.get_rank() == 0:
        return
    group = Group(process_group)

    def fail_on_the_last():
        if group.rank:
            raise InputError("only here")

    with pytest.raises(InputError, match=r"^b is None on rank 1 and 3 on rank 2\. Fix it\.$"):
        require_same({"a": 1, "b": 3} if group.rank else {"a": 1}, "Fix it.", group)
    with pytest.raises(InputError, match="only here"):
        on_all_ranks(fail_on_the_last, group)
    assert on_all_ranks(dist.get_rank, group) == [1, 2]


def test_every_rank_of_a_subgroup_raises_and_names_world_ranks(ranks):
    ranks.run(3, disagree_in_a_subgroup)


@pytest.mark.parametrize(("votes", "odd"), [("aaa", []), ("aba", [1]), ("abca", [1, 2]), ("aabb", [0, 1, 2, 3])])
def test_a_tie_leaves_everyone_outvoted(votes, odd):
    assert outvoted(dict(enumerate(votes))) == odd
