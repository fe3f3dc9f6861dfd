"""A bf16 step with fp32 master weights on one rank: plain PyTorch's, and ours."""

import torch

from benchmarks.contenders import Contender, parallelized, plain_loop
from benchmarks.workloads import ADAMW


def autocast(workload):
    model = workload.new_model()
    model.forward = torch.autocast(workload.device, torch.bfloat16)(model.forward)
    return plain_loop(model, ADAMW(model.parameters()))


CONTENDERS = {
    "one-bf16": Contender(autocast, ranks=1),
    "trainer-one-bf16": parallelized({"dp": 1}, ranks=1, precision="bf16"),
}
