import copy
import math
from unittest import mock

import pytest
import torch
from torch import nn
from torch.profiler import profile

from rankwise import InputError, Plan, UnsupportedError, WeightGradStore
from rankwise.distributed.group import Group
from rankwise.ops import cross_entropy
from rankwise.parallel.tensor import split_model
from tests.models import batches
from tests.tensor_parallel.oracle import assert_same_gradients, plain_loss, shifted, split_here, token_loss

PLAN = Plan(head="head", tp={"head": "colwise_gather_output"})


class Model(nn.Module):
    def __init__(self, finish=lambda logits: logits, vocabulary=61):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head, self.finish = nn.Embedding(61, 8), nn.Linear(8, vocabulary), finish

    def forward(self, ids):
        return self.finish(self.head(self.embedding(ids)))


def forbid_in_place(logits):
    logits[..., :2] = -30
    return logits


def scale_in_place(logits):
    logits *= 3
    return logits / 2


RECORDED = {
    "nothing": lambda logits: logits,
    "scale": lambda logits: 0.5 * logits.float().contiguous() * 3,
    "cap": lambda logits: torch.tanh(logits / 2) * 2,
}
COMPUTED = {
    "assignment": forbid_in_place,
    "in place": scale_in_place,
    "reciprocal": lambda logits: 1 / (logits.abs() + 1),
    "across the vocabulary": lambda logits: logits.log_softmax(-1) * torch.arange(logits.shape[-1]) / 61,
}
BATCH = batches(1)[0]
IDS, TARGETS = BATCH["input_ids"], shifted(BATCH["labels"])


def _match(model, plan=PLAN, targets=TARGETS, tolerance=1e-5):
    whole = copy.deepcopy(model)
    wanted = plain_loss(whole(IDS), targets)
    (wanted / 7).backward()
    split = split_here(model, plan)
    loss = token_loss(split, lambda: model(IDS), targets, scale=1 / 7)
    loss.backward()
    torch.testing.assert_close(loss, wanted / 7, rtol=tolerance, atol=0)
    assert_same_gradients(model, split, whole, tolerance)


def _match_every_finish():
    for finish in (RECORDED | COMPUTED).values():
        _match(Model(finish))
    _match(Model(), targets=torch.full_like(TARGETS, -100))


@pytest.mark.parametrize("world", [1, 2])
def test_whatever_a_model_does_to_its_logits_counts(ranks, world):
    ranks.run(world, _match_every_finish)


def test_a_plan_need_not_name_the_head():
    _match(Model(RECORDED["cap"]), Plan())


def test_a_model_may_be_compiled_as_a_whole():
    whole, model = Model(RECORDED["cap"]), Model(RECORDED["cap"])
    model.load_state_dict(whole.state_dict())
    model.compile(backend="eager")
    loss = token_loss(split_here(model, PLAN), lambda: model(IDS), TARGETS)
    torch.testing.assert_close(loss, plain_loss(whole(IDS), TARGETS))


def _match_in_chunks():
    # At two ranks, chunks sized by each rank's own 31 or 30 tokens of the vocabulary would differ.
    with mock.patch.multiple(cross_entropy, _CHUNK_BYTES=30 * 4 * 10, _CPU_BLOCK_ELEMENTS=61 * 3):
        _match(Model(RECORDED["cap"]))


@pytest.mark.parametrize("world", [1, 2])
def test_chunks_and_blocks_do_not_change_the_result(ranks, world):
    ranks.run(world, _match_in_chunks)


def test_each_chunks_logits_are_made_once_with_or_without_gradients(monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK_BYTES", 61 * 4 * 10)
    model = Model()
    wanted, split = plain_loss(model(IDS), IDS) / 4, split_here(model, PLAN)
    with mock.patch.object(cross_entropy, "_Chunk", wraps=cross_entropy._Chunk) as chunk:
        loss = token_loss(split, lambda: model(IDS), IDS, 0.25)
        loss.backward(retain_graph=True)
        assert chunk.call_count == math.ceil(IDS.numel() / 10)
    loss.backward()
    with torch.no_grad():
        torch.testing.assert_close([loss, token_loss(split, lambda: model(IDS), IDS, 0.25)], [wanted, wanted])


def test_low_precision():
    _match(Model().bfloat16(), tolerance=2e-2)
    with torch.autocast("cpu", torch.bfloat16):
        _match(Model(), tolerance=2e-2)


@pytest.mark.parametrize("finish", RECORDED)
def test_whole_logits_are_never_allocated(monkeypatch, finish):
    monkeypatch.setattr(cross_entropy, "_CHUNK_BYTES", 1 << 18)
    model = Model(RECORDED[finish], vocabulary=4096)
    split = split_here(model, PLAN)
    with profile(profile_memory=True) as recording:
        token_loss(split, lambda: model(IDS), IDS).backward()
    assert 1 << 17 < max(event.self_cpu_memory_usage for event in recording.events()) <= 1 << 18


def test_the_heads_gradient_waits_in_a_store():
    model, store = Model(), WeightGradStore()
    whole, split = copy.deepcopy(model), split_here(model, PLAN)
    plain_loss(whole(IDS), TARGETS).backward()
    with store:
        loss = token_loss(split, lambda: model(IDS), TARGETS)
    loss.backward()
    assert model.head.weight.grad is None
    store.flush()
    store.pop()
    assert_same_gradients(model, split, whole)


def test_a_retained_graph_can_run_backward_twice():
    model = Model()
    loss = token_loss(split_here(model, PLAN), lambda: model(IDS), TARGETS)
    first, second = (torch.autograd.grad(loss, list(model.parameters()), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second)


@pytest.mark.parametrize(
    ("finish", "error", "message"),
    [
        (lambda logits: {"logits": logits, "aux_loss": torch.ones(())}, UnsupportedError, "aux_loss"),
        (lambda logits: {"scores": logits}, InputError, "dict with no logits"),
        (lambda logits: logits[:, -1], InputError, r"logits of shape \(12, 61\) for labels of shape \(12, 9\)"),
    ],
)
def test_an_output_that_the_loss_cannot_use_is_refused(finish, error, message):
    model = Model(finish)
    with pytest.raises(error, match=message):
        token_loss(split_here(model, PLAN), lambda: model(IDS), TARGETS)


def test_a_split_head_that_the_model_bypasses_is_refused():
    model = Model()
    split = split_model(model, PLAN, Group.dry_run(0, 2))
    with pytest.raises(UnsupportedError, match="without calling it"):
        token_loss(split, lambda: model.embedding(IDS) @ model.head.weight.T, TARGETS % 2)
