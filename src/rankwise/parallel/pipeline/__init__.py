"""Pipeline parallelism for unmodified models. Read `pipeline`, then `executor`, then `replay`."""

from rankwise.parallel.pipeline.arrangement import RankShare, preview
from rankwise.parallel.pipeline.pipeline import Pipeline
from rankwise.parallel.pipeline.timing import Report

__all__ = ["Pipeline", "RankShare", "Report", "preview"]
