import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

from rankwise import Plan
from tests.models import batches, tiny_model
from tests.tensor_parallel.oracle import replicas_after_training, shifted, split_here, token_loss

CPU = torch.device("cpu")
DROPOUT = dict(resid_pdrop=0.2, embd_pdrop=0.2, attn_pdrop=0.2)


def _masks():
    model = nn.Sequential(nn.Linear(64, 128), nn.Dropout(), nn.Linear(128, 64), nn.Dropout())
    split = split_here(model, Plan(tp={"0": "colwise", "2": "rowwise"}))
    torch.manual_seed(dist.get_rank())
    split.share_random_state(CPU)
    masks = []
    for dropout in (model[1], model[3]):
        dropout.register_forward_hook(lambda _module, _inputs, output: masks.append((output == 0).tolist()))
    for _ in range(2):
        model(torch.ones(2, 64))
    return masks


def test_dropout_is_independent_on_split_activations_and_equal_on_replicated_ones(ranks):
    first, second = ranks.run(2, _masks)
    assert first[1::2] == second[1::2]
    assert first[0] != second[0] and first[2] != second[2]
    assert first[0] != first[2] and first[1] != first[3]


def _gpt2():
    return tiny_model("gpt2", layers=1, seed=dist.get_rank(), **DROPOUT)


def _qwen3_with_one_key_head():
    return tiny_model("qwen3", layers=1, seed=dist.get_rank(), num_key_value_heads=1, attention_dropout=0.2)


@pytest.mark.parametrize("build", [_gpt2, _qwen3_with_one_key_head])
def test_replicated_weights_never_drift(ranks, build):
    torch.testing.assert_close(*ranks.run(2, replicas_after_training, build), rtol=0, atol=0)


def _compare_with_checkpointing(use_reentrant):
    plain, ids = tiny_model("gpt2", layers=2, **DROPOUT), batches(1)[0]["input_ids"]
    checkpointed = copy.deepcopy(plain)
    checkpointed.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    results = []
    for model in (plain, checkpointed):
        split = split_here(model)
        torch.manual_seed(0)
        for _ in range(2):
            token_loss(split, partial(model, ids, use_cache=False), shifted(ids)).backward()
        results.append([torch.get_rng_state(), *(weight.grad for weight in model.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_activation_checkpointing_repeats_the_same_masks(ranks, use_reentrant):
    ranks.run(2, _compare_with_checkpointing, use_reentrant)
