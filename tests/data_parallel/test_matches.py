"""Ordinary and awkward models and loops, each at every stage, equal one process."""

from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils.checkpoint import checkpoint

import rankwise as rw
from tests.data_parallel.oracle import SGD, STAGES, Net, assert_matches, inputs, layers, plain_loss, seeded, train, wrap
from tests.models import batches, share, tiny_model


def routed(route):
    """A loss in which `route(net, x, rank, step, microbatch)` runs the blocks."""
    return lambda model, *call: model(inputs(*call), lambda net, x: route(net, x, *call)).square().mean()


def tied_across_blocks():
    net = Net()
    net.blocks[2][0].weight = net.blocks[0][0].weight
    net.blocks[1][0].weight = net.stem.weight
    return net


def accumulation(stages=STAGES):
    assert_matches(tied_across_blocks, stages=stages, backwards=(1, 3, 2), clip=0.3)


@pytest.mark.parametrize("world", [1, 2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_accumulation_ties_and_clipping(ranks, world):
    ranks.run(world, accumulation)


def test_on_plain_gloo(ranks):
    ranks.run(2, accumulation, backend="gloo")


def accumulation_without_no_sync():
    assert_matches(backwards=(3, 2), no_sync=False)


def every_way_to_clear_gradients():
    for clear in (
        lambda model, stepper: stepper.zero_grad(set_to_none=False),
        lambda model, stepper: model.zero_grad(),
        lambda model, stepper: getattr(model, "module", model).zero_grad(set_to_none=False),
        lambda model, stepper: None,
    ):
        assert_matches(backwards=(1, 2), after_step=clear)


def branches_used_early_late_or_never():
    loss = routed(lambda net, x, rank, step, microbatch: net.straight(x, [microbatch]))
    assert_matches(loss=loss, backwards=(2, 1, 2))  # weight decay would move block 2 if it had a gradient


def branches_that_differ_by_rank():
    orders = [[0, 1], [1, 0], [2], [], [0, 0, 2]]
    loss = routed(lambda net, x, rank, step, microbatch: net.straight(x, orders[(rank + step) % 5]))
    assert_matches(loss=loss, backwards=(1, 2, 1, 1, 1))


def a_rank_whose_loss_needs_no_parameter():
    def loss(model, rank, *call):
        x = inputs(rank, *call).requires_grad_()
        return model(x, (lambda net, _: 2 * x) if rank == 1 else None).square().mean()

    assert_matches(loss=loss)


def checkpointed_twice_with_two_forwards():
    for reentrant in (True, False):

        def route(net, x, *_, reentrant=reentrant):
            for index in (0, 1, 0):
                x = checkpoint(net.blocks[index], x, use_reentrant=reentrant)
            return x

        def loss(model, rank, step, microbatch, route=route):
            return sum(routed(route)(model, rank, step, microbatch + shift) for shift in (0, 10))

        assert_matches(loss=loss, backwards=(1, 2))


def one_checkpoint_around_frozen_blocks():
    def build():
        net = Net()
        net.blocks[0].requires_grad_(False), net.blocks[1].requires_grad_(False)
        return net

    for reentrant in (True, False):
        assert_matches(build, routed(lambda net, x, *_, r=reentrant: checkpoint(net.straight, x, use_reentrant=r)))


@dataclass
class Output:
    value: torch.Tensor


class Roundabout(nn.Module):
    """Returns a dataclass, and leaves a second result on the side."""

    def __init__(self):
        super().__init__()
        self.linear, self.gate = nn.Linear(13, 13), nn.Parameter(torch.randn(13))

    def forward(self, x):
        y = self.linear(x)
        self.side = (x * self.gate).square().mean()
        return Output(y)


def dataclasses_side_results_and_changes_in_place():
    def build():
        net = Net()
        net.blocks = nn.ModuleList(Roundabout() for _ in range(3))
        return net

    def route(net, x):
        for block in net.blocks:
            x = block(x).value.relu_().clone().mul_(0.5)
        return Output(x)

    def loss(model, *call):
        value = model(inputs(*call), route).value.add_(1).square().mean()
        return value + sum(block.side for block in getattr(model, "module", model).blocks)

    assert_matches(build, loss)


def weights_used_outside_their_block():
    def route(net, x, *_):
        weight = net.blocks[0][0].weight
        return net.blocks[2][1](net.blocks[1](x)) @ weight

    assert_matches(loss=routed(route))


def a_penalty_on_all_weights_inside_forward():
    def route(net, x, *_):
        return net.straight(x) + 0.01 * sum(parameter.square().sum() for parameter in net.parameters())

    assert_matches(loss=routed(route))


def parametrized_and_stock_transformer_layers():
    def build():
        net = Net()
        nn.utils.parametrizations.weight_norm(net.blocks[0][0])
        nn.utils.parametrizations.spectral_norm(net.head)
        net.blocks[1] = nn.TransformerEncoderLayer(13, 1, 8, dropout=0)
        return net.eval()  # or the spectral norm would iterate once for each forward

    assert_matches(build)


def clearing_between_forward_and_backward_with_evaluations():
    def loss(model, rank, *call):
        with torch.no_grad():
            model(inputs(9))
        value = plain_loss(model, rank, *call)
        if rank == 0 or isinstance(model, rw.DataParallel):
            model.zero_grad()
        return value

    assert_matches(loss=loss, after_step=lambda *_: None)


def freezing_and_thawing_after_wrapping():
    def toggle(model, stepper):
        stepper.zero_grad()
        block = getattr(model, "module", model).blocks[1]
        block.requires_grad_(not block[0].weight.requires_grad)

    assert_matches(after_step=toggle)


def two_models_in_one_backward():
    def run(make, data):
        maker, critic = make(seeded(lambda: nn.Sequential(*layers()))), make(seeded(Net))
        steppers = [SGD(each.parameters()) if len(data) > 1 else each.optimizer(SGD) for each in (maker, critic)]
        for step in range(4):
            steppers[step % 2].zero_grad()
            for x in (inputs(rank, step) for rank in data):
                ((critic(maker(x)) - critic(x)).square().mean() / len(data)).backward()
            steppers[step % 2].step()
        return maker.state_dict(), critic.state_dict()

    wanted = run(lambda module: module, range(dist.get_world_size()))
    for stage in STAGES:
        torch.testing.assert_close(run(partial(wrap, stage=stage), [dist.get_rank()]), wanted, atol=1e-5, rtol=0)


def under_autocast():
    def loss(model, *call):
        with torch.autocast("cpu", torch.bfloat16):
            return model(inputs(*call)).float().square().mean()

    assert_matches(loss=loss, backwards=(1,), tolerance=5e-4)  # the reference divides before bf16 rounds


def gradient_penalty():
    def loss(model, *call):
        x = inputs(*call).requires_grad_()
        y = model(x).square().mean()
        torch.autograd.grad(y, x, retain_graph=True)
        return y + torch.autograd.grad(y, x, create_graph=True)[0].square().sum()

    assert_matches(loss=loss)


class Assorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 13, sparse=torch.initial_seed() > 0)  # on all ranks but the first
        self.parts = nn.ModuleList([nn.Conv1d(5, 5, 3, padding=1), nn.GRU(13, 13), nn.Linear(13, 13).double()])
        self.attention = nn.MultiheadAttention(13, 1)
        self.scale, self.nothing = nn.Parameter(torch.tensor(0.7)), nn.Parameter(torch.empty(0, 3))
        self.codes = nn.Parameter(torch.randint(9, (5,)), requires_grad=False)
        self.register_buffer("offset", torch.randn(13))

    def forward(self, x):
        x = self.parts[0](x + self.table(self.codes) + self.offset)
        x = self.parts[2](self.parts[1](x)[0].double()).float()
        return self.attention(x, x, x)[0] * self.scale + self.nothing.sum()


def assorted_layers_and_dtypes():
    assert_matches(Assorted, backwards=(1, 2))


def edits_between_steps_take_effect_once():
    def edit(model, stepper):
        stepper.zero_grad()
        for parameter in model.parameters():
            parameter.data.mul_(0.9)
        model.load_state_dict({"head.bias": torch.arange(7.0) / 9}, strict=False)
        bias = getattr(model, "module", model).stem.bias
        bias.data = bias.data + 0.1

    assert_matches(after_step=edit, stages=[0, 1, 2])


def a_failed_backward_leaves_nothing_behind():
    def fail(_):
        raise MemoryError

    def route(net, x):
        x.register_hook(fail)
        return net.straight(x)

    def stumble(model, stepper):
        model.zero_grad()
        with pytest.raises(MemoryError):
            model(inputs(0), route).sum().backward()
        model.zero_grad()

    assert_matches(after_step=stumble)


def language_loss(model, rank, step, microbatch):
    batch = batches(1, seed=step)[0]
    mine, world = share(batch, rank, dist.get_world_size()), dist.get_world_size()
    return model(**mine, num_items_in_batch=(batch["labels"][:, 1:] != -100).sum()).loss * world


def transformers_with_uneven_token_counts():
    for family in ("gpt2", "llama"):
        assert_matches(partial(tiny_model, family, layers=2), language_loss, backwards=(1, 1), clip=1.0)


def lora_with_checkpointing():
    def build():
        model = tiny_model(layers=2)
        model.gradient_checkpointing_enable()
        return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False))

    assert_matches(build, language_loss, backwards=(1, 1))


