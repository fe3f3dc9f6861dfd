"""Context parallelism, alone and with the other parallelisms, against plain one-process training."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers
from peft import LoraConfig, get_peft_model

import rankwise as rw
from benchmarks import tiny_configs
from rankwise.distributed.group import Group
from rankwise.hf.context import split_context
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.1, momentum=0.5)
CLIP = 0.5
BALANCED = dict(output_router_logits=True, router_aux_loss_coef=0.5)
DYNAMIC_ROPE = dict(rope_parameters=dict(rope_type="dynamic", factor=4.0, rope_theta=100.0), max_position_embeddings=20)


def build(family="llama", lora=False, **changes):
    model = tiny_configs.tiny_model(family, **{"num_hidden_layers": 2} | changes)
    stacked = ["experts.down_proj"] if family == "gpt_oss" else None
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], target_parameters=stacked, init_lora_weights=False)
    return get_peft_model(model, config) if lora else model


def rows(kind="plain", lengths=(13, 70)):
    """Long rows run on the attention operator, and short ones on the model's own function."""
    made = [batches(1, 4, length, seed=length)[0] | {"use_cache": False} for length in lengths]
    for batch in made:
        places = torch.arange(batch["labels"].shape[1])
        if kind == "padded":  # on both sides
            mask = (places >= torch.tensor([[0], [3], [0], [1]])) & (places < len(places) - torch.arange(4)[:, None])
            batch |= {"attention_mask": mask.long(), "labels": batch["input_ids"].where(mask & mask.roll(1, 1), -100)}
        if kind == "packed":
            positions = places % torch.tensor([[5], [100], [9], [40]])
            batch |= {"position_ids": positions, "labels": batch["input_ids"].where(positions > 0, -100)}
    return made


def step(trainer, batch):
    tensors = {name: value for name, value in batch.items() if name != "use_cache"}
    result = trainer.step(share(tensors, trainer.data_rank, trainer.data_size))
    return result.loss, result.grad_norm


def start(layout, model, **settings):
    return rw.parallelize(model, rw.init(rw.Layout(**layout), device="cpu"), SGD, clip=CLIP, audit_every=1, **settings)


def train(layout, model, data, settings):
    trainer = start(layout, build(**model), **settings)
    return [step(trainer, batch) for batch in rows(**data)], trainer.full_state_dict(), trainer.context.gathered


def assert_matches(outcome, reference, data):
    wanted = train_in_one_process(reference, data, SGD, CLIP)
    torch.testing.assert_close(outcome[0], wanted[-len(outcome[0]) :], rtol=1e-5, atol=1e-5)
    assert_same_weights(outcome[1], reference.state_dict())


PADDED, PACKED = dict(kind="padded"), dict(kind="packed")
CASES = [
    (dict(cp=3), DYNAMIC_ROPE, dict(lengths=(2, 3, 7, 100)), {}),
    (dict(cp=2), dict(family="gpt2"), PADDED, dict(zero=2, microbatches=3)),
    (dict(cp=2, dp=2), dict(family="gemma2", sliding_window=6, _attn_implementation="eager"), PACKED, dict(zero=3)),
    (dict(tp=2, cp=2), dict(family="gpt_oss", lora=True), PACKED, dict(zero=1, recompute=True)),
    (dict(cp=2, pp=2), dict(family="mixtral", **BALANCED), PADDED, dict(schedule="zb-h1", microbatches=2)),
    (dict(cp=2, ep=2), dict(family="gpt_oss", sliding_window=6, **BALANCED), {}, dict(zero=3, recompute=True)),
]


@pytest.mark.parametrize(("layout", "model", "data", "settings"), CASES, ids=str)
def test_layout_matches_one_process(ranks, layout, model, data, settings):
    outcomes = ranks.run(rw.Layout(**layout).world_size, train, layout, model, data, settings)
    assert_matches(outcomes[0], build(**model), rows(**data))
    assert outcomes[0][2] == []


def test_a_hybrid_gathers_the_row_around_its_convolutions(ranks):
    model = dict(family="lfm2", layer_types=["conv", "full_attention"])
    outcome = ranks.run(2, train, dict(cp=2), model, PADDED, dict(recompute=True), backend="gloo")[0]
    assert_matches(outcome, build(**model), rows(**PADDED))
    assert outcome[2] == ["model.layers.0.conv"]


def gathered_in(model):
    return split_context(rw.optimize(model), "model.layers", Group.dry_run(0, 2)).gathered


