"""The Numba kernels of the shared-memory transport. They work on raw addresses, and know nothing of torch."""