@pytest.mark.parametrize(
    "scenario",
    [
        accumulation_without_no_sync,
        every_way_to_clear_gradients,
        branches_used_early_late_or_never,
        branches_that_differ_by_rank,
        a_rank_whose_loss_needs_no_parameter,
        checkpointed_twice_with_two_forwards,
        one_checkpoint_around_frozen_blocks,
        dataclasses_side_results_and_changes_in_place,
        weights_used_outside_their_block,
        a_penalty_on_all_weights_inside_forward,
        parametrized_and_stock_transformer_layers,
        clearing_between_forward_and_backward_with_evaluations,
        freezing_and_thawing_after_wrapping,
        two_models_in_one_backward,
        under_autocast,
        gradient_penalty,
        assorted_layers_and_dtypes,
        edits_between_steps_take_effect_once,
        a_failed_backward_leaves_nothing_behind,
        transformers_with_uneven_token_counts,
        lora_with_checkpointing,
    ],
)
def test_matches_one_process(ranks, scenario):
    ranks.run(3, scenario)


def plain_optimizer_and_clipping():
    reference, model = seeded(tied_across_blocks), rw.DataParallel(seeded(tied_across_blocks))
    for each, data in ((reference, range(2)), (model, [dist.get_rank()])):
        stepper = SGD(each.parameters())
        stepper.register_step_pre_hook(
            lambda *_, each=each: nn.utils.clip_grad_norm_(each.parameters(), 0.3) * 0 or None
        )
        train(each, stepper, plain_loss, data, backwards=(2, 1))
    torch.testing.assert_close(model.module.state_dict(), reference.state_dict(), atol=1e-5, rtol=0)


