"""Unmodified transformers models through `parallelize`, against plain training in one process."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers

import rankwise as rw
from rankwise.schedules import KINDS
from tests.models import FAMILIES, VOCABULARY, batches, tiny_model
from tests.pipeline.harness import SGD, assert_trains_alike

SCHEDULES = ("auto", *KINDS)


def every_schedule():
    # Each schedule meets a different model at each world size, and each world size meets all eight models.
    for number, kind in enumerate(SCHEDULES, start=3 * dist.get_world_size()):
        model = tiny_model(FAMILIES[number % 4], tied=number % 8 < 4, layers=5)
        assert_trains_alike(model, batches(2), schedule=kind, microbatches=3)


@pytest.mark.parametrize("world", [2, pytest.param(3, marks=pytest.mark.slow), 4])
def test_every_schedule_matches_one_process(ranks, world):
    ranks.run(world, every_schedule)


def padded_and_changing(family):
    steps = [batches(1, size=4, length=length)[0] for length in (5, 11, 7)]
    for batch in steps[1:]:
        mask = batch["attention_mask"] = torch.ones_like(batch["labels"])
        mask[1, -2:] = mask[2, :2] = 0
        batch["labels"][1, -2:] = batch["labels"][2, :3] = -100
    assert_trains_alike(tiny_model(family), steps, microbatches=4)  # microbatch 0 has no valid token


@pytest.mark.parametrize("family", ["gpt2", "gemma2"])
def test_masks_changing_lengths_and_an_empty_microbatch(ranks, family):
    ranks.run(2, padded_and_changing, family)


def masks_built_by_the_first_block():
    (short,) = batches(1, size=2, length=12)
    short["attention_mask"] = torch.ones_like(short["labels"])
    short["attention_mask"][:, -2:] = 0
    plan = rw.Plan(loss=lambda output, batch: output.loss)
    assert_trains_alike(tiny_model(), [short], plan=plan, schedule="1f1b")


def test_a_cached_mask_is_not_a_blocks_state(ranks):
    ranks.run(2, masks_built_by_the_first_block)


def longer_than_the_rotary_table():
    rope = dict(rope_type="dynamic", factor=4.0, rope_theta=100.0)
    model, (batch,) = tiny_model(max_position_embeddings=8, rope_parameters=rope), batches(1, size=4, length=20)
    assert_trains_alike(model, [batch | {"attention_mask": torch.ones_like(batch["labels"])}], schedule="1f1b")


def test_the_watched_pass_leaves_no_half_updated_table(ranks):
    ranks.run(2, longer_than_the_rotary_table)


def images():
    torch.manual_seed(0)
    config = transformers.ViTConfig(**_SIZES, intermediate_size=8, image_size=8, patch_size=4)
    batch = {"pixel_values": torch.randn(2, 3, 8, 8), "labels": torch.tensor([0, 1])}
    plan = rw.Plan(loss=lambda output, batch: output.loss)
    assert_trains_alike(transformers.ViTForImageClassification(config), [batch], plan=plan, schedule="zb-v")


def test_a_transformers_model_that_takes_no_tokens_needs_only_a_loss(ranks):
    ranks.run(2, images)


def large_head(kind):
    model = tiny_model("gpt2", layers=2, vocab_size=900)
    trainer = assert_trains_alike(model, batches(2), schedule=kind, microbatches=2)
    return [len(stage.blocks) for stage in trainer.pipeline.stages]


def test_a_stage_may_hold_only_the_head_or_the_embedding_or_nothing(ranks):
    assert ranks.run(2, large_head, "1f1b")[0] == [2, 0]
    first, *middle, last = ranks.run(3, large_head, "zb-v")[0]
    assert (first, sorted(middle), last) == (0, [0, 0, 1, 1], 0)


def lora_with_checkpointing():
    model = tiny_model()
    model.gradient_checkpointing_enable()
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", layers_to_transform=[2, 3], init_lora_weights=False)
    assert_trains_alike(peft.get_peft_model(model, adapters), batches(2), schedule="zb-h1", microbatches=2)


def test_lora_with_a_frozen_rank_and_the_models_own_checkpointing(ranks):
    ranks.run(2, lora_with_checkpointing)


def frozen_ends():
    for kind, trained in (("auto", "layers.3"), ("zb-v", "embed_tokens")):
        model = tiny_model(tied=False)
        for name, weight in model.named_parameters():
            weight.requires_grad_(trained in name)
        assert_trains_alike(model, batches(2), schedule=kind, microbatches=3, recompute=True)


def test_frozen_stages_with_recompute(ranks):
    ranks.run(2, frozen_ends)


_SIZES = dict(vocab_size=VOCABULARY, hidden_size=16, num_hidden_layers=4, num_attention_heads=2, num_key_value_heads=2)


def router_loss():
    config = transformers.MixtralConfig(**_SIZES, intermediate_size=8, output_router_logits=True)
    config.router_aux_loss_coef = 1.0
    return transformers.MixtralForCausalLM(config)


def shared_keys_and_per_layer_inputs():
    sharing = dict(num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2)
    per_layer = dict(vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=4, laurel_rank=2)
    config = transformers.Gemma3nTextConfig(**_SIZES, **sharing, **per_layer, intermediate_size=8, head_dim=8)
    return transformers.Gemma3nForCausalLM(config)


def carried(build):
    torch.manual_seed(0)
    model = build()
    assert_trains_alike(model, batches(2, size=3), schedule="zb-h1", recompute=True, microbatches=2)


@pytest.mark.parametrize("build", [router_loss, shared_keys_and_per_layer_inputs])
def test_what_passes_between_layers_is_carried(ranks, build):
    ranks.run(3, carried, build)


def layer_drop():
    model = transformers.OPTForCausalLM(transformers.OPTConfig(**_SIZES, ffn_dim=8, layerdrop=0.001))
    with pytest.raises(rw.UnsupportedError, match=r"OPTForCausalLM cannot be cut .* layer drop"):
        rw.parallelize(model, rw.init(rw.Layout(pp=2)), optimizer=SGD)


def test_a_model_that_cannot_be_cut_is_refused_before_the_first_step(ranks):
    ranks.run(2, layer_drop)
