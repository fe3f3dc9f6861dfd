"""Your own training loop, with the weights, gradients and optimizer state divided among the ranks (ZeRO-3).

torchrun --nproc-per-node 2 examples/own_loop.py
"""

from functools import partial

import torch
from torch import nn

import rankwise as rw

mesh = rw.init(rw.Layout(data=-1), verbose=True)
module = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 1)).to(mesh.device)
model = rw.DataParallel(module, group=mesh.group("data"), zero=3)
optimizer = model.optimizer(partial(torch.optim.AdamW, lr=0.02))

torch.manual_seed(mesh.rank("data"))
for step in range(31):
    x = torch.randn(32, 16, device=mesh.device)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    model.clip_grad_norm(1.0)
    optimizer.step()
    optimizer.zero_grad()
    if mesh.rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
