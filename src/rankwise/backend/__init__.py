"""The `rankwise` backend for torch.distributed. Kept empty: `import torch` loads this package."""
