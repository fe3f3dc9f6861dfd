"""The plain torchrun script that `startup.py` compares with: MODEL TEXT_FILE BATCH SEQ. It takes one step."""

import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer

name, text, batch, seq = sys.argv[1], Path(sys.argv[2]).read_text(encoding="utf-8"), *map(int, sys.argv[3:])
dist.init_process_group("gloo")
ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"])
ids = ids[: batch * seq].view(batch, seq).chunk(dist.get_world_size())[dist.get_rank()]
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

began = time.perf_counter()
model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
optimizer.step()
if dist.get_rank() == 0:
    print(json.dumps({"step": 1, "seconds": time.perf_counter() - began}), flush=True)
dist.barrier()
dist.destroy_process_group()
