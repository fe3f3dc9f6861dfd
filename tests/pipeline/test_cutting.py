"""Models with unusual forwards: each is cut rightly, or refused on every rank."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from rankwise.errors import TrainingError, UnsupportedError
from rankwise.plan import Plan
from tests.pipeline.harness import WIDTH, assert_matches, cut, rows, squared, stack


class Block(nn.Module):
    def __init__(self, index, step):
        super().__init__()
        self.linear, self.index, self.step = nn.Linear(WIDTH, WIDTH), index, step

    def forward(self, *args):
        return self.step(self, *args)


class Net(nn.Module):
    """`loop(net, hidden)` is the code around the blocks, and `step(block, *args)` the code in each."""

    def __init__(self, loop, step=lambda block, hidden: block.linear(hidden).tanh()):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(index, step) for index in range(6))
        self.head = nn.Linear(WIDTH, WIDTH)
        self.loop = loop

    def forward(self, x):
        return self.head(self.loop(self, self.embed(x)))


def in_turn(net, hidden, *others):
    for block in net.blocks:
        hidden = block(hidden, *others)
    return hidden


@dataclass
class Bundle:
    hidden: torch.Tensor
    order: torch.Tensor
    unused: torch.Tensor
    empty: torch.Tensor
    label: str


def bundle(hidden):
    return Bundle(hidden, hidden.argsort(), hidden * 2, hidden[:0], "x" * 5000)


def integers_and_unused_tensors():
    def step(block, given):
        return bundle(block.linear(given.hidden.gather(1, given.order)) + given.empty.sum() + len(given.label) % 2)

    return Net(lambda net, hidden: in_turn(net, bundle(hidden)).hidden, step)


def embedding_fed_to_every_block():
    return Net(lambda net, hidden: in_turn(net, hidden, hidden * 2), lambda b, h, first: b.linear(h).tanh() + first)


def residuals_outside_the_blocks():
    def loop(net, hidden):
        hidden *= 0.5
        for block in net.blocks:
            hidden = hidden + block(hidden)
        return hidden

    return Net(loop)


def state_in_a_dict():
    def step(block, hidden, shared):
        shared.setdefault("keys", block.linear(hidden))
        return block.linear(hidden).tanh() * shared["keys"]

    return Net(lambda net, hidden: in_turn(net, hidden, {}), step)


def skips_on_a_stack():
    def step(block, hidden, skips):
        if block.index < 3:
            skips.append(hidden)
        return block.linear(hidden if block.index < 3 else hidden + skips.pop()).tanh()

    return Net(lambda net, hidden: in_turn(net, hidden, []), step)


def state_written_in_place():
    def loop(net, hidden):
        total = torch.zeros_like(hidden)
        return in_turn(net, hidden, total) + total

    return Net(loop, lambda block, hidden, total: block.linear(hidden) + total.add_(hidden).mean())


def returned_auxiliary_losses():
    def loop(net, hidden):
        penalties = []
        for block in net.blocks:
            hidden, penalty = block(hidden)
            penalties.append(penalty)
        return hidden + sum(penalties)

    return Net(loop, lambda block, hidden: (block.linear(hidden).tanh(), hidden.square().mean()))


def control_flow_on_an_early_value():
    return Net(lambda net, hidden: (2 if hidden.sum() > -100 else 3) * in_turn(net, hidden))


def integers_that_only_some_microbatches_read():
    def loop(net, hidden):
        orders = []
        for block in net.blocks:
            hidden, order = block(hidden)
            orders.append(order)
        return hidden.gather(1, orders[0]) if len(hidden) < 10 else hidden

    return Net(loop, lambda block, hidden: (block.linear(hidden).tanh(), hidden.argsort()))


def shapes_that_depend_on_values():
    return Net(in_turn, lambda block, hidden: block.linear(hidden[hidden[:, 0] >= hidden[:, 0].min() + 1e-6]))


def bare_parameter():
    net = Net(lambda net, hidden: in_turn(net, hidden, net.gain.exp()), lambda b, h, gain: b.linear(h).tanh() * gain)
    net.gain = nn.Parameter(torch.zeros(WIDTH))
    return net


def one_block_used_twice():
    net = Net(in_turn)
    net.blocks[4] = net.blocks[1]
    return net


def frozen_start():
    net = Net(in_turn)
    nn.ModuleList([net.embed, *net.blocks[:4]]).requires_grad_(False)
    return net


def frozen_end():
    net = Net(in_turn)
    nn.ModuleList([*net.blocks[1:], net.head]).requires_grad_(False)
    return net


def detached_middle():
    return Net(in_turn, lambda block, hidden: block.linear(hidden.detach() if block.index == 4 else hidden))


def checkpointing_outside_the_blocks(use_reentrant=False):
    def loop(net, hidden):
        for block in net.blocks:
            hidden = checkpoint(block, hidden, use_reentrant=use_reentrant)
        return hidden

    return Net(loop)


def hooks_that_change_outputs():
    net = Net(in_turn)
    for block in net.blocks:
        block.register_forward_hook(lambda block, args, output: output * 2)
    return net


def sequential_with_statistics_and_in_place_layers():
    torch.manual_seed(0)
    layers = [(nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True), nn.BatchNorm1d(WIDTH, eps=1)) for _ in range(4)]
    return nn.Sequential(nn.Flatten(), *(layer for three in layers for layer in three))


def a_block_that_is_also_a_part_of_others():
    activation = nn.Tanh()
    return nn.Sequential(activation, *(nn.Sequential(block[0], activation) for block in stack()))


def handled(build):
    for kind in ("1f1b", "zb-v"):
        model = build()
        plan = Plan(blocks="blocks") if isinstance(model, Net) else Plan()
        assert_matches(model, [rows(2, size=12), rows(2, size=9)], plan=plan, schedule=kind)


@pytest.mark.parametrize(
    "build",
    [
        integers_and_unused_tensors,
        embedding_fed_to_every_block,
        residuals_outside_the_blocks,
        state_in_a_dict,
        skips_on_a_stack,
        state_written_in_place,
        returned_auxiliary_losses,
        control_flow_on_an_early_value,
        integers_that_only_some_microbatches_read,
        shapes_that_depend_on_values,
        bare_parameter,
        one_block_used_twice,
        frozen_start,
        frozen_end,
        detached_middle,
        checkpointing_outside_the_blocks,
        hooks_that_change_outputs,
        sequential_with_statistics_and_in_place_layers,
        a_block_that_is_also_a_part_of_others,
    ],
)
def test_is_handled(ranks, build):
    ranks.run(3, handled, build)


def auxiliary_loss_in_an_attribute():
    def step(block, hidden):
        block.penalty = hidden.square().mean()
        return block.linear(hidden)

    return Net(lambda net, hidden: in_turn(net, hidden) + sum(getattr(b, "penalty", 0) for b in net.blocks), step)


def state_in_an_object():
    def step(block, hidden, state):
        state.total = state.total + hidden
        return block.linear(state.total)

    return Net(lambda net, hidden: in_turn(net, hidden, SimpleNamespace(total=0)), step)


def input_kept_for_a_later_block():
    kept = {}

    def step(block, hidden):
        if block.index == 0:
            kept["skip"] = hidden
        return block.linear(hidden) + (kept.get("skip", 0) if block.index == 5 else 0)

    return Net(in_turn, step)


def state_in_a_shared_buffer():
    net = Net(in_turn, lambda block, hidden: block.linear(hidden) + block.memory.add_(hidden.detach().mean()))
    memory = torch.zeros(())
    for block in net.blocks:
        block.register_buffer("memory", memory)
    return net


def noise_shared_by_all_blocks():
    return Net(lambda net, h: in_turn(net, h, torch.rand_like(h)), lambda block, h, noise: block.linear(h) * noise)


def embedding_weight_used_at_the_end():
    return Net(lambda net, hidden: functional.linear(in_turn(net, hidden), net.embed.weight))


def registered_backwards():
    net = Net(in_turn)
    net._modules = dict(reversed(net._modules.items()))
    return net


def block_weight_used_at_the_end():
    return Net(lambda net, hidden: in_turn(net, hidden) @ net.blocks[0].linear.weight)


def blocks_run_twice():
    return Net(lambda net, hidden: in_turn(net, in_turn(net, hidden)))


def block_left_out():
    return Net(lambda net, hidden: nn.Sequential(*net.blocks[:5])(hidden))


def rare_layer_drop():
    def loop(net, hidden):
        for block in net.blocks:
            hidden = hidden if torch.rand([]) < 1e-9 else block(hidden)
        return hidden

    return Net(loop)


def compiled_whole():
    net = Net(in_turn)
    net.compile(backend="eager")
    return net


def refused(build, message):
    for kind in ("1f1b", "zb-v"):
        model = build()
        with pytest.raises(UnsupportedError, match=f"Net cannot be cut into pipeline stages: .*{message}"):
            cut(model, Plan(blocks="blocks"), kind).run(rows(2), partial(squared, model))
        assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (auxiliary_loss_in_an_attribute, r"blocks\.\d keeps a tensor .* auxiliary loss"),
        (state_in_an_object, r"blocks\.\d keeps a tensor"),
        (input_kept_for_a_later_block, r"blocks\.0 keeps a tensor"),
        (state_in_a_shared_buffer, r"blocks\.\d keeps a tensor"),
        (noise_shared_by_all_blocks, "random numbers"),
        (embedding_weight_used_at_the_end, r"uses embed\.weight, which it does not hold.*'embed.weight': 'both'"),
        (registered_backwards, r"Plan\(pp=\{'embed.bias': 'first', 'embed.weight': 'first', 'head.bias': 'last', "),
        (block_weight_used_at_the_end, r"blocks\.0\.linear\.weight belongs to a block"),
        (blocks_run_twice, r"blocks\.0 out of turn"),
        (block_left_out, r"blocks\.5"),
        (partial(checkpointing_outside_the_blocks, use_reentrant=True), "reentrant checkpointing"),
        (rare_layer_drop, "layer drop"),
        (compiled_whole, "compiled as a whole"),
    ],
)
def test_is_refused_on_every_rank(ranks, build, message):
    ranks.run(2, refused, build, message)


def compiled_blocks():
    model = stack(4)
    for block in model:
        block.compile(backend="aot_eager")
    assert_matches(model, [rows(2)] * 2, schedule="auto")


def test_compiled_blocks_match(ranks):
    ranks.run(2, compiled_blocks)


def own_stages_only():
    model = stack(4)
    cut(model, schedule="1f1b")
    with pytest.raises(TrainingError, match="lives on another pipeline rank"):
        squared(model, rows(1)[0])
    return sorted({name[0] for name in model.state_dict()})


def test_a_rank_holds_only_its_own_stages(ranks):
    assert ranks.run(2, own_stages_only) == [["0", "1"], ["2", "3"]]


def bad_batch():
    model = stack(4)
    with pytest.raises(TrainingError if dist.get_rank() else RuntimeError, match="shape"):
        cut(model).run(rows(2, width=WIDTH + 1), partial(squared, model))


def test_a_first_forward_that_fails_leaves_no_rank_waiting(ranks):
    ranks.run(2, bad_batch)
