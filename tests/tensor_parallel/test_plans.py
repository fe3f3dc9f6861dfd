"""Plans for modules that are not from transformers."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rankwise as rw
from rankwise import Heads, InputError, Plan, Split, UnsupportedError
from rankwise.distributed.group import Group
from rankwise.parallel.tensor import split_model
from rankwise.parallel.tensor.partition import cut_heads
from tests.models import assert_same_weights
from tests.tensor_parallel.oracle import SGD, assert_same_gradients, perturb, plain_loss, split_here, token_loss


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.n_heads, self.n_kv_heads = 4, 2
        self.qkv, self.norm, self.out = nn.Linear(12, 8 * 3), nn.LayerNorm(3), nn.Linear(12, 12)

    def forward(self, x):
        counts = [self.n_heads, self.n_kv_heads, self.n_kv_heads]
        q, k, v = self.qkv(x).unflatten(-1, (sum(counts), -1)).transpose(1, 2).split(counts, dim=1)
        mixed = F.scaled_dot_product_attention(self.norm(q), k, v, is_causal=True, enable_gqa=True)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act, self.down = nn.Linear(12, 2 * 7), nn.PReLU(), nn.Linear(7, 12)

    def forward(self, x):
        gate, up = self.up(x).chunk(2, dim=-1)
        return x + self.down(self.act(gate) * up)


def network():
    torch.manual_seed(0)
    layers = [nn.Embedding(11, 12), Attention(), Gated(), nn.Linear(12, 13), nn.Linear(13, 12), nn.Linear(12, 11)]
    layers[-1].weight = layers[0].weight
    return perturb(nn.Sequential(*layers))


PLAN = Plan(
    tp={
        "0": "embedding_rowwise",
        "*.qkv": Split("colwise", parts=("q", "kv", "kv")),
        "*.norm": "replicated_with_grad_allreduce",
        "*.out": "rowwise",
        "*.up": Split("colwise", parts=2),
        "*.act": "replicated_with_grad_allreduce",
        "*.down": "rowwise",
        "3": "colwise_gather_output",
        "4": "rowwise_split_input",
        "5": "colwise",
    },
    heads={"1": Heads(4, 2, {"n_heads": "q", "n_kv_heads": "kv"})},
    head="5",
)
IDS = torch.arange(22).view(2, 11) % 11


def without(*patterns, **added):
    return replace(PLAN, tp={key: style for key, style in PLAN.tp.items() if key not in patterns} | added)


def _match(plan):
    model = network()
    whole, targets = copy.deepcopy(model), IDS.flip(1)
    plain_loss(whole(IDS), targets).backward()
    split = split_here(model, plan)
    torch.testing.assert_close(model(IDS), whole(IDS))
    token_loss(split, lambda: model(IDS), targets).backward()
    assert_same_gradients(model, split, whole, tolerance=1e-4)
    assert model[0].weight is model[5].weight


@pytest.mark.parametrize(("world", "blocks"), [(1, None), (2, ""), (3, None)])
def test_vocabulary_11_with_fused_grouped_heads_matches(ranks, world, blocks):
    ranks.run(world, _match, replace(PLAN, blocks=blocks))


def _train(layout):
    trainer = rw.parallelize(network(), rw.init(rw.Layout(**layout)), SGD, plan=PLAN, microbatches=2)
    return trainer.step({"input_ids": IDS, "labels": IDS}).loss, trainer.full_state_dict()


@pytest.mark.parametrize(("world", "layout"), [(3, {"tp": 3}), (4, {"tp": 2, "pp": 2})])
def test_a_plan_trains_through_parallelize(ranks, world, layout):
    whole = network()
    wanted = F.cross_entropy(whole(IDS)[:, :-1].flatten(0, 1), IDS[:, 1:].flatten())
    wanted.backward()
    SGD(whole.parameters()).step()
    loss, weights = ranks.run(world, _train, layout)[0]
    assert loss == pytest.approx(wanted.item(), rel=1e-5)
    assert_same_weights(weights, whole.state_dict())


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        (Plan(), "the plan names none"),
        (without(**{"*.upp": "colwise"}), r"'\*.upp' matches nothing"),
        (without(**{"3": "diagonal"}), "split 3: its style 'diagonal'"),
        (without(**{"2": "rowwise"}), "'rowwise' is for linear layers, and this is a Gated"),
        (without("0"), "5.weight: it is tied to 0.weight"),
        (without("*.norm"), "no style for 1.norm.weight"),
        (without("*.out", "*.down"), "it is colwise, and no layer is rowwise"),
        (without(**{"*.up": Split("colwise", parts=3)}), "14 features, which are not 3 equal parts"),
        (replace(without(**{"*.qkv": "colwise"}), heads={}), "it has n_heads, but the plan omits its heads"),
        (replace(PLAN, heads={"1": Heads(3, 1)}), r"24 features, which are not 3 \+ 1 \+ 1 heads"),
        (replace(PLAN, heads={"1": Heads(4, 2, {"width": "q"})}), "no integer 'width'"),
        (replace(PLAN, head="9"), "head, '9', is not a module"),
    ],
)
def test_a_wrong_plan_is_refused_by_name(plan, message):
    with pytest.raises(InputError, match=message):
        split_model(network(), plan, Group.dry_run(0, 2))


def test_an_unplanned_weight_between_split_layers_is_refused_before_it_can_drift():
    model = network()
    split_model(model, without("*.act"), Group.dry_run(0, 2))
    with pytest.raises(UnsupportedError, match=r"2.act has weights and runs between"):
        model(IDS)


def test_so_is_a_bare_parameter_beside_them():
    model = network()
    model[2].sharpness = nn.Parameter(torch.ones(()))
    with pytest.raises(UnsupportedError, match=r"no style for 2\.sharpness"):
        split_model(model, PLAN, Group.dry_run(0, 2))
    split_model(model, without(**{"2.sharpness": "replicated_with_grad_allreduce"}), Group.dry_run(0, 2))


def test_an_output_that_is_left_split_is_refused():
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(3)))
    split_model(model, Plan(tp={"0": "colwise", "1": "rowwise", "2": "colwise"}), Group.dry_run(0, 2))
    with pytest.raises(UnsupportedError, match="Sequential returns activations that are still split"):
        model(torch.ones(4))


def _infer_through_an_encoder_layer():
    torch.manual_seed(0)
    model, features = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 3, 8)
    wanted = model(features)
    split_here(model, Plan(tp={"linear1": "colwise_gather_output", "linear2": "rowwise_split_input"}))
    with torch.no_grad():
        torch.testing.assert_close(model(features), wanted)


def test_torchs_fused_inference_does_not_bypass_split_layers(ranks):
    ranks.run(2, _infer_through_an_encoder_layer)


def test_every_query_head_is_held_once_beside_its_key_head():
    for key_value, group, size in torch.cartesian_prod(*(torch.arange(1, top) for top in (6, 5, 10))).tolist():
        query = key_value * group
        if size > query:
            continue
        split, heads = Split("colwise", ("q", "kv")), Heads(query, key_value)
        cuts = [cut_heads("", query + key_value, 0, split, heads, rank, size) for rank in range(size)]
        assert sorted(i for cut in cuts for part in cut.owned for i in range(*part)) == list(range(query + key_value))
        for queries, keys in (cut.ranges for cut in cuts):
            assert {query + head // group for head in range(*queries)} == set(range(*keys)) != set()
