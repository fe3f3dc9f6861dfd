"""The step's loss and update against the model's own loss on the whole batch, in one plain process."""

import types
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn

import rankwise as rw
from benchmarks import tiny_configs
from rankwise.hf.models import for_next_tokens
from rankwise.ops import cross_entropy
from tests.models import VOCABULARY, assert_same_weights, batches, tiny_model

SGD = partial(torch.optim.SGD, lr=0.1)
llama = partial(tiny_model, layers=2)


def make(model, axis, **settings):
    mesh = rw.init(rw.Layout(**{"dp": 1, axis: -1}), device="cpu")
    return rw.parallelize(model, mesh, SGD, **{"microbatches": 2, "schedule": "1f1b"} | settings)


def own(trainer, batch):
    rank, size = trainer.mesh.rank("dp"), trainer.mesh.size("dp")
    return {key: rows[len(rows) * rank // size : len(rows) * (rank + 1) // size] for key, rows in batch.items()}


def own_loss(model, batch):
    return model(**batch).loss


def assert_same_training(build, steps, axis="dp", loss=own_loss, wrap=lambda model: model, cut=own, **settings):
    trainer, whole = make(wrap(build()), axis, **settings), build()
    optimizer = SGD(whole.parameters())
    for batch in steps:
        wanted = loss(whole, batch)
        wanted.backward()
        optimizer.step()
        optimizer.zero_grad()
        assert trainer.step(cut(trainer, batch)).loss == pytest.approx(wanted.item(), rel=1e-5), build
    with torch.no_grad():
        wanted = loss(whole.eval(), steps[0]).item()
    assert trainer.evaluate(cut(trainer, steps[0])).loss == pytest.approx(wanted, rel=1e-5), build
    if weights := trainer.full_state_dict():
        assert_same_weights({k.removeprefix("_orig_mod."): v for k, v in weights.items()}, whole.state_dict(), 2e-6)
    return trainer


def even_then_uneven(steps=3):
    """The first batch hides what each mean is over."""
    first, *others = batches(steps, size=7)
    return [first | {"labels": first["input_ids"]}, *others]


def logged_logits():
    model = llama()
    model.lm_head.register_forward_hook(torch.no_grad()(lambda _module, _inputs, logits: logits.abs().max() and None))
    return model


def logged_loss():
    def log(_module, _inputs, output):
        wanted = F.cross_entropy(output.logits[:, :-1].flatten(0, 1), labels[0][:, 1:].flatten())
        torch.testing.assert_close(output.loss.item(), wanted.item(), equal_nan=True, rtol=1e-5, atol=0)

    model, labels = llama(), [None]
    model.register_forward_pre_hook(lambda _m, _a, kwargs: labels.__setitem__(0, kwargs["labels"]), with_kwargs=True)
    model.register_forward_hook(log)
    return model


def smoothed():
    model = llama()
    model.loss_function = lambda logits, labels, **_: F.cross_entropy(
        logits[:, :-1].transpose(1, 2), labels[:, 1:], label_smoothing=0.3
    )
    return model


def written_by_hand():
    def loss(logits, labels, **_):
        each = F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:], reduction="none")
        return each.square().sum() / (labels[:, 1:] != -100).sum()

    model = llama()
    model.loss_function = loss
    return model


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def custom_function():
    model = llama()
    model.lm_head.register_forward_hook(lambda _module, _inputs, logits: Doubled.apply(logits))
    return model


def backward_hook():
    model = llama()
    model.lm_head.register_full_backward_hook(lambda _module, inputs, _outputs: (inputs[0] * 3,))
    return model


def replaced_head():
    model = llama()
    plain = model.lm_head.forward
    model.lm_head.forward = lambda hidden: plain(hidden).log_softmax(-1) * 5
    return model


