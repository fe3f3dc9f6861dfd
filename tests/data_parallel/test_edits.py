"""Writes to weights give what they give in one process, or are refused before anything changes."""

import copy
import os
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import rankwise as rw
from tests.data_parallel.oracle import SGD, STAGES, Net, assert_matches, inputs, plain_loss, seeded, train, wrap


def elementwise_edits_match():
    def edit(model, stepper):
        stepper.zero_grad()
        net = getattr(model, "module", model)
        weight, parameters = net.head.weight, list(net.parameters())
        with torch.no_grad():
            average = [parameter.detach().clone() for parameter in parameters]
            torch._foreach_mul_(parameters, 0.5)
            torch._foreach_lerp_(average, parameters, 0.25)
            for parameter, value in zip(parameters, average, strict=True):
                parameter.copy_(value)
            weight[weight.abs() < 0.05] = 0
            weight *= torch.tensor(1.1)
            weight.data = torch.where(weight > 0.1, weight.sign() * 0.1, weight.data)
            nn.init.constant_(net.head.bias, 0.25), nn.init.zeros_(net.stem.bias)
            net.stem.weight.data.clamp_(-0.2, 0.2)
            assert weight.isfinite().all() and f"{weight.norm():.2f}" and repr(weight).startswith("Parameter")
            assert type(pickle.loads(pickle.dumps(weight.detach()))) is torch.Tensor
            assert copy.deepcopy(weight).equal(weight)
        net.to("cpu")

    assert_matches(after_step=edit, stages=[2, 3, "gathered"])


SHAPE_DEPENDENT = [
    lambda w: w.copy_(functional.normalize(w, dim=1)),
    lambda w: functional.normalize(w, dim=1, out=w),
    lambda w: w[:1].zero_(),
    lambda w: w.data.__setitem__(slice(0, 1), 0),
    lambda w: w.data.t().mul_(torch.ones(1, 1)),
    lambda w: w.div_(w.norm()),
    lambda w: w.div_(w.norm().item() + 1),
    lambda w: w.mul_(0.5 if w.norm() > 1 else 0.9),
    lambda w: w.add_(torch.randn_like(w)),
    lambda w: w.renorm_(2, 0, 0.1),
    lambda w: setattr(w, "data", w.data.flip(0)),
    lambda w: torch._foreach_div_([w], torch._foreach_norm([w])),
    nn.init.eye_,
    nn.init.xavier_uniform_,
    nn.init.kaiming_uniform_,
    nn.init.normal_,
]


def other_edits_are_refused_at_zero_3():
    for stage in (3, "gathered"):
        model = wrap(seeded(Net), stage)
        for edit in SHAPE_DEPENDENT:
            with torch.no_grad():
                model(inputs(0))
                with pytest.raises(rw.UnsupportedError, match=r"cannot change stem\.weight at zero=3"):
                    edit(model.module.stem.weight)
        torch.testing.assert_close(model.state_dict(), seeded(Net).state_dict(), atol=0, rtol=0)
    trainer = rw.parallelize(
        Net(), rw.init(rw.Layout(dp=2)), SGD, zero=3, plan=rw.Plan(loss=lambda output, _: output.mean())
    )
    with pytest.raises(rw.UnsupportedError, match="load_state_dict"):
        nn.init.eye_(trainer.model.head.weight)


def a_late_write_inside_a_pass_is_refused():
    def in_place(net, x):
        if dist.get_rank() == 1:
            net.blocks[1][0].weight.data[0, 0] += 1
        return net.straight(x)

    def assigned(net, x):
        net.blocks[1][0].weight.data = net.blocks[1][0].weight.data * 2
        return net.straight(x)

    for stage in (3, "gathered"):
        model = wrap(Net(), stage)
        train(model, model.optimizer(SGD), plain_loss, [0])
        for route in (in_place, assigned):
            with pytest.raises(rw.UnsupportedError, match=r"changes blocks\.1\.0\.weight in place"):
                model(inputs(0), route)
        bias = model.module.stem.bias
        bias.register_hook(lambda gradient, bias=bias: bias.data.sub_(gradient) * 0 + gradient)
        with pytest.raises(rw.UnsupportedError, match=r"changes? stem\.bias"):
            model(inputs(0)).sum().backward()


