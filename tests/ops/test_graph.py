"""A replayed graph gives the bits that the function's own Python does, and what might not is never replayed."""

import pytest
import torch
from transformers import DynamicCache

from benchmarks.tiny_configs import tiny_model
from rankwise.hf.block_graphs import use_graphs
from rankwise.hf.blocks import find_blocks
from rankwise.ops.graph import Graph

OUTSIDE = torch.ones(4)


def captured(function):
    x = torch.tensor([1.0, -2.0, 3.0, -4.0])
    graph = Graph([x])
    with graph.capturing():
        output = function(x)
    return graph, x, output


def edits_its_own_result(x):
    doubled = x * 2
    doubled[:2] += x[2:]
    return torch.cat([doubled.bfloat16().float(), torch.nn.functional.silu(x) / 3])


@torch.inference_mode()
def test_replay_follows_the_input():
    graph, x, output = captured(edits_its_own_result)
    assert graph.is_valid
    for _ in range(2):
        x.add_(0.37)
        graph.replay()
        assert output.equal(edits_its_own_result(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * x.tolist()[0],
        lambda x: x * x.numpy()[0],
        lambda x: x[x > 0],
        lambda x: x.narrow(0, (x[0] > 0).long(), 2),
        lambda x: torch.nn.functional.dropout(x, 0.5),
        lambda x: x + OUTSIDE,
        lambda x: x.add_(1),
        lambda x: torch.tensor([x[0], x[1]]),
    ],
)
@torch.inference_mode()
def test_what_may_not_repeat_is_invalid(function):
    assert not captured(function)[0].is_valid


def decoded(model, prompts):
    logits = []
    for prompt in prompts:
        output = model(prompt, past_key_values=DynamicCache(config=model.config), use_cache=True)
        for token in range(5, 13):
            logits.append(output.logits)
            output = model(torch.tensor([[token]]), past_key_values=output.past_key_values, use_cache=True)
    return logits


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    ("architecture", "is_replayed"),
    [
        ("llama", True),
        ("gemma3_text", True),
        ("gpt2", True),
        ("mixtral", False),
        ("falcon_h1", False),
        ("bloom", False),
    ],
)
def test_decoding_gives_the_same_logits(architecture, is_replayed, monkeypatch):
    window = {"sliding_window": 7} if architecture == "gemma3_text" else {}  # a mask appears after the first capture
    model, replays = tiny_model(architecture, **window).eval(), []
    prompts = torch.tensor([[3, 4, 9]]), torch.tensor([[7]])
    monkeypatch.setattr(Graph, "replay", lambda graph, replay=Graph.replay: replays.append(replay(graph)))
    with torch.inference_mode():
        wanted = decoded(model, prompts)
        use_graphs(model.get_submodule(find_blocks(model)).children())
        torch.testing.assert_close(decoded(model, prompts), wanted, rtol=0, atol=1e-5)
    assert bool(replays) == is_replayed