class WithZLoss(transformers.LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.loss += 0.1 * output.logits.logsumexp(-1).square().mean()
        output.loss = torch.zeros(()) + output.loss + 0.01 * self.model.norm.weight.square().sum() + 3
        return output


def added_term():
    config = llama().config
    return WithZLoss(config)


def capped():
    return llama("gemma2", final_logit_softcapping=0.5)


def changed_causal_models(axis):
    changes = {
        "dp": [logged_logits, logged_loss, smoothed, written_by_hand, custom_function, backward_hook, replaced_head],
        "tp": [logged_logits, smoothed, custom_function, replaced_head],
        "pp": [logged_loss, written_by_hand],
    }[axis]
    with mock.patch.object(cross_entropy, "_CHUNK_BYTES", 1):
        for build in [*changes, added_term, capped]:
            assert_same_training(build, even_then_uneven(2), axis)
    shifted = [batch | {"shift_labels": batch["labels"].flip(0)} for batch in batches(1, size=4)]
    assert_same_training(llama, shifted, axis)


@pytest.mark.parametrize("axis", ["dp", "tp", "pp"])
def test_whatever_changes_a_causal_models_loss_counts(ranks, axis):
    ranks.run(2, changed_causal_models, axis)


def peers_with_other_labels():
    trainer = make(llama(), "pp")
    with pytest.raises(rw.InputError, match="different batches"):
        trainer.step(batches(2)[dist.get_rank()])


def test_peers_whose_counts_differ_are_named(ranks):
    ranks.run(2, peers_with_other_labels)


def decoder_that_does_not_shift():
    sizes = dict(d_model=16, decoder_layers=1, decoder_attention_heads=2, decoder_ffn_dim=8, dropout=0)
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=VOCABULARY, **sizes))
    (batch,) = batches(1)
    logits = model(batch["input_ids"]).logits
    wanted = model(**batch).loss.item(), F.cross_entropy(logits[:, :-1].mT, batch["labels"][:, 1:]).item()
    trainer = make(model, "dp")
    assert [trainer.evaluate(each).loss for each in (batch, for_next_tokens(model, batch))] == pytest.approx(wanted)
    assert for_next_tokens(llama(), batch).keys() == batch.keys()


def test_a_decoder_that_does_not_shift_its_labels_can_learn_next_tokens(ranks):
    ranks.run(1, decoder_that_does_not_shift)


def replaced_later():
    def scale(model):
        plain = model.lm_head.forward
        model.lm_head.forward = lambda hidden: plain(hidden) * 5
        return model

    trainer, (batch,) = make(llama(), "tp"), batches(1)
    scale(trainer.model)
    assert trainer.step(batch).loss == pytest.approx(scale(llama())(**batch).loss.item())


def test_a_head_replaced_after_parallelize_is_not_bypassed(ranks):
    ranks.run(2, replaced_later)


def stock_models():
    lora = lambda: peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM"))  # noqa: E731
    for build in (llama, capped, lora, partial(llama, "gpt2")):
        trainer, calls = make(build(), "dp", zero=3), []
        trainer.model.get_input_embeddings().register_forward_hook(lambda *_, calls=calls: calls.append(1))
        with (
            mock.patch.object(cross_entropy, "_CHUNK_BYTES", 1),
            mock.patch.object(cross_entropy, "_Chunk", wraps=cross_entropy._Chunk) as chunk,
        ):
            for batch in batches(2, size=24):
                trainer.step(own(trainer, batch | {"labels": batch["input_ids"]}))
            # 48 targets a microbatch, in two chunks no wider than the 32 hidden features, each computed once
            assert chunk.call_count == 2 * 2 * 2, build
            assert all(call.args[1] is not None for call in chunk.call_args_list)
            trainer.step(own(trainer, batches(1)[0]))
        assert len(calls) == 3 * 2


def test_stock_causal_models_run_once_and_keep_the_fused_loss(ranks):
    ranks.run(2, stock_models)


def bert(kind, **settings):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2)
    quiet = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0, initializer_range=0.2)
    return getattr(transformers, f"BertFor{kind}")(transformers.BertConfig(vocab_size=61, **sizes | quiet | settings))


def t5():
    torch.manual_seed(0)
    sizes = dict(d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2, dropout_rate=0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=VOCABULARY, **sizes))


def labelled(**labels):
    """Three steps whose labels are functions of the language-model labels."""
    return [
        {"input_ids": batch["input_ids"], **{key: label(batch["labels"]) for key, label in labels.items()}}
        for batch in even_then_uneven()
    ]


def classes(labels):
    return labels.where(labels < 0, labels % 2)


def prompt_tuned():
    return peft.get_peft_model(llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


def lora_classifier():
    adapters = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False)
    return peft.get_peft_model(bert("SequenceClassification"), adapters)


OTHER_MODELS = {
    "t5": (t5, labelled(labels=lambda labels: labels[:, :6].contiguous())),
    "masked": (partial(bert, "MaskedLM"), labelled(labels=torch.clone)),
    "two means": (
        partial(bert, "PreTraining"),
        labelled(labels=torch.clone, next_sentence_label=lambda labels: labels[:, 0] % 2),
    ),
    "tokens": (partial(bert, "TokenClassification"), labelled(labels=classes)),
    "sequences": (lora_classifier, labelled(labels=lambda labels: classes(labels[:, 3]))),
    "regression": (partial(bert, "SequenceClassification", num_labels=1), labelled(labels=lambda x: x[:, 0] / 100)),
    "many labels": (partial(bert, "SequenceClassification"), labelled(labels=lambda x: (x[:, :2] % 2).float())),
    # Positions past the end are ignored, and not the same ones at the start and at the end.
    "answers": (
        partial(bert, "QuestionAnswering"),
        labelled(start_positions=lambda x: x[:, 1] % 13, end_positions=lambda x: x[:, 2] % 11),
    ),
    "prompt": (prompt_tuned, even_then_uneven()),
}


