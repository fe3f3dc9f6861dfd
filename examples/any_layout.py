"""An unmodified transformers model under tensor, pipeline and data parallelism at once. Run it again to resume.

torchrun --nproc-per-node 4 examples/any_layout.py
"""

from functools import partial
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rankwise as rw

mesh = rw.init(rw.Layout(tp=2, dp=-1, pp=2), verbose=True)
sizes = dict(vocab_size=100, hidden_size=64, intermediate_size=128, num_hidden_layers=4, num_attention_heads=4)
model = LlamaForCausalLM(LlamaConfig(**sizes))
trainer = rw.parallelize(model, mesh, partial(torch.optim.AdamW, lr=0.01), zero=1, microbatches=4, clip=1.0)


def counting(step):
    """This rank's share of a batch. Ranks with the same `data_rank` must get the same one."""
    generator = torch.Generator().manual_seed(step * trainer.data_size + trainer.data_rank)
    ids = (torch.randint(100, (8, 1), generator=generator) + torch.arange(16)) % 100
    return {"input_ids": ids, "labels": ids}


checkpoints = Path("runs/any_layout/checkpoints")
if checkpoints.exists():
    trainer.load(checkpoints)
trainer.verify(counting(0))
for _ in range(10):
    result = trainer.step(counting(trainer.steps))
    if mesh.rank() == 0:
        print(f"step {trainer.steps}: loss {result.loss:.4f}")
trainer.save(checkpoints)
trainer.export("runs/any_layout/model")
