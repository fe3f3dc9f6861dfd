"""Pipeline parallelism for unmodified models. Read `pipeline`, then `executor`, then `replay`."""

from rankwise.parallel.pipeline.partition import RankPartition, preview
from rankwise.parallel.pipeline.pipeline import Pipeline
from rankwise.parallel.pipeline.profiling import Report

__all__ = ["Pipeline", "RankPartition", "Report", "preview"]