def other_models(axis, names, compiled=False):
    graphs = []

    def compile_whole(model):
        torch.compiler.reset()
        return torch.compile(model, backend=lambda graph, _inputs: graphs.append(graph) or graph.forward)

    for name in names:
        assert_same_training(*OTHER_MODELS[name], axis, **{"wrap": compile_whole} if compiled else {})
    assert bool(graphs) == compiled


def test_any_transformers_model_trains_with_no_plan(ranks):
    ranks.run(2, other_models, "dp", list(OTHER_MODELS))
    ranks.run(2, other_models, "pp", ["two means", "answers"])


def test_a_compiled_model_is_weighted_rightly(ranks):
    ranks.run(1, other_models, "dp", ["tokens"], True)


def dropout_and_a_repeated_pass(axis):
    """Training that must repeat or rehearse its passes draws what training with the right weights at once would."""
    ended = []
    for forgets in (False, True):
        model = bert("QuestionAnswering", hidden_dropout_prob=0.3)
        model.qa_outputs.register_buffer("calls", torch.zeros(()))
        model.qa_outputs.register_forward_hook(lambda module, *_: module.calls.add_(1) is None or None)
        trainer = make(model, axis)
        for batch in OTHER_MODELS["answers"][1]:
            if forgets:  # as a resumed run does
                trainer._objective._predictor.__init__(trainer._objective._default)
            trainer.step(own(trainer, batch))
        ended.append(trainer.full_state_dict())
    assert_same_weights(*ended, tolerance=0)
    assert not ended[0] or ended[0]["qa_outputs.calls"] == 3 * 2


@pytest.mark.parametrize("axis", ["dp", "pp"])
def test_extra_passes_leave_no_trace(ranks, axis):
    ranks.run(2, dropout_and_a_repeated_pass, axis)


def mixtral():
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, intermediate_size=8, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=2)
    routing = dict(output_router_logits=True, router_aux_loss_coef=1.0, num_local_experts=4, initializer_range=0.3)
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(vocab_size=VOCABULARY, **sizes, **routing))


def balanced(build):
    first, second = batches(2, size=7)
    steps = [first, second | {"attention_mask": (second["labels"] != -100).long().index_fill(1, torch.tensor(0), 1)}]
    for axis, microbatches in (("dp", 1), ("dp", 4), ("pp", 3), ("tp", 2))[: 4 if build is mixtral else 2]:
        assert_same_training(build, steps, axis, microbatches=microbatches)


def splitting_doge():
    model = tiny_configs.tiny_model("doge", num_hidden_layers=1, is_moe=True, num_experts=9)
    with pytest.raises(rw.UnsupportedError, match="DogeCDMoE routes each token by other rows"):
        rw.parallelize(model, rw.init(rw.Layout(dp=2), device="cpu"), torch.optim.SGD)


def test_a_router_that_mixes_rows_is_refused(ranks):
    ranks.run(2, splitting_doge)


def switch():
    torch.manual_seed(0)
    sizes = dict(d_model=16, d_kv=8, d_ff=16, num_heads=2, num_layers=2, num_decoder_layers=2, num_experts=3)
    sizes |= dict(num_sparse_encoder_layers=1, num_sparse_decoder_layers=1, vocab_size=VOCABULARY)
    routing = dict(output_router_logits=True, router_aux_loss_coef=0.5, router_z_loss_coef=0.1, router_jitter_noise=0.0)
    config = transformers.SwitchTransformersConfig(dropout_rate=0.0, decoder_start_token_id=0, **sizes, **routing)
    return transformers.SwitchTransformersForConditionalGeneration(config)


@pytest.mark.parametrize("build", [mixtral, switch])
def test_the_balancing_loss_is_the_whole_batchs(ranks, build):
    ranks.run(2, balanced, build)


def tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))


def rows_holding(*counts):
    ids = torch.randint(VOCABULARY, (len(counts), 12), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) >= torch.tensor(counts)[:, None], -100)}]


def token_mean(logits, batch):
    return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


def token_losses(logits, batch):
    return F.cross_entropy(logits.transpose(1, 2), batch["labels"], reduction="none")


