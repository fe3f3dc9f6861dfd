"""Operators and their kernels. Kept empty: the schedule search uses `jit`, and must not import torch."""
