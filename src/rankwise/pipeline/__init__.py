"""Pipeline parallelism for unmodified models. Read `pipeline`, then `executor`, then `replay`."""

from rankwise.pipeline.arrangement import RankShare, preview
from rankwise.pipeline.pipeline import Pipeline
from rankwise.pipeline.timing import Report

__all__ = ["Pipeline", "RankShare", "Report", "preview"]