def masked_mean(logits, batch):
    mask = batch["labels"] != -100
    return (logits.square().mean(-1) * mask).sum() / mask.sum()


def root_of_mean(logits, batch):
    return token_mean(logits, batch).sqrt()


def sample_mean(logits, batch):
    return (token_losses(logits, batch).sum(1) / (batch["labels"] != -100).sum(1)).mean()


def row_normalised(logits, batch):
    mask = batch["labels"] != -100
    return ((logits.square().mean(-1) * mask).sum(1) / mask.sum(1)).mean()


def sample_loop(logits, batch):
    return sum(map(F.cross_entropy, logits, batch["labels"])) / len(logits)


def sample_stack(logits, batch):
    return torch.stack(list(map(F.cross_entropy, logits, batch["labels"]))).mean()


def listed_weights(logits, batch):
    return (token_losses(logits, batch).sum(1) * torch.tensor(batch["weights"])).mean()


def count_labels(microbatch):
    return (microbatch["labels"] != -100).sum()


def plan_losses():
    def matches(loss, steps, count=None, **settings):
        plain = lambda model, batch: loss(model(batch["input_ids"]), batch)  # noqa: E731
        return assert_same_training(tagger, steps, loss=plain, plan=rw.Plan(loss=loss, count=count), **settings)

    uneven = rows_holding(1, 2, 12, 11)
    for loss in (token_mean, masked_mean):
        assert matches(loss, uneven, count_labels).step(own(make(tagger(), "dp"), uneven[0])).tokens == 26
        matches(loss, rows_holding(0, 0, 12, 5), count_labels, zero=3)
        matches(loss, rows_holding(0, 7, 7, 0))
    plan = rw.Plan(loss=row_normalised, count=lambda microbatch: int(count_labels(microbatch) > 0))
    labelled_rows = lambda model, batch: row_normalised(model(batch["input_ids"][1:]), {"labels": batch["labels"][1:]})  # noqa: E731
    assert_same_training(tagger, rows_holding(0, 3, 12, 5), loss=labelled_rows, plan=plan)
    for loss in (sample_mean, sample_loop, sample_stack):
        matches(loss, rows_holding(1, 2, 12, 11, 3, 4, 9))
    matches(listed_weights, [uneven[0] | {"weights": [1.0, 5.0, 0.5, 2.0]}])

    for loss in (token_mean, masked_mean, root_of_mean):
        trainer = make(tagger(), "dp", plan=rw.Plan(loss=loss))
        with pytest.raises(rw.InputError, match=r"1, 2, 12, 11.*Plan\(count="):
            trainer.step(own(trainer, uneven[0]))
        if weights := trainer.full_state_dict():
            assert_same_weights(weights, tagger().state_dict(), tolerance=0)
    trainer = make(tagger(), "dp", plan=rw.Plan(loss=token_mean, count=lambda _: [None, 1][dist.get_rank()]))
    with pytest.raises(rw.InputError, match=r"Plan\.count must"):
        trainer.step(own(trainer, uneven[0]))


def test_a_plans_loss_is_weighted_by_its_count_or_by_rows_or_refused(ranks):
    ranks.run(2, plan_losses)


def flattened():
    documents = [{"input_ids": row[:length].tolist()} for row, length in zip(batches(1)[0]["input_ids"], (3, 9, 5, 4))]  # noqa: B905
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)

    def each_alone(model, _batch):
        ids = [torch.tensor([document["input_ids"]]) for document in documents]
        return sum(model(input_ids=row, labels=row).loss * (row.numel() - 1) for row in ids) / (21 - 4)

    assert_same_training(llama, [None], loss=each_alone, cut=lambda *_: collate(documents[dist.get_rank() :: 2]))

    (batch,) = batches(1)
    items = {"num_items_in_batch": torch.tensor(100)}
    assert_same_training(llama, [batch | items], cut=lambda trainer, _: own(trainer, batch) | items)


def test_packed_rows_and_a_given_divisor(ranks):
    ranks.run(2, flattened)


class Teacher(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)

    def forward(self, input_ids, labels):
        hidden = self.embedding(input_ids)
        with torch.no_grad():
            teacher = self.head(hidden * 2)
        logits = self.head(hidden)
        scaled = logits * 2
        logits += 1 - teacher
        return types.SimpleNamespace(
            loss=token_mean(logits, {"labels": labels}) + token_mean(scaled, {"labels": labels})
        )


def teacher():
    assert_same_training(Teacher, batches(2), plan=rw.Plan(head="head"))


def test_a_model_of_your_own_may_return_its_loss_and_call_its_head_without_gradients(ranks):
    ranks.run(1, teacher)