def test_zero_0_takes_a_plain_optimizer(ranks):
    ranks.run(2, plain_optimizer_and_clipping)


def compiled(outside):
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, examples)

    def loss(model, *call):
        return plain_loss(torch.compile(model, backend=backend) if outside else model, *call)

    def build():
        net = Net()
        for block in () if outside else net.blocks:
            block.compile(backend=backend)
        return net

    assert_matches(build, loss, stages=[0, 3, "gathered"], backwards=(1, 1))
    torch.compiler.reset(), graphs.clear()
    loss(wrap(build(), "gathered"), 0, 0, 0)
    assert any("linear" in graph.code for graph in graphs)


@pytest.mark.parametrize("outside", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["blocks", "wrapper"])
def test_torch_compile(ranks, outside):
    ranks.run(2, compiled, outside)


def weights_by_bucket_size():
    def route(net, x, *_):
        return net.head(checkpoint(net.blocks[0], checkpoint(net.blocks[0], x, use_reentrant=True), use_reentrant=True))

    for stage in STAGES:
        results = []
        for bucket_mb in (0, 0.001, 25):
            model = wrap(seeded(Net), stage, bucket_mb=bucket_mb)
            stepper = model.optimizer(partial(torch.optim.AdamW, lr=0.01, fused=True))
            train(model, stepper, routed(route), [dist.get_rank()], backwards=(1, 2), clip=0.1)
            results.append(model.state_dict())
        torch.testing.assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


def test_bucket_size_does_not_change_the_bits(ranks):
    ranks.run(3, weights_by_bucket_size)
