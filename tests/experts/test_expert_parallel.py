"""Expert parallelism, alone and with the other parallelisms, against plain one-process training."""

from functools import partial
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import rankwise as rw
from rankwise.distributed.group import Group
from tests.experts.mixtures import mixture
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)
CLIP = 0.3
BATCHES = batches(steps=2)


def build(family="qwen2_moe", lora=False, tied=False, seed=0, **overrides):
    model = mixture(family, seed=seed, output_router_logits=True, router_aux_loss_coef=0.5, **overrides)
    if tied:
        model.model.layers[1].mlp.experts.down_proj = model.model.layers[0].mlp.experts.down_proj
    if not lora:
        return model
    stacked = ["experts.gate_up_proj", "experts.down_proj"]
    config = LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacked, init_lora_weights=False)
    return get_peft_model(model, config)


def start(layout, model, settings, seed=None):
    mesh = rw.init(rw.Layout(**layout), device="cpu")
    # Only rank 0's weights count, however the others were seeded.
    built = build(**model, seed=mesh.rank() if seed is None else seed)
    return rw.parallelize(built, mesh, SGD, clip=CLIP, audit_every=1, **settings)


def step(trainer, batch):
    result = trainer.step(share(batch, trainer.data_rank, trainer.data_size))
    return result.loss, result.grad_norm


def train(layout, model, settings):
    trainer = start(layout, model, settings)
    return [step(trainer, batch) for batch in BATCHES], trainer.full_state_dict()


def assert_matches(outcome, reference):
    wanted = train_in_one_process(reference, BATCHES, SGD, CLIP)
    torch.testing.assert_close(outcome[0], wanted[-len(outcome[0]) :], rtol=1e-5, atol=1e-5)
    assert_same_weights(outcome[1], reference.state_dict())


CASES = [
    (dict(ep=2), {}, {}, "rankwise"),
    (dict(ep=2), dict(tied=True), dict(zero=3), "rankwise"),
    (dict(ep=3), dict(family="gpt_oss"), dict(zero=2, microbatches=5, recompute=True), "rankwise"),
    (dict(ep=2, dp=2), dict(family="mixtral"), dict(zero=3, recompute=True), "gloo"),
    (dict(tp=2, ep=2), dict(family="gpt_oss"), dict(zero=3), "rankwise"),
    (dict(ep=2, cp=2), {}, dict(zero=1), "rankwise"),
    (dict(ep=2, pp=2), {}, dict(zero=1, schedule="zb-h1", microbatches=2), "rankwise"),
    (dict(ep=2, tp=2), dict(family="gpt_oss", lora=True, experts=3), dict(zero=1), "rankwise"),
]


@pytest.mark.parametrize(("layout", "model", "settings", "backend"), CASES, ids=str)
def test_layout_matches_one_process(ranks, layout, model, settings, backend):
    outcomes = ranks.run(rw.Layout(**layout).world_size, train, layout, model, settings, backend=backend)
    assert_matches(outcomes[0], build(**model))


def freeze_a_norm_if(model, is_frozen):
    model.model.layers[-1].input_layernorm.weight.requires_grad_(not is_frozen)


def gradient_norms_with_a_norm_unused_on_one_rank(zero):
    mesh = rw.init(rw.Layout(ep=2), device="cpu")
    model, sgd = mixture("mixtral", layers=4), partial(torch.optim.SGD, lr=0)
    trainer = rw.parallelize(model, mesh, sgd, zero=zero, bucket_mb=0.01)
    freeze_a_norm_if(trainer.model, trainer.data_rank == 1)
    return [step(trainer, BATCHES[0])[1] for _ in range(2)]


@pytest.mark.parametrize(("zero", "backend"), [(2, "rankwise"), (3, "gloo")])
def test_a_weight_may_get_its_gradient_on_only_some_ranks(ranks, zero, backend):
    model, labels = mixture("mixtral", layers=4), BATCHES[0]["labels"]
    for rank in range(2):
        freeze_a_norm_if(model, rank == 1)
        model(**share(BATCHES[0], rank, 2), num_items_in_batch=(labels[:, 1:] != -100).sum()).loss.backward()
    wanted = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()]).item()
    norms = ranks.run(2, gradient_norms_with_a_norm_unused_on_one_rank, zero, backend=backend)
    assert norms == [pytest.approx([wanted] * 2, rel=1e-5)] * 2


