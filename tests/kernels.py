"""Imported by the fork server, so that a new rank starts with the backend's kernels loaded."""

from contextlib import suppress

from rankwise.backend.kernels.compiled import load_kernels

with suppress(OSError):  # on this machine the backend falls back to Gloo
    load_kernels()
