"""Documents that share a prefix train as they would alone, and the prefix is computed once."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from peft import LilyConfig, LoraConfig, get_peft_model
from transformers.loss.loss_utils import ForCausalLMLoss

import rankwise as rw
from benchmarks.tiny_configs import tiny_model as tiny_architecture
from rankwise.hf import prefix_sharing
from tests.models import assert_same_weights, share, tiny_model

SYSTEM = [5, 6, 7, 8, 9, 10]
# Tokens, and the span of those with labels. One document is another's prefix, and is trained in the shared part.
ROWS = [
    [([*SYSTEM, 11, 12, 13, 14], (7, 9)), ([*SYSTEM, 11, 12], (1, 8)), ([*SYSTEM, 20, 12, 13], (8, 9))],
    [([6, 7, 8], (1, 3)), ([*SYSTEM, 30, 31], (6, 8)), ([*SYSTEM[:3], 30, 31], (3, 5)), ([*SYSTEM, 40], (0, 0))],
]
WIDTH, NODES = 30, [10, 10]
LONG_ROPE = dict(rope_type="longrope", rope_theta=1e4, factor=2.0, original_max_position_embeddings=8)
LONG_ROPE |= dict(short_factor=[1.0] * 4, long_factor=[3.0] * 4)


def with_own_loss():
    """It reads all logits, but only in training, where the proof does not look."""
    model = tiny_model(layers=1)
    model.loss_function = lambda logits, **kwargs: (
        ForCausalLMLoss(logits, **kwargs) + (0 * logits.sum() if model.training else 0)
    )
    return model


def with_own_forward():
    model = tiny_model(layers=1)
    model.forward = partial(type(model).forward, model)
    return model


def with_adapter(config=LoraConfig, is_hooked=False):
    model = get_peft_model(tiny_model(layers=1), config(target_modules=["q_proj"], task_type="CAUSAL_LM"))
    if is_hooked:
        model.register_forward_hook(lambda *_: None)
    return model


def with_hook():
    model = tiny_model(layers=1)
    model.model.norm.register_forward_hook(lambda *_: None)
    return model


MODELS = {
    "llama": partial(tiny_model, layers=2),
    "gpt2": partial(tiny_model, "gpt2", layers=1, summary_first_dropout=0.0),
    "window": partial(tiny_model, "gemma2", layers=2, sliding_window=4, attn_implementation="eager"),
    "reads its mask": partial(tiny_architecture, "doge"),
    "reads all logits": with_own_loss,
    "hook": with_hook,
    "lora": with_adapter,
    "bidirectional": partial(tiny_model, layers=1, is_causal=False),
    "long rope": partial(tiny_model, layers=1, rope_parameters=LONG_ROPE),
}


def documents(row):
    for tokens, (start, stop) in row:
        ids, index = torch.tensor(tokens), torch.arange(len(tokens))
        yield {"input_ids": ids, "labels": ids.where((start <= index) & (index < stop), -100), "position_ids": index}


def packed():
    fills = {"input_ids": 0, "labels": -100, "position_ids": 0}
    rows = [{key: torch.cat([each[key] for each in documents(row)]) for key in fills} for row in ROWS]
    return {
        key: torch.stack([F.pad(row[key], (0, WIDTH - len(row[key])), value=fill) for row in rows])
        for key, fill in fills.items()
    }


def train_alone(model):
    every = [each for row in ROWS for each in documents(row)]
    logits = [model(each["input_ids"][None], use_cache=False).logits[0, :-1] for each in every]
    loss = F.cross_entropy(torch.cat(logits), torch.cat([each["labels"][1:] for each in every]))
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.1).step()
    return loss.item(), model.state_dict()


def train_packed(make, layout, settings):
    mesh, trees, describing = rw.init(rw.Layout(**{"dp": 1} | layout), device="cpu"), [], prefix_sharing.describing
    trainer = rw.parallelize(make(), mesh, partial(torch.optim.SGD, lr=0.1), **settings)
    batch = share(packed(), trainer.data_rank, trainer.data_size)
    trainer.evaluate(batch)
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(prefix_sharing, "describing", lambda rows: trees.append(rows.tree) or describing(rows))
        return trainer.step(batch).loss, trainer.full_state_dict(), [len(tree.firsts) for tree in trees]


@pytest.mark.parametrize(
    ("name", "layout", "settings", "widths"),
    [
        ("llama", {"dp": 2}, {"zero": 3, "recompute": True}, NODES[:1]),
        ("window", {"tp": 2}, {"microbatches": 2}, NODES),
        ("gpt2", {}, {}, [14]),  # the rows share too
        ("lora", {}, {}, [14]),
        ("bidirectional", {}, {}, []),
        ("reads its mask", {}, {}, []),
        ("reads all logits", {}, {}, []),
        ("hook", {}, {}, []),
        ("long rope", {}, {}, []),  # some documents are over its limit, and some are not
    ],
)
def test_each_document_gets_its_own_loss(ranks, name, layout, settings, widths):
    loss, weights, found = ranks.run(2 if layout else 1, train_packed, MODELS[name], layout, settings)[0]
    wanted, wanted_weights = train_alone(MODELS[name]())
    assert loss == pytest.approx(wanted, abs=1e-5)
    assert_same_weights(weights, wanted_weights)
    assert found == widths


@pytest.mark.parametrize(
    "make",
    [
        partial(tiny_model, layers=1, attention_dropout=0.1),
        partial(with_adapter, LilyConfig),  # its router averages over all tokens
        partial(with_adapter, is_hooked=True),
        with_own_forward,
    ],
    ids=["dropout", "other adapter", "hook on the wrapper", "own forward"],
)
def test_every_token_is_computed_where_that_could_show(ranks, make):
    assert ranks.run(1, train_packed, make, {}, {})[0][2] == []


def train_with_global_hook():
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        return train_packed(MODELS["gpt2"], {}, {})


def test_a_global_hook_sees_every_token(ranks):
    assert ranks.run(1, train_with_global_hook)[0][2] == []
