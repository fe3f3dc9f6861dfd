import copy
import io
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from tests.data_parallel.oracle import SGD, STAGES, Net, assert_matches, inputs, plain_loss, seeded, train, wrap


def groups_and_schedulers():
    def by_ndim(model, parameters):
        return [p for p in parameters if p.ndim >= 2], [p for p in parameters if p.ndim < 2]

    def by_name(model, parameters):
        named = list(model.named_parameters())
        return [item for item in named if "blocks" in item[0]], [item for item in named if "head" in item[0]]

    def by_shape(model, parameters):
        return [p for p in parameters if p.shape == (13, 13)], [p for p in parameters if p.shape == (7,)]

    def trained(model, choose, data):
        chosen_before = by_ndim(model, list(model.parameters()))

        def factory(parameters):
            first, second = choose(model, parameters) if choose else chosen_before
            return torch.optim.SGD([{"params": first, "weight_decay": 0.3}, {"params": second, "lr": 0.02}], lr=0.1)

        stepper = model.optimizer(factory) if len(data) == 1 else factory(list(model.parameters()))
        scheduler = torch.optim.lr_scheduler.StepLR(stepper, 1, 0.5)
        train(model, stepper, plain_loss, data, after_step=lambda *_: (stepper.zero_grad(), scheduler.step()))
        return model.state_dict()

    for choose in (by_ndim, by_name, by_shape, None):
        wanted = trained(seeded(Net), choose, range(2))
        for stage in STAGES:
            got = trained(wrap(seeded(Net), stage), choose, [dist.get_rank()])
            torch.testing.assert_close(got, wanted, atol=1e-5, rtol=0)


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters, trust=False):
        super().__init__(parameters, {"lr": 0.01, "trust": trust})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                p.sub_(group["lr"] * p.grad.tanh() * (p.norm() if group["trust"] else 1))


def elementwise_optimizers_match():
    adagrad = partial(torch.optim.Adagrad, initial_accumulator_value=0.1)
    adamw = partial(torch.optim.AdamW, eps=1e-3, fused=True)
    for optimizer in (adagrad, adamw, partial(torch.optim.NAdam, eps=1e-3), SignDescent):
        assert_matches(optimizer=optimizer, stages=[1, 3])


def whole_matrix_optimizers_match():
    def muon(parameters):
        return torch.optim.Muon([p for p in parameters if p.ndim == 2])

    for optimizer in (muon, torch.optim.Adafactor, partial(SignDescent, trust=True)):
        assert_matches(optimizer=optimizer, stages=STAGES, backwards=(1,), tolerance=5e-5)


def wrong_parameters_are_refused():
    for stage in STAGES[1:]:
        model = wrap(Net(), stage)
        with pytest.raises(rw.UnsupportedError, match="not among this rank's parameters"):
            model.optimizer(lambda parameters: SGD([*parameters, nn.Parameter(torch.ones(3))]))
        model(inputs(0)).sum().backward()
        with pytest.raises(rw.UnsupportedError, match=r"model\.optimizer"):
            SGD(model.parameters()).step()
        with pytest.raises(rw.UnsupportedError, match=r"model\.clip_grad_norm"):
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.norm = nn.Parameter(torch.ones(200, dtype=torch.bfloat16)), nn.LayerNorm(13)
        self.frozen = nn.Linear(13, 13).bfloat16().requires_grad_(False)

    def forward(self, x):
        return self.weight.float().sum() + self.frozen(self.norm(x).bfloat16()).float().mean()


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def small_updates_add_up_and_survive_a_resume():
    for stage in STAGES:
        saved = None
        for _ in range(2):
            model = wrap(seeded(Mixed), stage)
            stepper = model.optimizer(partial(torch.optim.SGD, lr=1e-4))
            if saved:
                model.load_state_dict(saved[0]), stepper.load_state_dict(saved[1])
            train(model, stepper, lambda model, *call: model(inputs(*call)), [0], backwards=[1] * 15)
            saved = through_a_file((model.state_dict(), stepper.state_dict()))
        weights = model.full_state_dict()
        torch.testing.assert_close(weights["weight"], torch.full((200,), 1 - 30e-4), atol=1e-5, rtol=0)
        assert saved[0]["weight"].equal(weights["weight"].bfloat16())
        assert weights["frozen.weight"].equal(seeded(Mixed).frozen.weight)


def gradients_accumulate_in_fp32():
    for stage in STAGES:
        model = wrap(nn.Linear(1, 128, bias=False), stage, compute_dtype=torch.bfloat16)
        model.optimizer(SGD)
        for value in (256.0, 1.0, 0.5):  # their sum does not fit bf16
            with model.no_sync():
                model(torch.tensor([[value]])).sum().backward()
        assert model.clip_grad_norm(1e9) == pytest.approx(257.5 * 128**0.5)
        assert model.module.weight.dtype == torch.bfloat16
        assert model.module.weight.main_grad.unique().tolist() == [257.5]


