"""Cuts inside a block, against plain training in one process."""

from functools import partial
from unittest.mock import patch

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import rankwise as rw
from rankwise.hf import block_pieces
from rankwise.hf.models import HF_LAYERS
from rankwise.parallel.pipeline import preview, tuning
from rankwise.parallel.pipeline.balance import shift_tails
from rankwise.parallel.pipeline.partition import partition_model
from rankwise.parallel.pipeline.replay import StageForward, Units
from rankwise.parallel.pipeline.structure import ModelStructure
from rankwise.schedules import named
from tests.models import VOCABULARY, assert_same_weights, batches, share, tiny_model, train_in_one_process
from tests.pipeline.harness import SGD, assert_trains_alike, language_plan, own_loss


def narrow_blocks():
    return patch.object(block_pieces, "_MIN_BLOCK_WEIGHTS", 0)


def forced(pieces):
    """Every stage of a V takes so many pieces of the block before it, whatever that gains, and nothing is searched."""

    def cut_inside(tuner, work, counts):
        stops = [sum(counts[: blocks.stop]) for blocks in tuner.stage_blocks]
        for stage, (rank, next_rank) in enumerate(zip(tuner.stage_ranks, tuner.stage_ranks[1:], strict=False)):
            stops[stage] -= pieces * (rank != next_rank)
        spans = list(map(range, [0, *stops], stops))
        return tuning.ScheduleTuner(work, spans, tuner.stage_ranks, tuner.microbatches, None, has_inner_cuts=True)

    methods = dict(cut_inside=cut_inside, is_uneven=lambda tuner: True, rebalance=lambda tuner: tuner)
    return patch.multiple(tuning.ScheduleTuner, **methods, _search=lambda *_: named("zb-v", 2, 2))


def decoder(kind, **changes):
    sizes = dict(hidden_size=32, intermediate_size=44, num_attention_heads=4, num_key_value_heads=2, head_dim=8)
    tokens = dict(vocab_size=VOCABULARY, bos_token_id=1, eos_token_id=2, pad_token_id=None)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=4, initializer_range=0.1, **sizes, **tokens)
    config.update(changes)
    return transformers.AutoModelForCausalLM.from_config(config)


def lora(**options):
    options = dict(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(tiny_model(), peft.LoraConfig(**options))


def inner_cuts(trainer):
    return sum(stage.ends_inside for stage in trainer.pipeline.stages)


def trains_alike(kind, pieces):
    with narrow_blocks(), forced(pieces):
        trainer = assert_trains_alike(lora() if kind == "lora" else decoder(kind), batches(2, size=4), microbatches=2)
    assert inner_cuts(trainer) == 2 and not trainer.pipeline.ties


# Post-norm, four norms with tied embeddings, attention beside the MLP, and adapters.
@pytest.mark.parametrize(("kind", "pieces"), [("olmo2", 3), ("gemma2", 2), ("cohere", 1), ("lora", 2)])
def test_an_inner_cut_trains_like_one_process(ranks, kind, pieces):
    ranks.run(2, trains_alike, kind, pieces)


def sharded_and_resumed(folder):
    steps, whole = batches(2, size=8), tiny_model()
    train_in_one_process(whole, steps, SGD)
    mesh = rw.init(rw.Layout(dp=2, pp=2))
    before = rw.parallelize(tiny_model(), mesh, SGD, microbatches=2, schedule="1f1b")
    before.step(share(steps[0], before.data_rank, 2))
    before.save(folder)
    model, calls = tiny_model(seed=1), []
    with narrow_blocks(), forced(2):
        after = rw.parallelize(model, mesh, SGD, microbatches=2, zero=3)
        after.load(folder)
        batch = share(steps[1], after.data_rank, 2)
        assert after.verify(batch) < 1e-4
    assert (inner_cuts(before), inner_cuts(after)) == (0, 2)
    model.gradient_checkpointing_enable()
    model.model.layers[0].register_forward_hook(lambda *call: calls.append(bool(call[-1].isfinite().all())))
    after.step(batch)
    assert calls == [True, True] * (mesh.rank("pp") == 1)
    weights = after.full_state_dict()
    if dist.get_rank() == 0:
        assert_same_weights(weights, whole.state_dict())


def test_a_run_cut_between_blocks_resumes_with_zero3_and_later_checkpointing_and_hooks(ranks, tmp_path):
    ranks.run(4, sharded_and_resumed, tmp_path)


def test_dropout_that_two_stages_would_draw_differently_is_refused():
    """BioGPT's blocks call `functional.dropout` themselves, in code that both stages run."""
    model = decoder("biogpt", hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    plan = language_plan(model)
    with narrow_blocks(), forced(1):
        partition = partition_model(model, plan, 2, "auto", 2, None, HF_LAYERS, block_pieces.find_pieces)
    paths = [path for stage in partition.stages for path in stage.modules]
    units = Units(ModelStructure(model, plan), paths, torch.device("cpu"))
    forward = partial(own_loss, model, batches(1)[0])
    record = StageForward(units, partition.stages[0], [], None).run(forward)
    StageForward(units, partition.stages[1], record, None).run(forward)
    model.biogpt.layers[0].dropout = 0.5
    with pytest.raises(rw.UnsupportedError, match=r"layers\.0 is cut inside, and has begun to draw"):
        StageForward(units, partition.stages[1], record, None).run(forward)


def pieces_of(model):
    with narrow_blocks():
        return block_pieces.find_pieces(model.train(), list(model.get_submodule(language_plan(model).blocks)))


def test_pieces_follow_the_forward():
    names = [[name.removeprefix("model.layers.1.") for name in piece] for piece in pieces_of(decoder("olmo2"))[1]]
    assert names == [
        ["self_attn"],
        ["post_attention_layernorm", "mlp.gate_proj"],
        ["mlp.up_proj"],
        ["mlp.down_proj", "post_feedforward_layernorm"],
    ]


def test_a_dropout_module_runs_on_one_stage():
    assert "gpt_neox.layers.0.post_attention_dropout" in pieces_of(decoder("gpt_neox"))[0][1]


def test_blocks_stay_whole_where_a_cut_could_change_the_run():
    hooked, checkpointed = tiny_model(), tiny_model()
    hooked.model.layers[2].register_forward_pre_hook(lambda *_: None)
    checkpointed.gradient_checkpointing_enable()
    for model in (hooked, checkpointed, tiny_model(attention_dropout=0.1), lora(lora_dropout=0.1), decoder("mixtral")):
        assert pieces_of(model) is None


def test_a_stage_takes_only_the_tail_of_a_block_from_another_rank():
    work, blocks = [0, *[4, 1, 1] * 4, 20], [range(1), range(1, 2), range(2, 3), range(3, 4)]
    assert shift_tails(work, [3] * 4, blocks, (0, 1, 1, 0)) == [range(1), range(1, 6), range(6, 9), range(9, 12)]


@pytest.mark.parametrize(("layers", "schedule", "halves"), [(8, "auto", 1), (7, "auto", 0), (8, "zb-v", 0)])
def test_auto_cuts_inside_only_where_that_evens_the_ranks(layers, schedule, halves):
    sizes = dict(hidden_size=512, intermediate_size=2048, num_attention_heads=8, vocab_size=8192)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=layers, **sizes))
    parts = preview(model, language_plan(model), 2, schedule, 4, kinds=HF_LAYERS, find_pieces=block_pieces.find_pieces)
    assert sorted(name for part in parts for name in part.parameters) == sorted(dict(model.named_parameters()))
    assert sum(len(blocks) for part in parts for blocks in part.blocks) == layers + halves
