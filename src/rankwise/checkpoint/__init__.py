"""Checkpoints that any layout can resume. docs/checkpoints.md gives the format."""
