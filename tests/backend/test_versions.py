"""Autograd must see a collective's writes exactly where it sees Gloo's."""

from itertools import product

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from tests.backend.oracle import TRANSPORTS, all_gather_flat, group_on, reduce_scatter_flat


def coalesced(call, output, input, group, async_op):
    with dist._coalescing_manager(group, async_ops=async_op) as manager:
        call(output, input, group=group)
    return manager


def on_root(parts):
    return None if dist.get_rank() else parts


CALLS = {
    "all_reduce": lambda a, b, c, whole, **how: dist.all_reduce(a, **how),
    "reduce": lambda a, b, c, whole, **how: dist.reduce(a, 0, **how),
    "broadcast": lambda a, b, c, whole, **how: dist.broadcast(a, 0, **how),
    "all_gather": lambda a, b, c, whole, **how: all_gather_flat(whole, a, **how),
    "all_gather_list": lambda a, b, c, whole, **how: dist.all_gather([a, b], c, **how),
    "all_gather_coalesced": lambda a, b, c, whole, **how: coalesced(all_gather_flat, whole, a, **how),
    "reduce_scatter": lambda a, b, c, whole, **how: reduce_scatter_flat(a, whole, **how),
    "reduce_scatter_list": lambda a, b, c, whole, **how: dist.reduce_scatter(a, [b, c], **how),
    "reduce_scatter_coalesced": lambda a, b, c, whole, **how: coalesced(reduce_scatter_flat, a, whole, **how),
    "gather": lambda a, b, c, whole, **how: dist.gather(c, on_root([a, b]), 0, **how),
    "scatter": lambda a, b, c, whole, **how: dist.scatter(c, on_root([a, b]), 0, **how),
    "all_to_all": lambda a, b, c, whole, **how: dist.all_to_all_single(a, b, **how),
    "all_to_all_list": lambda a, b, c, whole, **how: dist.all_to_all([a, b], [c, c], **how),
}


def written(call, tensors, **how):
    before = [tensor._version for tensor in tensors]
    if work := call(*tensors, **how):
        work.wait()
    return [tensor._version > version for tensor, version in zip(tensors, before, strict=True)]


def compare_with_gloo():
    gloo, groups = dist.new_group(backend="gloo"), [group_on(transport) for transport in TRANSPORTS]
    small = [torch.ones(size) for size in (2, 2, 2, 4)]
    in_place = [rw.empty(size << 14).zero_() for size in (2, 2, 2, 4)]
    for name, call in CALLS.items():
        if name == "all_to_all_list" and torch.__version__ < "2.13":  # Gloo may lack it
            continue
        wanted = written(call, small, group=gloo, async_op=False)
        for group, tensors, async_op in product(groups, (small, in_place), (False, True)):
            assert written(call, tensors, group=group, async_op=async_op) == wanted, (name, async_op)


def test_every_collective_counts_the_writes_that_gloo_does(ranks):
    ranks.run(2, compare_with_gloo)


def gather_into_special_outputs():
    weight, saved = torch.ones(2, requires_grad=True), torch.ones(2)
    loss = (weight * saved).sum()
    all_gather_flat(saved, torch.ones(1))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        uncounted = torch.zeros(2)
    all_gather_flat(uncounted, torch.ones(1))
    all_gather_flat(uncounted, uncounted[:1] + 1, async_op=True).wait()
    return uncounted.tolist()


def test_backward_raises_after_a_gather_into_a_saved_tensor_and_inference_tensors_work(ranks):
    assert ranks.run(2, gather_into_special_outputs) == [[2, 2]] * 2
