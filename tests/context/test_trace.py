"""Whatever mixes tokens is found, in models that rankwise has never seen, and whatever their weights are."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rankwise as rw
from rankwise.distributed.group import Group
from rankwise.hf.context import split_context
from rankwise.parallel.context.zigzag import Zigzag
from tests.context.test_context_parallel import SGD
from tests.models import VOCABULARY, assert_same_weights, batches, tiny_model

WIDTH = 8


def through_numpy(x):
    result = torch.empty_like(x)
    result.numpy()[:] = x.detach().numpy()[:, ::-1]
    return x * result


MIXERS = {
    "mean": lambda x: x - x.mean(1, keepdim=True),
    "shift": lambda x: F.pad(x, (0, 0, 1, -1)),
    "roll": lambda x: x.flatten(0, 1).roll(1, 0).view_as(x),
    "cumsum": lambda x: x.cumsum(-2),
    "softmax": lambda x: x.transpose(1, 2).softmax(-1).transpose(1, 2),
    "scramble": lambda x: x.reshape(len(x), WIDTH, -1).transpose(1, 2),
    "late positions": lambda x: x * (1 + torch.arange(x.shape[1])[:, None] // 4096),
    "length": lambda x: x * math.log(x.shape[1]),
    "length as a tensor": lambda x: x / torch.tensor(x.shape[1]),
    "long rows only": lambda x: x.cumsum(1) if x.size(1) + 1 > 4096 else x,
    "length in steps": lambda x: x * (1 + x.shape[1] // 4096),
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True),
    "opaque kernel": through_numpy,
}
TOKENWISE = {
    "norm": lambda x: F.layer_norm(x, (WIDTH,)) * x.float().square().mean(-1, keepdim=True).rsqrt(),
    "heads": lambda x: x.view(-1, 2, WIDTH // 2).softmax(-1).flip(1).reshape(x.shape),
    "top": lambda x: x.scatter(-1, x.topk(2).indices, 0.0),
    "dropout": lambda x: F.dropout(torch.cat(x.chunk(2, -1)[::-1], -1), 0.5),
}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.linear, self.inner, self.gate = nn.Linear(WIDTH, WIDTH), inner, nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * self.inner(self.linear(x)).tanh()


class Model(nn.Module):
    def __init__(self, inners, between=lambda x: x):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList(map(Block, inners))
        self.head, self.between = nn.Linear(WIDTH, VOCABULARY), between

    def forward(self, ids):
        x = self.embedding(ids)
        for block in self.blocks:
            x = self.between(block(x))
        return self.head(x)


def gathered(model, blocks="blocks"):
    return split_context(model, blocks, Group.dry_run(0, 2)).gathered


@pytest.mark.parametrize("name", [*MIXERS, *TOKENWISE])
def test_only_what_mixes_tokens_is_gathered(name):
    model = Model([Apply((MIXERS | TOKENWISE)[name])])
    assert gathered(model) == (["blocks.0.inner"] if name in MIXERS else [])


def unusual_model(between):
    """One block passes a tensor to a mixer by a side channel, and another keeps one past the forward."""
    shared = {}
    writer, reader = Apply(lambda x: shared.setdefault("x", x)), Apply(lambda x: x + shared.pop("x").cumsum(1))
    keeper = Apply(lambda x: shared.update(kept=x.detach()) or x)
    inners = [writer, reader, keeper, *(Apply(MIXERS[name]) for name in MIXERS if name != "opaque kernel")]
    return Model(inners, MIXERS["mean"] if between else lambda x: x)


def train(between):
    trainer = rw.parallelize(unusual_model(between), rw.init(rw.Layout(cp=2), device="cpu"), SGD)
    for batch in batches(2):
        trainer.step(batch)
    return trainer.full_state_dict(), trainer.context.gathered


@pytest.mark.parametrize("between", [False, True])
def test_an_unusual_model_matches_one_process(ranks, between):
    weights, names = ranks.run(2, train, between)[0]
    model = unusual_model(between)
    optimizer = SGD(model.parameters())
    for batch in batches(2):
        optimizer.zero_grad()
        F.cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
        optimizer.step()
    assert_same_weights(weights, model.state_dict())
    assert names[:3] == [f"blocks.{number}.inner" for number in range(3)]


def test_a_model_on_the_meta_device_is_traced():
    with torch.device("meta"):
        model = rw.optimize(tiny_model())
    model.model.layers[1].mlp.register_forward_hook(lambda module, args, output: output.flip(1))
    assert gathered(model, "model.layers") == ["model.layers.1.mlp"]


def test_what_cannot_be_traced_is_refused_by_name():
    with pytest.raises(rw.UnsupportedError, match="Sequential cannot be split over cp: its forward fails"):
        gathered(nn.Sequential(nn.Conv2d(3, 3, 1)), "")


@pytest.mark.parametrize(("size", "length"), [(2, 8), (3, 600), (4, 1001)])
def test_ranks_have_every_token_and_the_same_causal_work(size, length):
    held = [Zigzag(Group.dry_run(rank, size), 1, length).index for rank in range(size)]
    assert torch.cat(held).unique().tolist() == list(range(length))
    work = [index.sum().item() for index in held]
    assert max(work) <= 1.01 * min(work)
