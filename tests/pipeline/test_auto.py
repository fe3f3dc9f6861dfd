import json
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise.pipeline import Pipeline
from rankwise.plan import Plan
from rankwise.schedules import simulate
from tests.pipeline.harness import WIDTH, cut, rows, squared, stack


def noisy_stack():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Dropout(), nn.Tanh()) for _ in range(8)))


def gradients_with_dropout(kind):
    model = noisy_stack()
    pipeline = cut(model, schedule=kind, microbatches=5)
    losses = [pipeline.run(rows(5), partial(squared, model)) for _ in range(2)]
    return losses, {name: weight.grad for name, weight in model.named_parameters()}, torch.get_rng_state()


def test_neither_measuring_nor_the_schedule_changes_training_even_with_dropout(ranks):
    auto, *others = (ranks.run(2, gradients_with_dropout, kind) for kind in ("auto", "zb-v", "v-half"))
    first_step, second_step = auto[0][0]
    assert first_step != second_step
    for other in others:
        torch.testing.assert_close(auto, other, atol=0, rtol=0)


def chosen(recompute=False, **options):
    model = nn.Sequential(*(stack(4) for _ in range(4)))
    pipeline = cut(model, schedule="auto", microbatches=6, **options)
    for block in pipeline.blocks if recompute else []:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    assert pipeline.choice() is None
    pipeline.run(rows(6, size=64), partial(squared, model))
    return pipeline


def choices_of_two_pipelines():
    model, group = stack(), dist.new_subgroups(2)[0]
    pipeline = Pipeline(model, Plan(), group, "auto", 6, peers=dist.group.WORLD)
    pipeline.run(rows(6, size=1 + 5000 * (dist.get_rank() // 2)), partial(squared, model))
    return pipeline.choice()


def test_all_peers_agree_though_their_timings_differ(ranks):
    first, *others = ranks.run(4, choices_of_two_pipelines)
    assert first is not None and all(other == first for other in others)


def resumed():
    before, model = chosen(), nn.Sequential(*(stack(4) for _ in range(4)))
    saved = json.loads(json.dumps(before.choice()))
    after = cut(model, schedule="auto", microbatches=6)
    after.restore(saved)
    after.run(rows(6), partial(squared, model))
    assert (after.schedule, after.choice()) == (before.schedule, saved)
    other = cut(stack(), schedule="auto", microbatches=6)
    other.restore(saved)
    assert other.choice() is None


def test_a_resumed_run_keeps_its_choice_where_it_fits(ranks):
    ranks.run(2, resumed)


def memory(recompute, limit):
    pipeline = chosen(recompute, memory_limit=limit)
    costs = pipeline._arrangement.costs
    return simulate(pipeline.schedule, costs).peak_memory, min(costs.w_memory)


def test_memory_is_measured_and_kept_within_the_limit(ranks):
    peak, plain_share = ranks.run(2, memory, False, 1.5)[0]
    assert peak <= 1.5
    peak, recomputed_share = ranks.run(2, memory, True, None)[0]
    assert peak < 2.5 and recomputed_share > 2 * plain_share
