"""What expert parallelism puts on the cable between two hosts."""

from functools import partial

import pytest
import torch

import rankwise as rw
from tests.experts.mixtures import mixture
from tests.internode.traffic import bytes_for


def crossings():
    """Each token needs all four ranks. Returns the bytes on the cable, as a multiple of all ranks' tokens."""
    model = mixture("mixtral", experts=4, layers=1, hidden_size=512)
    rw.parallelize(model, rw.init(rw.Layout(ep=4), device="cpu"), partial(torch.optim.SGD, lr=1))
    tokens, index = torch.ones(256, 512), torch.arange(4).expand(256, 4)
    experts = model.model.layers[0].mlp.experts
    return bytes_for(lambda _: experts(tokens, index, torch.ones(256, 4)), None) / (4 * tokens.nbytes)


def test_a_token_and_its_result_cross_once(ranks, hosts):
    assert hosts.run(ranks, (0, 0, 1, 1), crossings)[0] == pytest.approx(2, abs=0.2)
