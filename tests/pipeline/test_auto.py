from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwise as rw
from rankwise.distributed.group import Group
from rankwise.ops.patch import Level, wrap
from rankwise.parallel.pipeline import Pipeline
from rankwise.parallel.pipeline.tuning import ScheduleTuner
from rankwise.plan import Plan
from rankwise.schedules import Costs, simulate
from tests.models import batches, tiny_model
from tests.pipeline.harness import SGD, WIDTH, cut, rows, squared, stack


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
        wrap(block, Level.RECOMPUTE, partial(checkpoint, use_reentrant=False))
    assert pipeline.choice() is None
    pipeline.run(rows(6, size=64), partial(squared, model))
    return pipeline


def choices_of_two_pipelines():
    model, group = stack(), dist.new_subgroups(2)[0]
    pipeline = Pipeline(model, Plan(), Group(group), "auto", 6, peers=Group.world())
    pipeline.run(rows(6, size=1 + 5000 * (dist.get_rank() // 2)), partial(squared, model))
    return pipeline.choice()


def test_all_peers_agree_though_their_timings_differ(ranks):
    first, *others = ranks.run(4, choices_of_two_pipelines)
    assert first is not None and all(other == first for other in others)


def resumed(folder):
    def start(layers=4):
        return rw.parallelize(tiny_model(layers=layers), rw.init(rw.Layout(pp=2)), SGD, microbatches=4)

    first, second = batches(2)
    before = start()
    before.step(first)
    before.save(folder)
    after = start()
    after.load(folder)
    assert after.step(second).loss == before.step(second).loss
    # Timings are part of a choice, so a second measurement could not pass for the first.
    assert after.pipeline.choice() == before.pipeline.choice() is not None
    assert after.pipeline.report().schedule == before.pipeline.schedule
    torch.testing.assert_close(after.full_state_dict(), before.full_state_dict(), atol=0, rtol=0)
    other = start(layers=6).pipeline
    other.restore(before.pipeline.choice())
    assert other.choice() is None


def test_a_resumed_run_keeps_its_choice_where_it_fits(ranks, tmp_path):
    ranks.run(2, resumed, tmp_path)


def memory(recompute, limit):
    pipeline = chosen(recompute, memory_limit=limit)
    costs = pipeline._partition.costs
    return simulate(pipeline.schedule, costs).peak_memory, min(costs.w_memory)


def test_memory_is_measured_and_kept_within_the_limit(ranks):
    peak, plain_share = ranks.run(2, memory, False, 1.5)[0]
    assert peak <= 1.5
    peak, recomputed_share = ranks.run(2, memory, True, None)[0]
    assert peak < 2.5 and recomputed_share > 2 * plain_share


def test_the_default_limit_is_the_peak_of_1f1b_on_its_own_cut():
    # As in distilgpt2: the head is nearly half of the work, so 1F1B's first rank holds 2 microbatches of 5 blocks.
    shares = [range(0), range(3), range(3, 6), range(6, 6)]
    tuner = ScheduleTuner([1, *[10] * 6, 48], shares, (0, 1, 1, 0), 4, None)
    times, memory = [1, 30, 30, 48], [0, 3, 3, 2]
    costs = Costs(times, times, times, memory=memory)
    timeline = simulate(tuner.best(costs, tuner.first_schedule()), costs)
    assert 9 <= timeline.peak_memory <= 10 and timeline.bubble_rate < 0.25
