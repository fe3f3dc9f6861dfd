"""Models that are not from transformers, and schedules that are not ours, through `parallelize`."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import rankwise as rw
from tests.models import VOCABULARY, batches
from tests.pipeline.harness import assert_trains_alike


def next_token_loss(model, batch):
    return functional.cross_entropy(model(batch["input_ids"])[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())


def tied_sequential():
    torch.manual_seed(0)
    embedding, head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY)
    embedding.weight = head.weight
    blocks = [nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True) for _ in range(3)]
    return nn.Sequential(embedding, *blocks, nn.LayerNorm(8), head)


def sequential(kind):
    assert_trains_alike(tied_sequential(), batches(2), next_token_loss, schedule=kind, microbatches=3)


@pytest.mark.parametrize("kind", ["auto", "zb-h2"])
def test_a_sequential_with_a_tie_needs_no_plan(ranks, kind):
    ranks.run(2, sequential, kind)


class HeadlessModel(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(VOCABULARY, 8)
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(6))

    def forward(self, ids):
        hidden = self.embedding(ids)
        for layer in self.layers:
            hidden = layer(hidden).tanh()
        return hidden @ self.embedding.weight.T


def planned_with_own_schedule():
    # Rank 1 has stages 0 and 2, and the two ranks take the microbatches in different orders.
    spelt = ["F11 F10 B10 B11 W11 W10", "F00 F01 F20 F21 B21 B20 W20 B01 B00 W00 W21 W01"]
    own = rw.Schedule([[(word[0], int(word[1]), int(word[2])) for word in row.split()] for row in spelt])
    plan = rw.Plan(blocks="layers", pp={"embedding": "both"})
    for schedule, ties in ((own, {}), ("zb-h1", {"embedding.weight": (0, 1)})):
        options = dict(plan=plan, schedule=schedule, microbatches=2)
        assert assert_trains_alike(HeadlessModel(), batches(2), next_token_loss, **options).pipeline.ties == ties


def test_a_plan_places_a_weight_on_both_ends_under_a_users_own_schedule(ranks):
    ranks.run(2, planned_with_own_schedule)
