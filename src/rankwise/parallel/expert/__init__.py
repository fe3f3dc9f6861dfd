"""Expert parallelism: each rank holds some whole experts, and tokens travel to them by all-to-all."""

from rankwise.parallel.expert.split import ExpertLayer, Stacking, split_experts

__all__ = ["ExpertLayer", "Stacking", "split_experts"]
