from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import tiny_configs
from rankwise import UnsupportedError
from rankwise.distributed.group import Group
from rankwise.hf.models import HF_LAYERS
from rankwise.hf.tensor_plan import plan_for
from rankwise.parallel.tensor import split_model
from tests.models import FAMILIES, VOCABULARY, batches, tiny_model
from tests.tensor_parallel.oracle import assert_matches_whole, shifted, split_here, token_loss


def _match(family, overrides):
    model = tiny_model(family, layers=2, **overrides)
    split = assert_matches_whole(model)
    return {name: split.shards[name] for name, _ in model.named_parameters()}


def _assert_each_element_is_owned_once(shards_by_rank):
    for name, first in shards_by_rank[0].items():
        owned = [i for shards in shards_by_rank for start, stop in shards[name].owned for i in range(start, stop)]
        assert sorted(owned) == list(range(first.shape[first.dim])), name


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("family", FAMILIES)
def test_gradients_match_one_process(ranks, family, world):
    shards = ranks.run(world, _match, family, {"tied": world != 3})
    _assert_each_element_is_owned_once(shards)
    matrices = [shard for name, shard in shards[0].items() if len(shard.shape) == 2 and "wpe" not in name]
    assert all((shard.local_shape != shard.shape) == (world > 1) for shard in matrices)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (2, dict(num_attention_heads=9, num_key_value_heads=3, hidden_size=36)),
        (4, dict(num_attention_heads=4, num_key_value_heads=1, attention_bias=True, mlp_bias=True, pad_token_id=40)),
        (4, dict(num_attention_heads=9, num_key_value_heads=3, hidden_size=36, attn_implementation="eager")),
    ],
)
def test_heads_that_do_not_divide(ranks, world, overrides):
    _assert_each_element_is_owned_once(ranks.run(world, _match, "llama", overrides))


def _match_architectures(names):
    for name in names:
        assert_matches_whole(tiny_configs.tiny_model(name))


def test_experts_latent_attention_sinks_and_fused_projections(ranks):
    ranks.run(3, _match_architectures, ["gpt_oss", "deepseek_v3", "gpt_bigcode", "opt", "phi3", "olmo2"])


def _match_settings_that_transformers_plans_overlook():
    assert_matches_whole(tiny_configs.tiny_model("stablelm", qk_layernorm=True))
    sharing = dict(num_kv_shared_layers=2, layer_types=["sliding_attention", "full_attention"] * 2)
    model = tiny_configs.tiny_model("gemma3n_text", activation_sparsity_pattern=[0.9, 0.0] * 2, **sharing)
    model.model.layers[0].self_attn.unplanned = torch.nn.Linear(1, 1)  # so this layer's heads stay whole
    assert_matches_whole(model)


def test_norms_for_each_head_sparse_activations_and_shared_keys(ranks):
    ranks.run(2, _match_settings_that_transformers_plans_overlook)


def test_phi3s_fused_attention_is_split_by_heads_and_still_follows_its_config():
    model = tiny_configs.tiny_model("phi3")
    split_model(model, plan_for(model, "model.layers", 2), Group.dry_run(0, 2), HF_LAYERS)
    model.set_attn_implementation("eager")
    output = model(batches(1)[0]["input_ids"], output_attentions=True)
    assert (output.attentions[0].shape[1], model.config.num_attention_heads) == (2, 4)


def _count_all_reduces():
    model, ids = tiny_model(layers=3), batches(1)[0]["input_ids"]
    split = split_here(model)
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        loss = token_loss(split, lambda: model(ids), shifted(ids))
        forward = all_reduce.call_count
        loss.backward()
    return forward, all_reduce.call_count - forward


def test_a_block_costs_two_all_reduces_each_way(ranks):
    assert ranks.run(2, _count_all_reduces)[0] == (3 * 2 + 1, 3 * 2 + 1)


def _look_up_unknown_tokens():
    model, ids = tiny_model(layers=1), torch.tensor([[1, 2]])
    split = split_here(model)
    for unknown in (VOCABULARY, -1):
        with pytest.raises(IndexError):
            model(torch.tensor([[1, unknown]]))
        with pytest.raises(RuntimeError, match="out of bounds"):
            token_loss(split, lambda: model(ids), torch.tensor([[1, unknown]]))


def test_a_token_outside_the_vocabulary_fails_on_every_rank(ranks):
    ranks.run(2, _look_up_unknown_tokens)


def test_an_unknown_style_is_refused_by_name_but_not_at_tp_1():
    with torch.device("meta"):
        model = tiny_model()
    model.tp_plan["model.layers.*.mlp.up_proj"] = "sequence_parallel"
    assert plan_for(model, "model.layers", 1).head == "lm_head"
    with pytest.raises(UnsupportedError, match=r"model.layers.0.mlp.up_proj.*'sequence_parallel'.*pp=2"):
        plan_for(model, "model.layers", 2)


@pytest.mark.parametrize(("family", "changes"), [("mamba", {}), ("bloom", dict(slow_but_exact=True, pretraining_tp=2))])
def test_a_family_with_no_plan_is_refused(family, changes):
    with pytest.raises(UnsupportedError, match=r"ForCausalLM.*pp=2"):
        plan_for(tiny_configs.tiny_model(family, **changes), None, 2)


def test_more_ranks_than_heads_is_refused_before_anything_is_cut():
    model = tiny_model()
    with pytest.raises(UnsupportedError, match=r"tp=5 cannot split model.layers.0.self_attn: it has 4 attention heads"):
        split_model(model, plan_for(model, "model.layers", 5), Group.dry_run(0, 5), HF_LAYERS)
    assert len(model.lm_head.weight) == VOCABULARY
