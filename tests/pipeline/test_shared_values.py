from types import SimpleNamespace

import pytest

from tests.pipeline.test_cutting import Net, in_turn, refused


def scaled_by_depth(block, hidden):
    block.state.depth += 1
    return block.linear(hidden) / block.state.depth


def number_in(place):
    net = Net(in_turn, scaled_by_depth)
    state = net if place == "the model" else SimpleNamespace()
    state.depth = 0
    for block in net.blocks:
        vars(block)["state"] = state
    return net


def refused_in(place):
    refused(lambda: number_in(place), r"blocks\.0 changes .*depth")


@pytest.mark.parametrize("place", ["the model", "an object"])
def test_a_number_that_blocks_share_is_refused(ranks, place):
    ranks.run(2, refused_in, place)
