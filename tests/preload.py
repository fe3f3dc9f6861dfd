"""What the fork server loads once, so that no rank has to."""

from contextlib import suppress

import torch
import torch._dynamo

import rankwise.hf.tensor_plan
import rankwise.train.parallelize  # noqa: F401
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.ops.attention import cpu
from rankwise.ops.gemm import load_gemm
from rankwise.ops.rowwise import load_rowwise

with suppress(OSError):  # on this machine the backend falls back to Gloo
    load_kernels()
    load_gemm()
    load_rowwise()
    if variant := cpu.choose_variant(torch.float32, False):
        cpu.load_kernel(variant, False)
        cpu.load_kernel(variant, True)
