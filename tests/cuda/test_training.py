"""Whole training steps with their floating-point tensors on the IPC path, where an order of calls could deadlock.

On a real GPU, the layout matrix in tests/training does this.
"""

from unittest import mock

import pytest
import torch.distributed as dist

import rankwise as rw
from rankwise.backend import routes
from rankwise.backend.process_group import ProcessGroupRankwise
from tests.backend.test_ecosystem import stock_ddp
from tests.cuda.mock_gpu import PromptGpu
from tests.cuda.rigs import IPC, pass_off_as_cuda
from tests.training.test_layouts import assert_matches_one_process, case, train, world_of


def on_ipc(function, *args):
    create = ProcessGroupRankwise.__init__

    def create_and_pass_off(group, *arguments):
        create(group, *arguments)
        pass_off_as_cuda(group, lambda tensor: tensor.is_floating_point())

    pass_off_as_cuda(dist.group.WORLD, lambda tensor: tensor.is_floating_point())
    mock_device = mock.patch.object(routes, "Device", lambda _: PromptGpu("shared"))
    with mock_device, mock.patch.object(ProcessGroupRankwise, "__init__", create_and_pass_off):
        result = function(*args)
    assert rw.transport().endswith(IPC)
    return result


@pytest.mark.parametrize(
    ("layout", "family", "tied", "settings"),
    [case(tp=2, pp=2, microbatches=3), case("gpt2", dp=2, pp=2, zero=2, schedule="zb-v", microbatches=4)],
)
def test_layout_matches_one_process(ranks, layout, family, tied, settings):
    outcomes = ranks.run(world_of(layout), on_ipc, train, layout, family, tied, settings, fresh=True)
    assert_matches_one_process(outcomes, family, tied)


def test_stock_ddp_and_its_futures(ranks):
    first, second = ranks.run(2, on_ipc, stock_ddp, fresh=True)
    assert first == second
