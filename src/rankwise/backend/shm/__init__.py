"""The shared-memory transport: its files, its layout, and the Python around the kernels."""
