"""Parameters that are reduced over a subgroup, as experts are, against plain PyTorch."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from rankwise.checkpoint.sharded_state import ShardedState, StateMetadata
from rankwise.distributed.group import Group
from rankwise.parallel.data import ZeroEngine, sum_of_squares
from rankwise.parallel.pipeline import Pipeline
from rankwise.shards import Shard
from tests.data_parallel.oracle import STAGES

WORLD = 4
# By block: how many sets of weights it has. Rank r uses set r % that, so block 1 is on pairs and block 2 on one rank.
VERSIONS = (1, 2, 4)


def block(index, version):
    torch.manual_seed(10 * index + version)
    return nn.Sequential(nn.Linear(13, 13), nn.Tanh())


def loss_of(model, rank, step):
    return model(torch.randn(5, 13, generator=torch.Generator().manual_seed(10 * rank + step))).square().sum()


def momentum_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, momentum=0.9)


def plain_training(rank):
    """One process runs every rank's model. Returns `rank`'s weights, and the norm of all gradients at each step."""
    blocks = nn.ModuleList(nn.ModuleList(block(i, v) for v in range(count)) for i, count in enumerate(VERSIONS))
    models = [nn.Sequential(*(each[r % len(each)] for each in blocks)) for r in range(WORLD)]
    optimizer, norms = momentum_sgd(blocks.parameters()), []
    for step in range(2):
        optimizer.zero_grad()
        sum(loss_of(model, r, step) for r, model in enumerate(models)).backward()
        norms.append(nn.utils.get_total_norm([parameter.grad for parameter in blocks.parameters()]).item())
        optimizer.step()
    return models[rank].state_dict(), norms


def trains_like_one_process():
    rank, roles = dist.get_rank(), rw.init(rw.Layout(dp=WORLD), device="cpu").roles
    pairs = Group(dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])[0])
    groups = {f"{index}.0.{name}": group for index, group in ((1, pairs), (2, Group())) for name in ("weight", "bias")}
    weights, norms = plain_training(rank)
    for stage in STAGES:
        # Every rank starts with other weights, and must take those of the first rank of each parameter's group.
        model = nn.Sequential(*(block(index, rank) for index in range(3)))
        metadata, pipeline = StateMetadata.of(model), Pipeline(model, rw.Plan(), Group())
        shards = {name: Shard.whole(tuple(each.shape), True) for name, each in model.named_parameters()}
        options = {"zero": 3 if stage == "gathered" else stage, "share_weights": stage != "gathered"}
        engine = ZeroEngine(model, roles.gradient, reduce_groups=groups, blocks=list(model), **options)
        state = ShardedState.of(model, metadata, shards, engine, pipeline, roles)
        optimizer = engine.optimizer(momentum_sgd)
        for step in range(2):
            optimizer.zero_grad()
            loss = loss_of(model, rank, step)
            with engine.reducing_gradients(shards, shards):
                loss.backward()
            engine.finish()
            norm = roles.world.all_reduce(sum_of_squares(state.owned_gradients())).sqrt()
            assert norm.item() == pytest.approx(norms[step], rel=1e-5), stage
            optimizer.step()
        torch.testing.assert_close(model.state_dict(), weights, msg=lambda text, stage=stage: f"{stage}: {text}")


def test_each_parameter_is_sharded_reduced_and_counted_over_its_own_group(ranks):
    ranks.run(WORLD, trains_like_one_process)
