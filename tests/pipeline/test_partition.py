import random
from itertools import combinations_with_replacement, pairwise

import peft
import pytest
import torch
import transformers
from torch import nn

from rankwise.errors import InputError, UnsupportedError
from rankwise.hf.blocks import find_blocks, find_places
from rankwise.hf.models import HF_LAYERS
from rankwise.parallel.pipeline import preview
from rankwise.parallel.pipeline.balance import balance
from rankwise.plan import Plan
from rankwise.schedules import named
from tests.models import tiny_model
from tests.pipeline.harness import language_plan, stack


def busiest(work, stage_ranks, shares):
    loads = [0] * (max(stage_ranks) + 1)
    for rank, blocks in zip(stage_ranks, shares, strict=True):
        loads[rank] += sum(work[1 + block] for block in blocks)
    loads[stage_ranks[0]] += work[0]
    loads[stage_ranks[-1]] += work[-1]
    return max(loads)


@pytest.mark.parametrize("stage_ranks", [(0, 1), (0, 1, 2, 3), (0, 1, 1, 0), (0, 1, 2, 0, 1, 2)])
def test_balance_is_the_best_possible_for_equal_blocks(stage_ranks):
    chance = random.Random(0)
    for blocks in range(1, 9):
        work = [chance.randrange(5), *[10] * blocks, chance.randrange(60)]
        shares = balance(work, stage_ranks)
        assert [block for share in shares for block in share] == list(range(blocks))
        cuts = combinations_with_replacement(range(blocks + 1), len(stage_ranks) - 1)
        every_way = ([range(*ends) for ends in pairwise([0, *each, blocks])] for each in cuts)
        assert busiest(work, stage_ranks, shares) == min(busiest(work, stage_ranks, way) for way in every_way)


def test_distilgpt2s_head_counts_for_five_of_its_blocks():
    with torch.device("meta"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    plan = Plan(blocks="transformer.h")
    # With all six blocks, a rank could not hold two microbatches in 1F1B's memory.
    assert [sum(map(len, share.blocks)) for share in preview(model, plan, 2, "auto", 4)] == [1, 5]
    ends, middle = preview(model, plan, 2, "zb-v", 4)
    assert [len(blocks) for blocks in ends.blocks + middle.blocks] == [0, 0, 3, 3]
    assert {name.split(".")[1] for name in ends.parameters} == {"wte", "wpe", "ln_f"}


def last_share(model):
    return len(preview(model, language_plan(model), 2, "1f1b", 2, kinds=HF_LAYERS)[1].blocks[0])


def test_a_token_costs_only_the_experts_that_it_reaches():
    sizes = dict(hidden_size=64, intermediate_size=64, num_hidden_layers=8, vocab_size=2000, num_local_experts=32)
    heads = dict(num_attention_heads=4, num_key_value_heads=4)
    with torch.device("meta"):
        routed, dense = (
            transformers.MixtralForCausalLM(transformers.MixtralConfig(**sizes, **heads, num_experts_per_tok=chosen))
            for chosen in (1, 32)
        )
    assert (last_share(routed), last_share(dense)) == (2, 4)


def test_a_frozen_start_costs_only_its_forward():
    model = stack(12)
    model[:9].requires_grad_(False)
    assert preview(model, Plan(), 2, "1f1b", 2)[0].blocks == [range(9)]


def test_preview_counts_live_microbatches():
    shares = preview(stack(), Plan(), 4, "1f1b", 8)
    assert [(share.live_microbatches, share.live_heads) for share in shares] == [(4, 0), (3, 0), (2, 0), (1, 1)]
    assert [share.live_microbatches for share in preview(stack(), Plan(), 2, "gpipe", 8)] == [8, 8]
    assert preview(stack(), Plan(), 2, "zb-h1", 8, w_memory=10)[1].live_microbatches == 20
    assert preview(nn.Linear(2, 2), Plan(), 1, "auto", 8)[0].parameters == ["weight", "bias"]


@pytest.mark.parametrize(
    ("plan", "options", "message"),
    [
        (Plan(), {"schedule": "zbv"}, "no schedule 'zbv'. Use auto, gpipe"),
        (Plan(), {"schedule": named("1f1b", 3, 1)}, "for 3 ranks and 1 microbatches, but the run has pp=2"),
        (Plan(), {"schedule": "1f1b", "memory_limit": 2}, "memory limit guides the search"),
        (Plan(), {"memory_limit": 0.5}, "Raise the limit"),
        (Plan(blocks="0.0"), {}, "must name a ModuleList"),
        (Plan(blocks="0", pp={"2": "middle"}), {}, "Use one of first, last"),
        (Plan(blocks="0", pp={"embedding": "first"}), {}, "names 'embedding'"),
    ],
)
def test_bad_requests_are_explained(plan, options, message):
    with pytest.raises(InputError, match=message):
        preview(stack(), plan, 2, **options)


def test_too_few_blocks_or_none_are_refused():
    with pytest.raises(UnsupportedError, match=r"pp=4 cannot split Sequential: its 2 blocks .* Use pp of 2 or less"):
        preview(stack(2), Plan(), 4)
    with pytest.raises(UnsupportedError, match="no list of blocks was found in Linear"):
        preview(nn.Linear(2, 2), Plan(), 2)


def test_blocks_are_found_under_wrappers():
    assert find_blocks(tiny_model("gpt2")) == "transformer.h"
    assert find_blocks(stack()) == ""
    assert find_blocks(nn.Linear(2, 2)) is None
    wrapped = peft.get_peft_model(tiny_model(), peft.LoraConfig(task_type="CAUSAL_LM"))
    assert find_blocks(wrapped) == "base_model.model.model.layers"


def test_places_follow_the_forward_and_not_the_order_of_registration():
    with torch.device("meta"):
        model = transformers.OPTForCausalLM(transformers.OPTConfig(num_hidden_layers=2, word_embed_proj_dim=64))
    places = {name.rpartition(".")[2]: place for name, place in find_places(model, find_blocks(model)).items()}
    first, last = ["embed_tokens", "embed_positions", "project_in"], ["project_out", "final_layer_norm", "lm_head"]
    assert places == dict.fromkeys(first, "first") | dict.fromkeys(last, "last")
