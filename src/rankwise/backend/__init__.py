"""The `rankwise` backend for torch.distributed. It imports nothing here, since `import torch` loads this package."""

NAME = "rankwise"
