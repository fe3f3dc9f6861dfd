"""Accelerate wraps CPU models in DDP even when given an FSDP plugin, so this script shards the model itself."""

import torch
from accelerate import Accelerator
from shared import MODEL, report, token_rows
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

accelerator = Accelerator(cpu=True)
model = AutoModelForCausalLM.from_pretrained(MODEL)
mesh = init_device_mesh("cpu", (accelerator.num_processes,))
for module in (*model.model.layers, model):
    fully_shard(module, mesh=mesh)
loader = torch.utils.data.DataLoader(token_rows(), batch_size=2, num_workers=1)
optimizer, loader = accelerator.prepare(torch.optim.SGD(model.parameters(), lr=0.1), loader)
losses = []
for ids in loader:
    loss = model(input_ids=ids, labels=ids).loss
    accelerator.backward(loss)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(accelerator.gather(loss.detach()).mean().item())
report(losses, model)
