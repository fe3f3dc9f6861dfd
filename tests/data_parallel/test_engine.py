"""The engine as `parallelize` drives it: meta parameters, bucket scopes and split backward passes."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from rankwise.distributed.group import Group
from rankwise.parallel.data import ZeroEngine
from tests.data_parallel.oracle import SGD, STAGES, inputs, layers, seeded


class TwoStages(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.head = layers(6), nn.Linear(13, 7, bias=False)

    def forward(self, x, stage):
        for block in self.blocks[3 * stage : 3 * stage + 3]:
            x = block(x)
        return x


def loss_of(model, x):
    return nn.functional.linear(x, model.head.weight).square().mean()  # after forward has returned


def build_engine(stage, **options):
    with torch.device("meta"):
        model = TwoStages()
    names = list(dict(model.named_parameters()))
    group = Group.world() if dist.get_world_size() > 1 else Group()
    options.update(zero=3 if stage == "gathered" else stage, share_weights=stage != "gathered", bucket_mb=0.001)
    engine = ZeroEngine(model, group, bucket_scopes=[names[:12], names[12:]], blocks=list(model.blocks), **options)
    start = seeded(TwoStages).state_dict()
    with engine.editing():
        for name, first, last, tensor in engine.slices:
            tensor.view(-1).copy_(start[name].view(-1)[first:last])
    return model, engine, [names[:12], names[12:]]


def run_schedule(model, engine, names, schedule):
    stores, ends = [rw.WeightGradStore(), rw.WeightGradStore()], {}
    for kind, stage, microbatch in ((word[0], int(word[1]), int(word[2])) for word in schedule.split()):
        final = names[stage] if microbatch == 1 else []
        if kind == "F":
            x = ends[0, microbatch][1].detach().requires_grad_() if stage else inputs(dist.get_rank(), microbatch)
            with stores[stage] if "W" in schedule else torch.enable_grad():
                y = model(x, stage)
            ends[stage, microbatch] = x, loss_of(model, y) if stage else y
        elif kind == "W":
            with engine.reducing_gradients(names[stage], final):
                stores[stage].pop()
        else:
            with torch.enable_grad() if "W" in schedule else engine.reducing_gradients(names[stage], final):
                ends[stage, microbatch][1].backward(None if stage else ends[1, microbatch][0].grad)
            stores[stage].flush()
    engine.finish()


def matches_under(schedule):
    reference = seeded(TwoStages)
    stepper = SGD(reference.parameters())
    for _ in range(2):
        stepper.zero_grad()
        for x in (inputs(rank, microbatch) for rank in range(dist.get_world_size()) for microbatch in range(2)):
            loss_of(reference, reference(reference(x, 0), 1)).backward()
        stepper.step()
    for stage in STAGES:
        model, engine, names = build_engine(stage)
        stepper = engine.optimizer(SGD)
        for _ in range(2):
            stepper.zero_grad()
            run_schedule(model, engine, names, schedule)
            stepper.step()
        for name, first, last, tensor in engine.slices:
            torch.testing.assert_close(tensor.grad.view(-1), reference.get_parameter(name).grad.view(-1)[first:last])
        torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize(
    "schedule",
    ["F00 F01 F10 B10 F11 B00 B11 B01", "F00 F10 F01 B10 F11 B00 B11 W10 B01 W00 W11 W01"],
    ids=["fused", "zero-bubble"],
)
def test_interleaved_stages_match_one_process(ranks, world, schedule):
    ranks.run(world, matches_under, schedule)


def buckets_leave_during_the_pass():
    for schedule in ("F00 F10 B10 B00 F01 F11 B11 B01", "F00 F10 B10 B00 F01 F11 B11 B01 W10 W00 W11 W01"):
        model, engine, names = build_engine(2)
        holding, acquire = [], engine.reducer._staging.acquire
        engine.reducer._staging.acquire = lambda bucket, r=engine, h=holding, acquire=acquire: (
            h.append(sum(flat.whole is not None for flat in r.reducer.flats)),
            acquire(bucket),
        )[1]
        run_schedule(model, engine, names, schedule)
        assert len(engine.buckets) >= 6 and max(holding) <= 3


def test_zero_2_never_holds_all_gradients(ranks):
    ranks.run(2, buckets_leave_during_the_pass)


def slices_of(stage):
    model, engine, _ = build_engine(stage, compute_dtype=torch.bfloat16)
    assert {(p.dtype, p.is_meta) for p in model.parameters()} == {(torch.bfloat16, False)}
    assert {(each.tensor.dtype, each.tensor.numel() - each.stop + each.start) for each in engine.slices} == {
        (torch.float32, 0)
    }
    return [each[:3] for each in engine.slices]


def test_slices_cover_each_parameter_once(ranks):
    held = [each for rank in ranks.run(3, slices_of, 3) for each in rank]
    for name, parameter in TwoStages().named_parameters():
        covered = [index for other, start, stop in held if other == name for index in range(start, stop)]
        assert covered == list(range(parameter.numel()))
