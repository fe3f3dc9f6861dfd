"""CUDA tensors: NCCL between GPUs, and CUDA IPC on a shared GPU or for copies. Headers travel on the host."""
