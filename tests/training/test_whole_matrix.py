"""Optimizers that need whole tensors, and lists of optimizers, against the same ones in one plain process."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn

import rankwise as rw
from rankwise.parallel.data import optimizer_probe, whole_matrix
from tests.experts.mixtures import mixture
from tests.models import VOCABULARY, assert_same_weights, batches, share, tiny_model


class PolarDescent(torch.optim.Optimizer):
    """Muon's idea in float64. Muon itself rounds to bf16, which turns a last-bit difference into a visible one."""

    def __init__(self, parameters, lr=0.02):
        super().__init__(parameters, dict(lr=lr))
        self.updates = 0

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for matrix in (each for each in group["params"] if each.grad is not None):
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                x = momentum.mul_(0.9).add_(matrix.grad).double()
                x = x / x.norm()
                for _ in range(3):
                    x = 1.5 * x - 0.5 * x @ x.T @ x
                matrix.mul_(0.99).sub_(x.float(), alpha=group["lr"] * matrix.shape[0] / matrix.shape[1])
                self.updates += 1


def polar_and_sgd(parameters):
    matrices, others = ([each for each in parameters if (each.ndim == 2) == side] for side in (True, False))
    return [PolarDescent(matrices), torch.optim.SGD(others, lr=0.1, momentum=0.5)]


def adafactor(parameters):
    return [torch.optim.Adafactor(parameters, lr=0.01, eps=(1e-6, 1e-3))]


def build(family):
    return mixture(family, experts=3) if family == "gpt_oss" else tiny_model(family, layers=2)


DECAY = partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.7)


def in_one_process(family, factory):
    model = build(family)
    optimizers = factory(list(model.parameters()))
    schedulers = list(map(DECAY, optimizers))
    for batch in batches():
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for each in (*optimizers, *schedulers):
            each.step()
        model.zero_grad()
    return model.state_dict()


def train_and_change_layout(family, factory, layouts, folder):
    """A step at each layout, with a checkpoint between them."""
    updates = []
    for step, (batch, (layout, zero)) in enumerate(zip(batches(), layouts, strict=True)):
        mesh = rw.init(rw.Layout(**layout))
        trainer = rw.parallelize(build(family), mesh, factory, zero=zero, clip=0.5, microbatches=2, scheduler=DECAY)
        if step:
            trainer.load(folder)
        with mock.patch.object(whole_matrix, "_BATCH_ELEMENTS_A_RANK", 2000):
            trainer.step(share(batch, trainer.data_rank, trainer.data_size))
        trainer.save(folder)
        updates.append(getattr(trainer.optimizer.optimizers[0], "updates", None))
    return trainer.full_state_dict(), updates


@pytest.mark.parametrize(
    ("world", "family", "factory", "layouts"),
    [
        (2, "gpt2", polar_and_sgd, [(dict(dp=2), 0), (dict(tp=2), 0), (dict(dp=2), 3)]),
        (4, "llama", polar_and_sgd, [(dict(tp=2, dp=2), 1), (dict(dp=2, pp=2), 2), (dict(tp=4), 0)]),
        (2, "llama", adafactor, [(dict(dp=2), 1), (dict(pp=2), 0), (dict(tp=2), 0)]),
        (2, "gpt_oss", adafactor, [(dict(ep=2), 0), (dict(cp=2), 1), (dict(ep=2), 3)]),
    ],
)
def test_every_layout_equals_one_process(ranks, tmp_path, world, family, factory, layouts):
    outcomes = ranks.run(world, train_and_change_layout, family, factory, layouts, tmp_path)
    assert_same_weights(outcomes[0][0], in_one_process(family, factory))
    if factory is polar_and_sgd:
        matrices = sum(each.ndim == 2 for each in tiny_model(family, layers=2).parameters())
        for by_rank in zip(*(updates for _, updates in outcomes), strict=True):
            assert sum(by_rank) == matrices, "each matrix is updated once"
            assert min(by_rank) > 0


def refuse_an_overlap():
    def twice(parameters):
        return [torch.optim.SGD(parameters), torch.optim.AdamW(parameters[:1])]

    with pytest.raises(rw.InputError, match="same parameter"):
        rw.parallelize(tiny_model(layers=1), rw.init(rw.Layout(dp=1)), twice)


def test_two_optimizers_cannot_share_a_parameter(ranks):
    ranks.run(1, refuse_an_overlap)


class Descent(torch.optim.Optimizer):
    """SGD on `rule(optimizer, group, index, parameter)` times the gradient."""

    def __init__(self, parameters, rule, momentum_dtype=torch.float32):
        super().__init__(parameters, dict(lr=0.1))
        self.rule, self.momentum_dtype = rule, momentum_dtype

    @torch.no_grad()
    def step(self):
        self.state["steps"] = self.state.get("steps", 0) + 1  # as MADGRAD counts them
        for group in self.param_groups:
            for index, each in enumerate(group["params"]):
                momentum = self.state[each].setdefault("momentum", torch.zeros_like(each, dtype=self.momentum_dtype))
                assert momentum.dtype == self.momentum_dtype
                each.sub_(
                    momentum.add_(each.grad) * self.rule(self, group, index, each),
                    alpha=group["lr"] / self.state["steps"],
                )


