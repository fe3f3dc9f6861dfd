"""Everything in a model's state_dict survives a checkpoint, at any layout."""

import json
from collections import OrderedDict, deque
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import rankwise as rw
from rankwise.checkpoint.values import decode, encode

BATCH = {"input": torch.arange(8.0).view(2, 4) / 8}
SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5)


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 10)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class CountingInATensor(Counting):
    def get_extra_state(self):
        return torch.ones(self.calls)

    def set_extra_state(self, state):
        self.calls = len(state)


class CountingInHooks(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.calls = 0
        self.register_state_dict_post_hook(lambda own, state, prefix, _: state.update({f"{prefix}n": own.calls}))
        self.register_load_state_dict_pre_hook(
            lambda own, state, prefix, *_: setattr(own, "calls", state.pop(f"{prefix}n"))
        )

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + self.calls / 10)


class Buffered(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("grows", torch.zeros(1))
        self.register_buffer("filled", None)
        self.register_buffer("emptied", torch.ones(2))
        self.register_buffer("mask", torch.tensor([0, -torch.inf]))

    def forward(self, x):
        self.grows, self.emptied = torch.cat([self.grows, x.detach()[0, :1]]), None
        if self.filled is None:
            self.filled = x.detach().t()
            self.register_buffer("late", x.detach().sum())
        return super().forward(x - self.filled.t()) + self.grows.mean() + self.late


def build(wrap=checkpoint_wrapper):
    torch.manual_seed(0)
    kinds = Counting, CountingInATensor, CountingInHooks, Buffered
    layers = [kind(4, 4) for kind in kinds]
    return nn.Sequential(*layers, wrap(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.Tanh())))


def parallel(model, layout, zero=0):
    mesh = rw.init(rw.Layout(**{"dp": 1, **layout}), device="cpu")
    return rw.parallelize(model, mesh, SGD, zero=zero, plan=rw.Plan(loss=lambda output, _: output.square().mean()))


def one_process(steps):
    model = build()
    optimizer = SGD(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(BATCH["input"]).square().mean().backward()
        optimizer.step()
    return dict(model.state_dict())


def resume_across_layouts(path):
    states = []
    for number, (layout, zero) in enumerate([(dict(dp=2), 3), (dict(pp=2), 0), (dict(dp=2), 0), (dict(pp=2), 0)]):
        trainer = parallel(build(checkpoint_wrapper if number < 3 else lambda block: block), layout, zero)
        if number:
            trainer.load(path)
        trainer.step(BATCH)
        trainer.save(path)
        states.append(trainer.full_state_dict())
        if number == 1:
            trainer.export(path / "export")
    trainer.load(path / "save-000003")
    return [*states, trainer.full_state_dict()]


def test_wrappers_extra_state_and_changing_buffers_resume_at_any_layout(ranks, tmp_path):
    states = ranks.run(2, resume_across_layouts, tmp_path)[0]
    torch.testing.assert_close(states, [one_process(steps) for steps in (1, 2, 3, 4, 3)])
    tensors = {key: value for key, value in one_process(2).items() if isinstance(value, torch.Tensor)}
    torch.testing.assert_close(load_file(tmp_path / "export" / "model.safetensors"), tensors)


def refusals(path):
    parallel(build(), dict(dp=2)).save(path)
    wider, without, unsavable = build(), build(), build()
    wider[3].mask = torch.zeros(3)
    without[0] = nn.Linear(4, 4)
    for model, name in ((wider, r"3\.mask is \[2\] there and \[3\] here"), (without, r"0\._extra_state is present")):
        with pytest.raises(rw.CheckpointError, match=name):
            parallel(model, dict(pp=2)).load(path)
    unsavable[0].calls = object()
    with pytest.raises(rw.CheckpointError, match=r"0\._extra_state: Cannot save a object"):
        parallel(unsavable, dict(dp=2)).save(path)
    diverged = build()
    diverged[3].grows.fill_(torch.nan)
    with pytest.raises(rw.TrainingError, match=r"3\.grows holds NaN"):
        parallel(diverged, dict(dp=2)).save(path)


def test_state_that_does_not_fit_or_cannot_be_saved_is_refused(ranks, tmp_path):
    ranks.run(2, refusals, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["save-000001"]


@pytest.mark.parametrize(
    "value",
    [
        OrderedDict({(1, "a"): {b"\xff"}}),
        deque([1.5], maxlen=3),
        np.zeros((0, 3), np.float32),
        np.int16(3),
        torch.zeros(0, 3),
        torch.tensor([1 + 2j]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_keep_their_type_through_json(value):
    assert repr(decode(json.loads(json.dumps(encode(value))))) == repr(value)
