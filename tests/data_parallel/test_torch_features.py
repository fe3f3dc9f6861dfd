"""Parts of PyTorch that look at gradients behind the wrapper's back work as in one process, or are refused."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import rankwise as rw
from tests.data_parallel.oracle import SGD, STAGES, Net, inputs, plain_loss, seeded, train, wrap


def mean_loss(model, step=0):
    """This rank's loss under a wrapper; in one process, the mean of all ranks'."""
    data = [dist.get_rank()] if isinstance(model, rw.DataParallel) else range(dist.get_world_size())
    return sum(plain_loss(model, rank, step, 0) for rank in data) / len(data)


def assert_same(model, reference, tolerance=1e-5):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), atol=tolerance, rtol=0)


def stock_ddp_is_refused_outside_or_inside():
    model = rw.DataParallel(Net())
    trainer = rw.parallelize(Net(), rw.init(rw.Layout(dp=2)), SGD, plan=rw.Plan(loss=lambda output, _: output.mean()))
    for module in (model, model.module, nn.Sequential(model), trainer.model):
        with pytest.raises(rw.UnsupportedError, match=r"leave out DistributedDataParallel.*accelerator\.prepare"):
            DistributedDataParallel(module)
    with pytest.raises(rw.UnsupportedError, match="leave out DistributedDataParallel"):
        rw.DataParallel(DistributedDataParallel(Net()))
    module, reference = rw.DataParallel(seeded(Net)).module, seeded(Net)  # the wrapper has been dropped
    ddp = DistributedDataParallel(module)
    plain_loss(ddp, dist.get_rank(), 0, 0).backward(), mean_loss(reference).backward()
    torch.testing.assert_close(module.head.weight.grad, reference.head.weight.grad)


def a_plain_optimizer_reduces_what_no_sync_left():
    model, reference = rw.DataParallel(seeded(Net)), seeded(Net)
    for each in (model, reference):
        stepper = SGD(each.parameters())
        for step in range(2):
            with model.no_sync():
                mean_loss(each, step).backward()
            stepper.step(), stepper.zero_grad()
    assert_same(model, reference)
    with model.no_sync():
        mean_loss(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    with pytest.raises(rw.TrainingError, match="before they were averaged"):
        SGD(model.parameters()).step()


def an_optimizer_in_post_accumulate_hooks_steps():
    model, reference = rw.DataParallel(seeded(Net)), seeded(Net)
    for each in (model, reference):
        for parameter in each.parameters():
            stepper = SGD([parameter])
            parameter.register_post_accumulate_grad_hook(lambda _, s=stepper: s.step() or s.zero_grad())
        for step in range(2):
            mean_loss(each, step).backward()
    assert_same(model, reference)
    assert not model.module.head.weight.equal(seeded(Net).head.weight)


def closures_are_checked_and_reduced():
    for stage in STAGES:
        model, reference = wrap(seeded(Net), stage), seeded(Net)
        stepper = model.optimizer(SGD)
        with pytest.warns(RuntimeWarning, match="Step 1 was skipped"):
            stepper.step(lambda model=model: (mean_loss(model) * [1, torch.inf][dist.get_rank()]).backward())
        stepper.zero_grad()
        with model.no_sync():
            stepper.step(closure=lambda model=model: mean_loss(model).backward())
        SGD(reference.parameters()).step(lambda reference=reference: mean_loss(reference).backward())
        assert_same(model, reference)


def a_line_search_takes_one_process_steps():
    lbfgs = partial(torch.optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")
    model, reference = rw.DataParallel(seeded(Net)), seeded(Net)
    for each, stepper in ((model, model.optimizer(lbfgs)), (reference, lbfgs(reference.parameters()))):

        def closure(each=each, stepper=stepper):
            stepper.zero_grad()
            (loss := mean_loss(each)).backward()
            return loss

        stepper.step(closure)
    assert_same(model, reference, 1e-4)


class NormalizedDescent(torch.optim.SGD):
    """Scales by a statistic of all tensors together, as D-Adaptation and Prodigy do."""

    @torch.no_grad()
    def step(self):
        parameters = [p for group in self.param_groups for p in group["params"]]
        norm = torch.cat([p.grad.flatten() for p in parameters]).norm()
        for parameter in parameters:
            parameter.sub_(parameter.grad / norm)


def what_slices_cannot_do_is_refused():
    model = wrap(Net(), 1)
    with pytest.raises(rw.UnsupportedError, match="needs whole tensors"):
        model.optimizer(NormalizedDescent)
    stepper, scaler = model.optimizer(SGD), torch.amp.GradScaler("cpu")
    scaler.scale(mean_loss(model)).backward()
    with pytest.raises(rw.UnsupportedError, match="GradScaler cannot be used at zero=1"):
        scaler.step(stepper)
    stepper = model.optimizer(SGD)
    model.module.head.bias.grad = torch.ones(7)
    with pytest.raises(rw.UnsupportedError, match=r"\.grad of head\.bias was assigned"):
        stepper.step()


def assigned_gradients_reach_the_masters():
    model = wrap(seeded(Net), 0, compute_dtype=torch.bfloat16)
    stepper = model.optimizer(partial(torch.optim.SGD, lr=1))
    model.module.head.bias.grad = torch.ones(7, dtype=torch.bfloat16)
    stepper.step()
    assert model.full_state_dict()["head.bias"].equal(seeded(Net).head.bias - 1)


def changes_after_wrapping_are_refused():
    model = rw.DataParallel(Net())
    stepper = model.optimizer(SGD)
    with pytest.raises(rw.UnsupportedError, match="create_graph=True"), pytest.warns(UserWarning):
        mean_loss(model).backward(create_graph=True)
    model = rw.DataParallel(model.module)
    with pytest.raises(rw.UnsupportedError, match="wrapped again"):
        stepper.step()
    model.module.head = nn.Linear(13, 7)
    with pytest.raises(rw.UnsupportedError, match=r"head\.weight was added"):
        train(model, SGD(model.parameters()), plain_loss, [0])
    net = Net()
    net.head.requires_grad_(False)
    trainer = rw.parallelize(net, rw.init(rw.Layout(dp=2)), SGD, plan=rw.Plan(loss=lambda output, _: output.mean()))
    net.head.requires_grad_(True)
    with pytest.raises(rw.UnsupportedError, match=r"head\.weight was frozen"):
        trainer.step({"x": inputs(0)})


def forward_mode_and_transforms():
    x = inputs(0)
    _, wanted = torch.func.jvp(seeded(Net), (x,), (x.cos(),))
    for stage in STAGES:
        model = wrap(seeded(Net), stage)
        with torch.autograd.forward_ad.dual_level():
            output = model(torch.autograd.forward_ad.make_dual(x, x.cos()))
            torch.testing.assert_close(torch.autograd.forward_ad.unpack_dual(output).tangent, wanted)
        torch.testing.assert_close(torch.func.jvp(model, (x,), (x.cos(),))[1], wanted)
        torch.testing.assert_close(torch.vmap(model)(x), seeded(Net)(x))
        if stage in (0, 1, 2):
            torch.testing.assert_close(torch.func.jacrev(model)(x), torch.func.jacrev(seeded(Net))(x))
        else:
            with pytest.raises(rw.UnsupportedError, match="do not work at zero=3"):
                torch.func.jacrev(model)(x)


def buffers_follow_rank_0_as_under_ddp():
    def build():
        return nn.Sequential(nn.Linear(13, 13), nn.BatchNorm1d(13))

    ddp = DistributedDataParallel(seeded(build))
    train(ddp, SGD(ddp.parameters()), plain_loss, [dist.get_rank()])
    wanted = ddp.eval()(inputs(9))
    for stage in STAGES:
        model = wrap(seeded(build), stage)
        train(model, model.optimizer(SGD), plain_loss, [dist.get_rank()])
        torch.testing.assert_close(model.eval()(inputs(9)), wanted)
    model, alone = rw.DataParallel(seeded(build), broadcast_buffers=False), seeded(build)
    (model(inputs(dist.get_rank())).sum() + alone(inputs(dist.get_rank())).sum()).backward()
    assert_same(model, alone)


@pytest.mark.parametrize(
    "scenario",
    [
        stock_ddp_is_refused_outside_or_inside,
        a_plain_optimizer_reduces_what_no_sync_left,
        an_optimizer_in_post_accumulate_hooks_steps,
        closures_are_checked_and_reduced,
        a_line_search_takes_one_process_steps,
        what_slices_cannot_do_is_refused,
        assigned_gradients_reach_the_masters,
        changes_after_wrapping_are_refused,
        forward_mode_and_transforms,
        buffers_follow_rank_0_as_under_ddp,
    ],
)
def test_on_two_ranks(ranks, scenario):
    ranks.run(2, scenario)