def edits_reach_the_masters():
    for stage in STAGES:
        model = wrap(seeded(Net), stage, compute_dtype=torch.bfloat16)
        stepper = model.optimizer(partial(torch.optim.SGD, lr=0.0))
        model.module.stem.weight.data.mul_(2)
        train(model, stepper, plain_loss, [0], backwards=(1,))
        weights, start = model.full_state_dict(), seeded(Net).state_dict()
        assert weights["stem.weight"].equal(2 * start["stem.weight"].bfloat16().float())
        assert weights["head.weight"].equal(start["head.weight"])


def a_bf16_model_takes_a_plain_optimizer():
    model = rw.DataParallel(nn.Linear(1, 1, bias=False).bfloat16())
    nn.init.zeros_(model.module.weight)
    stepper = torch.optim.SGD(model.parameters(), lr=1)
    for _ in range(2):
        model(torch.tensor([[2.0 + 4 * dist.get_rank()]]).bfloat16()).sum().backward()
        stepper.step()
        stepper.zero_grad(set_to_none=False)
    assert model.module.weight.item() == -8


def another_ranks_state_is_refused():
    model = wrap(Net(), 1)
    stepper = model.optimizer(SGD)
    train(model, stepper, plain_loss, [0], backwards=(1,))
    states = [None, None]
    dist.all_gather_object(states, stepper.state_dict())
    stepper.load_state_dict(states[dist.get_rank()])
    with pytest.raises(rw.InputError, match="saved by another rank"):
        stepper.load_state_dict(states[1 - dist.get_rank()])


def one_ranks_infinity_makes_all_skip():
    def poisoned(model, rank, *call):
        return plain_loss(model, rank, *call) + model(inputs(0), lambda net, x: net.head.bias[0]) * [0, torch.inf][rank]

    for stage in STAGES:
        model = wrap(seeded(Net), stage)
        stepper = model.optimizer(partial(torch.optim.AdamW, fused=True))
        train(model, stepper, plain_loss, [0], backwards=(1,))
        before = copy.deepcopy((model.state_dict(), stepper.state_dict()["state"]))
        with pytest.warns(RuntimeWarning, match="Step 2 was skipped"), pytest.raises(rw.TrainingError, match="5 steps"):
            train(model, stepper, poisoned, [dist.get_rank()], backwards=[1] * 5)
        torch.testing.assert_close((model.state_dict(), stepper.state_dict()["state"]), before, atol=0, rtol=0)
        stepper.zero_grad()
        train(model, stepper, plain_loss, [0], backwards=(1,))
        assert (model.state_dict()["head.bias"] - before[0]["head.bias"]).abs().min() > 0


def steps_with_a_closure():
    def trained(model, stepper, data):
        def closure():
            stepper.zero_grad()
            (sum(plain_loss(model, rank, 0, 0) for rank in data) / len(data)).backward()

        stepper.step(closure), stepper.step(closure=closure)
        return model.state_dict()

    wanted = trained(reference := seeded(Net), SGD(reference.parameters()), range(2))
    for model in (wrap(seeded(Net), stage) for stage in STAGES):
        torch.testing.assert_close(trained(model, model.optimizer(SGD), [dist.get_rank()]), wanted)


def deferred_weight_gradients():
    def loss(model, *call):
        with store:
            return plain_loss(model, *call)

    wanted = seeded(Net)
    train(wanted, SGD(wanted.parameters()), plain_loss, range(2), backwards=(2,))
    for stage in STAGES:
        model, store = wrap(seeded(Net), stage), rw.WeightGradStore()
        stepper = model.optimizer(SGD) if stage else SGD(model.parameters())
        for microbatch in range(2):
            loss(model, dist.get_rank(), 0, microbatch).backward()
            store.flush()
        for _ in range(2):
            with pytest.raises(rw.TrainingError, match="pending"):
                stepper.step()
            store.pop()
        stepper.step()
        torch.testing.assert_close(model.state_dict(), wanted.state_dict(), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "scenario",
    [
        groups_and_schedulers,
        elementwise_optimizers_match,
        whole_matrix_optimizers_match,
        wrong_parameters_are_refused,
        small_updates_add_up_and_survive_a_resume,
        gradients_accumulate_in_fp32,
        edits_reach_the_masters,
        a_bf16_model_takes_a_plain_optimizer,
        another_ranks_state_is_refused,
        one_ranks_infinity_makes_all_skip,
        steps_with_a_closure,
        deferred_weight_gradients,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks.run(2, scenario)