def packed_on(rows):
    ids, places = BATCHES[0]["input_ids"][:2], torch.arange(9)
    positions = torch.stack([places % 4 if row in rows else places for row in range(2)])
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def train_packed():
    trainer = start(dict(ep=2, pp=2), {}, dict(schedule="1f1b"))
    return [step(trainer, packed_on(rows)) for rows in ([0], [0, 1])]


def test_a_pipeline_traces_on_all_ranks_when_one_gets_its_first_packed_row(ranks):
    data = [packed_on(rows) | {"use_cache": False} for rows in ([0], [0, 1])]
    wanted = train_in_one_process(build(), data, SGD, CLIP)
    torch.testing.assert_close(ranks.run(4, train_packed)[0], wanted, rtol=1e-5, atol=1e-5)


def choosing_first_two(experts):
    model = mixture("gpt_oss", experts)
    for layer in model.model.layers:
        layer.mlp.router.bias.data[2:] = -100
    return model


def train_on_hosts(hosts, experts):
    """Also the rows of hidden states that the first layer sends to each rank, in each hop of one forward."""
    mesh = rw.init(rw.Layout(ep=len(hosts)), device="cpu")
    mesh.hosts_of = lambda group: hosts
    trainer = rw.parallelize(choosing_first_two(experts), mesh, SGD, clip=CLIP)
    with mock.patch.object(Group, "all_to_all", autospec=True, side_effect=Group.all_to_all) as spy:
        trainer.evaluate(share(BATCHES[0], trainer.data_rank, trainer.data_size))
    sent = [call.args[2] for call in spy.call_args_list if call.args[1].shape[1:] == (32,)]
    held = len(trainer.model.model.layers[0].mlp.experts.down_proj)
    return [step(trainer, batch) for batch in BATCHES], trainer.full_state_dict(), held, sent


def test_a_token_goes_once_to_a_rank_and_others_may_receive_nothing(ranks):
    outcomes = ranks.run(3, train_on_hosts, "aaa", 6)
    assert_matches(outcomes[0], choosing_first_two(6))
    assert [(held, sent[0]) for *_, held, sent in outcomes] == [(2, [4 * 9, 0, 0])] * 3


def test_a_token_goes_once_to_a_host(ranks):
    outcomes = ranks.run(4, train_on_hosts, "aabb", 4)
    assert_matches(outcomes[0], choosing_first_two(4))
    tokens = 3 * 9
    assert [sent[:2] for *_, sent in outcomes] == [
        [[tokens, 0, 0, 0], [2 * tokens, 2 * tokens, 0, 0]],
        [[0, tokens, 0, 0], [2 * tokens, 2 * tokens, 0, 0]],
        [[tokens, 0, 0, 0], [0, 0, 0, 0]],
        [[0, tokens, 0, 0], [0, 0, 0, 0]],
    ]


def resume_and_export(folder):
    first = start(dict(tp=2, ep=2), {}, dict(zero=1))
    assert first.verify(share(BATCHES[0], first.data_rank, first.data_size)) < 1e-4
    step(first, BATCHES[0])
    first.save(folder / "saves")
    second = start(dict(ep=4), {}, dict(zero=3), seed=9)
    second.load(folder / "saves")
    history = [step(second, BATCHES[1])]
    second.export(folder / "model")
    with pytest.raises(rw.UnsupportedError, match="ep=4"):
        second.model.save_pretrained(folder / "partial")
    return history


def test_verify_resume_at_another_layout_and_export(ranks, tmp_path):
    history, *_ = ranks.run(4, resume_and_export, tmp_path)
    assert_matches((history, AutoModelForCausalLM.from_pretrained(tmp_path / "model").state_dict()), build())


def drift():
    trainer = start(dict(ep=2, dp=2), {}, {})
    if trainer.mesh.rank() == 3:
        trainer.model.model.layers[1].mlp.experts.down_proj.data[1, 2, 3] += 1
    with pytest.raises(rw.TrainingError, match=r"layers\.1\.mlp\.experts\.down_proj differ.*rank 1 and rank 3"):
        trainer.audit()


def test_audit_finds_a_drifted_expert(ranks):
    ranks.run(4, drift)


def refusals():
    mesh, replaced = rw.init(rw.Layout(ep=3), device="cpu"), mixture()
    replaced.model.layers[1].mlp.experts.forward = lambda hidden, index, weights: hidden
    for model, reason in [(tiny_model(), "no experts"), (mixture(experts=2), "has 2 experts"), (replaced, "layers.1")]:
        with pytest.raises(rw.UnsupportedError, match=f"ep=3 cannot split.*{reason}"):
            rw.parallelize(model, mesh, SGD)


def test_refusals(ranks):
    ranks.run(3, refusals)
