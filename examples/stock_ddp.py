"""An ordinary DistributedDataParallel script. Only the backend's name has changed.

torchrun --nproc-per-node 2 examples/stock_ddp.py
"""

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("rankwise")
model = nn.parallel.DistributedDataParallel(nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

torch.manual_seed(dist.get_rank())
for step in range(31):
    x = torch.randn(32, 16)
    loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 10 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
dist.destroy_process_group()
