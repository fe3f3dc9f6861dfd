"""A packed row trains as its documents would alone."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pad_sequence

import rankwise as rw
from benchmarks.tiny_configs import tiny_model as tiny_architecture
from rankwise.checkpoint import protocol
from rankwise.hf import attention as registration
from rankwise.hf.models import for_next_tokens
from tests.models import VOCABULARY, assert_same_weights, share, tiny_model

LENGTHS = [[5, 1, 9, 3], [18], [2, 13], [7, 7]]
WIDTH = 18


def mixes_neighbours():
    """Leaks from one document into the next, and its structure does not show it."""
    model = tiny_model(layers=2)
    model.model.layers[1].mlp.register_forward_hook(lambda _m, _a, out: out + 0.1 * F.pad(out, (0, 0, 1, 0))[:, :-1])
    return model


MODELS = {
    "llama": partial(tiny_model, layers=2),
    "gpt2": partial(tiny_model, "gpt2", layers=2),
    "window": partial(tiny_model, "gemma2", layers=2, sliding_window=4, attn_implementation="eager"),
    "convolution": partial(tiny_architecture, "lfm2", layer_types=["conv", "full_attention"] * 2),
    "own attention": partial(tiny_architecture, "gpt_neo"),
    "hidden leak": mixes_neighbours,
    "no mask": partial(tiny_architecture, "xlm", n_layers=1),
    "scaled by place": partial(tiny_architecture, "llama4_text", floor_scale=14, attn_scale=5.0),
}


def documents():
    generator = torch.Generator().manual_seed(0)
    return [[torch.randint(3, VOCABULARY, (size,), generator=generator) for size in row] for row in LENGTHS]


def packed(has_mask):
    def joined(each, fill):
        rows = [torch.cat([each(ids) for ids in row]) for row in documents()]
        return torch.stack([F.pad(row, (0, WIDTH - len(row)), value=fill) for row in rows])

    batch = {"input_ids": joined(torch.clone, 0), "labels": joined(torch.clone, -100)}
    batch["position_ids"] = joined(lambda ids: torch.arange(len(ids)), 0)
    return batch | ({"attention_mask": joined(torch.ones_like, 0)} if has_mask else {})


def train_alone(model, steps):
    every = [ids for row in documents() for ids in row]
    optimizer, tokens, losses = torch.optim.SGD(model.parameters(), lr=0.1), sum(len(ids) - 1 for ids in every), []
    for _ in range(steps):
        logits = [model(ids[None], use_cache=False).logits[0, :-1] for ids in every]
        loss = F.cross_entropy(torch.cat(logits), torch.cat([ids[1:] for ids in every]))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(pytest.approx((loss.item(), tokens), abs=1e-5))
    return losses, model.state_dict()


def train_packed(name, layout, settings):
    mesh, model, shapes = rw.init(rw.Layout(**{"dp": 1} | layout), device="cpu"), MODELS[name](), set()
    trainer = rw.parallelize(model, mesh, partial(torch.optim.SGD, lr=0.1), **settings)
    shares = [share(packed(has_mask), trainer.data_rank, trainer.data_size) for has_mask in (False, True)]
    assert trainer.verify(shares[1]) < 1e-4
    model.register_forward_pre_hook(lambda _m, _a, kwargs: shapes.add(kwargs["input_ids"].shape), with_kwargs=True)
    results = [trainer.step(each) for each in shares]
    return [(result.loss, result.tokens) for result in results], trainer.full_state_dict(), shapes


@pytest.mark.parametrize(
    ("name", "layout", "settings", "stays_packed"),
    [
        ("llama", {"dp": 4}, {"zero": 3}, True),  # one rank's row holds a single document
        ("window", {"tp": 2, "pp": 2}, {"microbatches": 2, "recompute": True}, True),
        ("gpt2", {}, {}, True),
        ("own attention", {}, {}, None),
        ("convolution", {"dp": 2}, {"microbatches": 2}, False),
        ("hidden leak", {"pp": 2}, {"microbatches": 2}, False),
    ],
)
def test_each_document_gets_its_own_loss(ranks, name, layout, settings, stays_packed):
    world = torch.tensor([1, *layout.values()]).prod().item()
    (results, weights, shapes), *_ = ranks.run(world, train_packed, name, layout, settings)
    wanted, wanted_weights = train_alone(MODELS[name](), 2)
    assert results == wanted
    assert_same_weights(weights, wanted_weights)
    rows = 4 // layout.get("dp", 1) // settings.get("microbatches", 1)
    assert stays_packed is None or (shapes == {(rows, WIDTH)}) == stays_packed


def evaluate_packed(name):
    trainer = rw.parallelize(MODELS[name](), rw.init(rw.Layout(dp=1), device="cpu"), torch.optim.SGD)
    return trainer.evaluate(for_next_tokens(trainer.model, packed(True))).loss


@pytest.mark.parametrize("name", ["no mask", "scaled by place"])
def test_a_dependence_that_swapping_short_documents_hides(ranks, name):
    ((wanted,), _), (loss,) = train_alone(MODELS[name](), 1), ranks.run(1, evaluate_packed, name)
    assert (loss, sum(map(sum, LENGTHS)) - sum(map(len, LENGTHS))) == wanted


def verify_with_a_wrong_kernel():
    trainer = rw.parallelize(tiny_model(layers=1), rw.init(rw.Layout(dp=1), device="cpu"), torch.optim.SGD)
    operator = registration.attention
    with pytest.MonkeyPatch.context() as patched, pytest.raises(rw.TrainingError, match="does not match one process"):
        patched.setattr(registration, "attention", lambda *args, **kwargs: 1.1 * operator(*args, **kwargs))
        trainer.verify(packed(True))


def test_the_reference_of_verify_does_not_run_our_attention(ranks):
    ranks.run(1, verify_with_a_wrong_kernel)


def step_refused(name):
    trainer = rw.parallelize(tiny_architecture(name), rw.init(rw.Layout(dp=1), device="cpu"), torch.optim.SGD)
    with pytest.raises(rw.UnsupportedError, match="cannot take packed rows"):
        trainer.step(packed(False))


@pytest.mark.parametrize("name", ["cpmant", "reformer"])
def test_a_model_that_reads_its_padding_or_needs_one_length_is_refused(ranks, name):
    ranks.run(1, step_refused, name)


def balance():
    model = tiny_architecture("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    trainer = rw.parallelize(model, rw.init(rw.Layout(dp=2), device="cpu"), torch.optim.SGD)
    return trainer.verify(share(packed(True), trainer.data_rank, 2))


def test_the_balancing_loss_spans_all_documents(ranks):
    assert max(ranks.run(2, balance)) < 1e-4


def summed_loss(output, batch):
    labels = batch["labels"].masked_fill((batch["position_ids"] == 0) | (batch["attention_mask"] == 0), -100)
    return F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum") / len(labels)


def with_a_plan_loss(name, layout):
    mesh = rw.init(rw.Layout(**{"dp": 1} | layout), device="cpu")
    plan = rw.Plan(loss=summed_loss, count=lambda microbatch: len(microbatch["labels"]))
    trainer = rw.parallelize(MODELS[name](), mesh, torch.optim.SGD, plan=plan, microbatches=2)
    batch = share(packed(True), trainer.data_rank, trainer.data_size)
    if name != "convolution":
        assert trainer.verify(batch) < 1e-4
        return trainer.step(batch).loss
    with pytest.raises(rw.UnsupportedError, match="see each other"):
        trainer.step(batch)
    mask = (torch.arange(WIDTH) > 2).long().expand(len(batch["labels"]), -1)  # left padding starts no second document
    return trainer.step(batch | {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}).skipped


@pytest.mark.parametrize(("name", "layout"), [("llama", {"tp": 2, "pp": 2}), ("own attention", {})])
def test_a_plan_loss_sees_each_document_alone(ranks, name, layout):
    model, every = MODELS[name](), [ids for row in documents() for ids in row]
    wanted = sum(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum") for ids in every) / 4
    assert ranks.run(4 if layout else 1, with_a_plan_loss, name, layout)[0] == pytest.approx(wanted.item(), 1e-5)


def test_a_plan_loss_is_refused_where_documents_would_mix(ranks):
    assert ranks.run(2, with_a_plan_loss, "convolution", {"dp": 2}) == [False, False]


def resume_with_dropout(folder):
    """The losses of a plain model, a new run, a run whose save is as 0.1.0 wrote it, and that run saved again."""
    ids, mesh = torch.arange(256).view(2, 128) % VOCABULARY, rw.init(rw.Layout(dp=1), device="cpu")
    batch = {"input_ids": ids, "labels": ids, "attention_mask": (torch.arange(128) < 120).long().expand(2, -1)}
    make = partial(tiny_model, layers=1, attention_dropout=0.5, max_position_embeddings=128)

    def start():
        return rw.parallelize(make(), mesh, partial(torch.optim.SGD, lr=0))

    def loss(step):
        torch.manual_seed(1)
        return float(step(batch).loss)

    plain, first, second, third = make().train(), start(), start(), start()
    progress = first._prepare_save(None)
    del progress["own_dropout"]
    protocol.save(folder, first._training_state(), progress, 1)
    second.load(folder)
    second.save(folder)
    third.load(folder)
    return [loss(step) for step in (lambda batch: plain(**batch), first.step, second.step, third.step)]


def test_a_run_of_the_first_release_keeps_its_dropout_masks(ranks, tmp_path):
    plain, new, *resumed = ranks.run(1, resume_with_dropout, tmp_path)[0]
    assert resumed == [pytest.approx(plain, abs=1e-5)] * 2
    assert new != pytest.approx(plain, abs=1e-5)


SEVERAL_TO_A_ROW, ONE_TO_A_ROW = [[15, 13, 3], [4, 20, 7]], [[31], [16]]


def with_dynamic_rope(name):
    settings = dict(max_position_embeddings=12, rope_parameters=dict(rope_type="dynamic", rope_theta=10.0, factor=4.0))
    if name == "llama":
        return tiny_model(layers=1, **settings)
    if name == "lfm2":  # its convolution gets padded rows
        return tiny_architecture(name, layer_types=["conv", "full_attention"] * 2, **settings)
    return tiny_architecture(name, num_hidden_layers=1, router_aux_loss_coef=0.0, **settings)  # one complex table


def loss_with_dynamic_rope(name, ids, lengths, microbatches):
    positions = pad_sequence([torch.cat(list(map(torch.arange, row))) for row in lengths], batch_first=True)
    mask = torch.arange(ids.shape[1]) < torch.tensor(list(map(sum, lengths)))[:, None]
    mesh, sgd = rw.init(rw.Layout(dp=1), device="cpu"), partial(torch.optim.SGD, lr=0)
    trainer = rw.parallelize(with_dynamic_rope(name), mesh, sgd, microbatches=microbatches)
    whole_rows = {"input_ids": ids, "labels": ids.masked_fill(~mask, -100)}
    batch = whole_rows | {"position_ids": positions} | ({} if mask.all() else {"attention_mask": mask.long()})
    trainer.verify(batch)
    first = trainer.step(batch).loss
    trainer.step(whole_rows)  # transformers keeps their frequencies
    return [first, trainer.step(batch).loss]


@pytest.mark.parametrize(
    ("name", "lengths", "microbatches"),
    [
        ("llama", SEVERAL_TO_A_ROW, 1),
        ("llama", SEVERAL_TO_A_ROW, 2),
        ("llama", ONE_TO_A_ROW, 1),
        ("llama4_text", SEVERAL_TO_A_ROW, 1),
        ("lfm2", SEVERAL_TO_A_ROW, 1),
    ],
)
def test_dynamic_rope_scales_each_document_by_its_own_length(ranks, name, lengths, microbatches):
    ids = torch.randint(3, 50, (2, 31), generator=torch.Generator().manual_seed(0))
    documents = [
        each for row, sizes in zip(ids, lengths, strict=True) for each in row[None, : sum(sizes)].split(sizes, 1)
    ]
    sums = [with_dynamic_rope(name)(each, labels=each).loss.item() * (each.numel() - 1) for each in documents]
    wanted = sum(sums) / sum(each.numel() - 1 for each in documents)
    losses = ranks.run(1, loss_with_dynamic_rope, name, ids, lengths, microbatches)
    assert losses == [pytest.approx([wanted] * 2, rel=1e-5)]