def by_shape(model):
    """Adagrad makes its state when it is built."""
    tables, others = ([p for p in model.parameters() if (len(p) == VOCABULARY) == side] for side in (True, False))
    groups = [{"params": [each], "lr": 1 / each.shape[-1]} for each in others]
    return [torch.optim.Adafactor(tables, eps=(1e-6, 1e-3)), torch.optim.Adagrad(groups, initial_accumulator_value=0.1)]


def by_attribute(model):
    for number, each in enumerate(model.parameters()):
        each.lr_mul, each.is_normalised = 1 / (1 + number), number == 1

    def rule(_, group, index, p):
        return getattr(p, "lr_mul", 1) * (1 / (1 + p.grad.norm()) if getattr(p, "is_normalised", False) else 1)

    parameters = list(model.parameters())
    return [Descent(parameters[:4], rule, torch.float64), Descent(parameters[4:], rule)]


def by_name(model):
    def rule(_, group, index, p):
        return 1 / (1 + p.grad.norm()) if "q_proj" in group["param_names"][index] else 1

    return [Descent(model.named_parameters(), rule)]


def polynomial(optimizer):
    return transformers.get_polynomial_decay_schedule_with_warmup(optimizer, 0, 5)  # reads `defaults`


def train_by_rule(factory, scheduler, folder):
    for step, (layout, zero) in enumerate([(dict(tp=2), 0), (dict(ep=2), 1), (dict(dp=2), 3)]):
        model, mesh = mixture("mixtral", layers=1), rw.init(rw.Layout(**layout))
        trainer = rw.parallelize(model, mesh, lambda _, m=model: factory(m), zero=zero, scheduler=scheduler)
        if step:
            trainer.load(folder)
        trainer.step(share(batches()[step], trainer.data_rank, trainer.data_size))
        trainer.save(folder)
    return trainer.full_state_dict()


@pytest.mark.parametrize(("factory", "scheduler"), [(by_shape, DECAY), (by_attribute, DECAY), (by_name, polynomial)])
def test_rules_see_each_parameter_as_one_process_does(ranks, tmp_path, factory, scheduler):
    model = mixture("mixtral", layers=1)
    optimizers = factory(model)
    steppers = [*optimizers, *map(scheduler, optimizers)]
    for batch in batches():
        model(**batch).loss.backward()
        for each in steppers:
            each.step()
        model.zero_grad()
    assert_same_weights(ranks.run(2, train_by_rule, factory, scheduler, tmp_path)[0], model.state_dict())


def late_step_size(_, group, index, p):
    group["sum"] = group.get("sum", 0) + p.grad.abs().sum().item()
    return 1 + (group["sum"] > 1e9)


def faint_statistic(_, group, index, p):
    return 1 + 1e-3 * sum(each.grad.std() for each in group["params"])


def reduces_its_own(_, group, index, p):
    dist.all_reduce(p.grad)
    return 1


@pytest.mark.parametrize(
    ("rule", "is_elementwise", "reason"),
    [
        (lambda _, group, index, p: p.grad.abs().rsqrt(), True, None),
        (lambda _, group, index, p: p.norm() if p.ndim == 3 else 1, False, None),
        (lambda self, group, index, p: p.norm() if self.state[p].get("is_matrix") else 1, False, None),
        (late_step_size, False, "all of them together"),
        (faint_statistic, False, "all of them together"),
        (reduces_its_own, False, "collectives of its own"),
        (lambda _, group, index, p: p.label, False, "AttributeError"),
    ],
)
def test_the_probe_finds_what_an_update_depends_on(rule, is_elementwise, reason):
    parameters = [nn.Parameter(torch.ones(shape)) for shape in [(2, 2), (2, 2), (2, 2, 2), (2,)]]
    optimizer = Descent(parameters, rule)
    optimizer.state[parameters[1]]["is_matrix"] = True
    assert optimizer_probe.is_elementwise(optimizer) == is_elementwise
    found = optimizer_probe.why_not_separable(optimizer)
    assert found is None if reason is None else reason in found


def refuse_a_list_of_its_own():
    def factory(parameters):
        optimizer = Descent(parameters, lambda self, group, index, p: 2 if p in self.matrices else 1)
        optimizer.matrices = {each for each in parameters if each.ndim == 2}
        return optimizer

    mesh = rw.init(rw.Layout(dp=2))
    rw.parallelize(tiny_model(layers=1), mesh, factory)
    for settings in (dict(zero=1), dict(precision="bf16")):
        with pytest.raises(rw.UnsupportedError, match="Descent keeps its parameters in `matrices`"):
            rw.parallelize(tiny_model(layers=1), mesh, factory, **settings)


def test_an_optimizer_that_would_not_recognise_shards_is_refused(ranks):
    ranks.run(2, refuse_a_list_of_its_own)
