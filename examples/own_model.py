"""A model that is not from transformers. A `Plan` says where its blocks are, what to split, and what the loss is.

torchrun --nproc-per-node 4 examples/own_model.py
"""

from functools import partial

import torch
from torch import nn

import rankwise as rw


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


class Regressor(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Linear(16, 32)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.head = nn.Linear(32, 1)

    def forward(self, features):
        x = self.embed(features)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


plan = rw.Plan(
    blocks="blocks",
    tp={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"},
    loss=lambda output, batch: nn.functional.mse_loss(output, batch["labels"]),
)
mesh = rw.init(rw.Layout(tp=2, dp=-1, pp=2))
trainer = rw.parallelize(Regressor(), mesh, partial(torch.optim.AdamW, lr=0.003), plan=plan, microbatches=2)

generator = torch.Generator().manual_seed(trainer.data_rank)
for step in range(31):
    features = torch.randn(32, 16, generator=generator)
    result = trainer.step({"features": features, "labels": features.sum(1, keepdim=True)})
    if mesh.rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {result.loss:.4f}")