def test_a_classifier_splits_its_attention():
    config = build(pad_token_id=0).config
    assert gathered_in(transformers.AutoModelForSequenceClassification.from_config(config)) == []


def test_a_reshape_that_mixes_tokens_is_gathered():
    assert gathered_in(build("doge", num_hidden_layers=1, is_moe=True, num_experts=9))[-1] == "model.layers.0.mlp"


def test_a_block_that_draws_for_whole_rows_is_gathered():
    model = build()
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * torch.rand(len(out), 1, 1).round())
    assert gathered_in(model) == ["model.layers.1"]


def last_token_loss(output, batch):
    return F.cross_entropy(output.logits[:, -1], batch["input_ids"][:, 0]) + output.hidden_states[1].square().mean()


def train_with_own_loss():
    trainer = start(dict(cp=2), build(output_hidden_states=True), plan=rw.Plan(loss=last_token_loss), microbatches=2)
    return step(trainer, rows()[0])


def test_a_plans_loss_sees_whole_rows(ranks):
    model, batch = build(output_hidden_states=True), rows()[0]
    loss = last_token_loss(model(**batch), batch)
    loss.backward()
    wanted = loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert ranks.run(2, train_with_own_loss)[0] == pytest.approx(wanted, rel=1e-5)


class SquaredLoss(torch.nn.Module):
    """A loss that is no plain sum, so that every rank needs the whole cross-entropy."""

    def __init__(self):
        super().__init__()
        self.inner = build()

    def forward(self, input_ids, labels=None):
        output = self.inner(input_ids, labels=labels, use_cache=False)
        return output.logits if labels is None else output.loss.square()


def train_on_squared_loss():
    return step(start(dict(cp=2), SquaredLoss(), plan=rw.Plan(blocks="inner.model.layers")), rows()[0])


def test_a_function_of_the_cross_entropy_sees_all_ranks_tokens(ranks):
    model, batch = SquaredLoss(), rows()[0]
    loss = model(batch["input_ids"], batch["labels"])
    loss.backward()
    wanted = loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item()
    assert ranks.run(2, train_on_squared_loss)[0] == pytest.approx(wanted, rel=1e-5)


def verify_save_and_resume(folder):
    first, second = rows()
    trainer = start(dict(cp=2), build(), zero=3)
    assert trainer.verify({name: first[name] for name in ("input_ids", "labels")}) < 1e-4
    step(trainer, first)
    trainer.save(folder / "run")
    trainer.export(folder / "model")
    logits = trainer.model(first["input_ids"]).logits.detach()
    resumed = start(dict(tp=2), build())
    resumed.load(folder / "run")
    return [step(resumed, second)], resumed.full_state_dict(), logits


def test_a_run_verifies_exports_and_resumes_at_another_layout(ranks, tmp_path):
    outcome, reference = ranks.run(2, verify_save_and_resume, tmp_path)[0], build()
    assert_matches(outcome, reference, rows())
    exported = type(reference).from_pretrained(tmp_path / "model")
    torch.testing.assert_close(outcome[2], exported(rows()[0]["input_ids"]).logits)


def saved_bytes(layout):
    """Of all that one step keeps for backward, but for the weights."""
    model, storages = tiny_model(num_key_value_heads=4, max_position_embeddings=256), {}
    trainer = start(layout, model)
    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    ids = torch.ones((1, 256), dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step({"input_ids": ids, "labels": ids})
    return sum(storage.nbytes() for address, storage in storages.items() if address not in weights)


def test_a_rank_keeps_its_share_of_the_activations(ranks):
    assert max(ranks.run(4, saved_bytes, dict(cp=4))) <= 1.15 / 4 * ranks.run(1, saved_bytes, dict(dp=1))[0]


def misuse():
    trainer = start(dict(cp=2), build())
    ids = rows()[0]["input_ids"]
    with pytest.raises(rw.InputError, match="cp peers, but were given different batches"):
        trainer.step({"input_ids": ids + trainer.mesh.rank(), "labels": ids})
    trainer.model.model.layers[0].self_attn.forward = lambda hidden_states, **_: (hidden_states, None)
    with pytest.raises(rw.UnsupportedError, match="0 no longer calls the attention"):
        trainer.step({"input_ids": ids, "labels": ids})


def test_other_rows_or_another_attention_are_refused(ranks):
    ranks.run(2, misuse)