def writes_that_keep_the_sum_of_the_bits_are_refused():
    for stage in (3, "gathered"):
        for edit in (lambda w: w.mul_(2), torch.Tensor.neg_, lambda w: w.copy_(w.flip(1))):
            layer = nn.Linear(32, 32, bias=False)
            layer.forward = lambda x, w=layer.weight, edit=edit: x @ (edit(w.data) if dist.get_rank() else w)
            with pytest.raises(rw.UnsupportedError, match="changes weight in place"):
                wrap(layer, stage)(inputs(0, width=32))


def an_elementwise_write_in_a_gradient_hook_is_refused():
    for stage in (3, "gathered"):
        for on_activation in (False, True):
            model = wrap(Net(), stage)
            bias, output = model.module.stem.bias, model(inputs(0))

            def hook(_, bias=bias):
                if dist.get_rank() == 1:
                    bias.data.mul_(0.5)

            (output if on_activation else bias).register_hook(hook)
            with pytest.raises(rw.UnsupportedError, match=r"changes stem\.bias in place"):
                output.sum().backward()


def a_post_accumulate_hook_may_write():
    def clamp(bias):
        bias.data.clamp_(-0.1, 0.1)

    for stage in (3, "gathered"):
        model = wrap(seeded(Net), stage)
        model.module.head.bias.register_post_accumulate_grad_hook(clamp)
        for _ in range(2):
            model(inputs(0)).sum().backward()
        assert model.state_dict()["head.bias"].abs().max() <= 0.1


def a_reduction_between_passes_is_the_slices():
    squares = wrap(seeded(Net), 3).module.head.weight.detach().square().sum()
    dist.all_reduce(squares)
    assert squares.item() == pytest.approx(seeded(Net).head.weight.square().sum().item())


def ties_through_data_are_refused():
    def tied(view):
        net = Net()
        net.blocks[0][0].weight.data = view(net.stem.weight.data)
        return net

    message = r"blocks\.0\.0\.weight.* same memory"
    for view in (torch.Tensor.detach, torch.Tensor.t):
        with pytest.raises(rw.UnsupportedError, match=message):
            rw.DataParallel(tied(view))
    plan = rw.Plan(loss=lambda output, _: output.mean(), blocks="blocks", tp={"stem": "colwise_gather_output"})
    with pytest.raises(rw.UnsupportedError, match=message):
        rw.parallelize(tied(torch.Tensor.detach), rw.init(rw.Layout(tp=2)), SGD, plan=plan)
    for stage in (0, 1, 3):
        model = wrap(Net(), stage)
        stepper = model.optimizer(SGD)
        with pytest.raises(rw.UnsupportedError, match=message):
            model.module.blocks[0][0].weight.data = model.module.stem.weight.data
            stepper.step()


def neighbours_in_one_tensor_are_not_ties():
    def build():
        net = Net()
        net.stem.weight.data, net.blocks[0][0].weight.data = (0.2 * torch.randn(13, 26)).chunk(2, dim=1)
        return net

    assert_matches(build, stages=[0])


def a_forked_child_changes_only_its_own_copy():
    for stage in STAGES:
        model = wrap(seeded(Net), stage)
        weights = list(model.parameters())
        before = [weight.detach().clone() for weight in weights]
        if not (child := os.fork()):
            status = 1
            try:
                inherited = all(map(torch.equal, weights, before))
                status = int(not inherited or any(weight.data.zero_().any() for weight in weights))
            finally:
                os._exit(status)
        assert os.waitpid(child, 0)[1] == 0
        dist.barrier()
        torch.testing.assert_close(model.state_dict(), seeded(Net).state_dict(), atol=0, rtol=0)


def backward_through_weights_from_before_a_step_raises():
    for stage in STAGES:
        model = wrap(Net(), stage)
        stepper, loss = model.optimizer(SGD), model(inputs(0)).sum()
        loss.backward(retain_graph=True)
        stepper.step()
        with pytest.raises(RuntimeError, match="inplace operation"):
            loss.backward()


@pytest.mark.parametrize(
    "scenario",
    [
        elementwise_edits_match,
        other_edits_are_refused_at_zero_3,
        a_late_write_inside_a_pass_is_refused,
        writes_that_keep_the_sum_of_the_bits_are_refused,
        an_elementwise_write_in_a_gradient_hook_is_refused,
        a_post_accumulate_hook_may_write,
        a_reduction_between_passes_is_the_slices,
        ties_through_data_are_refused,
        neighbours_in_one_tensor_are_not_ties,
        a_forked_child_changes_only_its_own_copy,
        backward_through_weights_from_before_a_step_raises,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks.run(2, scenario)
