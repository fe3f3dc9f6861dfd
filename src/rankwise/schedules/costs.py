"""What each pass costs in time and in activation memory."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from numbers import Real
from typing import NamedTuple

from rankwise.errors import InputError

Amount = float | Sequence[float]
_LARGEST = 1e30
# Sums of shares such as 1/3 overshoot a limit that they meet exactly, so comparisons allow this factor.
ROUNDING = 1 + 1e-10


class StageCosts(NamedTuple):
    """Costs spelt out for each stage. `memory` is held from F until B, and `kept` from B until W."""

    forward: tuple[float, ...]
    backward: tuple[float, ...]
    weight: tuple[float, ...]
    memory: tuple[float, ...]
    kept: tuple[float, ...]
    latency: float

    def fused(self) -> "StageCosts":
        """The costs where B computes the weight gradient too, and so frees everything."""
        nothing = (0.0,) * len(self.weight)
        both = tuple(b + w for b, w in zip(self.backward, self.weight, strict=True))
        return self._replace(backward=both, weight=nothing, kept=nothing)

    def work(self, stages: Sequence[int]) -> float:
        """The time that one microbatch takes on these stages."""
        return sum(self.forward[stage] + self.backward[stage] + self.weight[stage] for stage in stages)

    def held(self, stages: Sequence[int]) -> float:
        """The memory of one microbatch once it has passed forward through these stages."""
        return sum(self.memory[stage] for stage in stages)

    def headroom(self, stages: Sequence[int]) -> float:
        """The most that a B of one of these stages adds to memory."""
        return max(0.0, *(self.kept[stage] - self.memory[stage] for stage in stages))

    def durations(self) -> dict[str, Sequence[float]]:
        return {"F": self.forward, "B": self.backward, "W": self.weight}

    def memory_changes(self) -> dict[str, Sequence[float]]:
        after_backward = [kept - held for held, kept in zip(self.memory, self.kept, strict=True)]
        return {"F": self.memory, "B": after_backward, "W": [-kept for kept in self.kept]}


@dataclass(frozen=True)
class Costs:
    """The cost of one microbatch, in any units.

    A number is the cost over all of one rank's layers: with v stages a rank, each takes 1/v of it. A sequence gives
    each stage's own cost.

    Attributes:
        forward: time of F.
        backward: time of B, the input gradient alone.
        weight: time of W.
        latency: delay on every dependency that crosses ranks. It occupies no rank.
        w_memory: memory held from B until W, as a share of `memory`. It may exceed 1.
        memory: activation memory held from F until B.
    """

    forward: Amount = 1.0
    backward: Amount = 1.0
    weight: Amount = 1.0
    latency: float = 0.0
    w_memory: Amount = 0.5
    memory: Amount = 1.0

    def __post_init__(self) -> None:
        for field in fields(self):
            amount = getattr(self, field.name)
            for value in amount if isinstance(amount, Sequence) and field.name != "latency" else [amount]:
                if not isinstance(value, Real) or not 0 <= float(value) <= _LARGEST:
                    raise InputError(f"The {field.name} cost must be a number from 0 to {_LARGEST:g}, not {value!r}.")

    def per_stage(self, ranks: int, stages: int) -> StageCosts:
        def by_stage(name: str, parts: float) -> tuple[float, ...]:
            amount = getattr(self, name)
            if not isinstance(amount, Sequence):
                return (float(amount) / parts,) * stages
            if len(amount) != stages:
                raise InputError(f"There are {len(amount)} {name} costs for {stages} stages. Give one for each stage.")
            return tuple(map(float, amount))

        forward, backward, weight, memory = (
            by_stage(name, stages / ranks) for name in ("forward", "backward", "weight", "memory")
        )
        kept = tuple(share * held for share, held in zip(by_stage("w_memory", 1), memory, strict=True))
        return StageCosts(forward, backward, weight, memory, kept, float(self.latency))

    @property
    def stages(self) -> int | None:
        """How many stages the costs describe, or None if they suit any number."""
        amounts = (getattr(self, field.name) for field in fields(self))
        return next((len(amount) for amount in amounts if isinstance(amount, Sequence)), None)


def limits_by_rank(memory_limit: Amount, ranks: int) -> list[float]:
    limits = memory_limit if isinstance(memory_limit, Sequence) else [memory_limit] * ranks
    if len(limits) != ranks or not all(isinstance(limit, Real) and float(limit) >= 0 for limit in limits):
        raise InputError(f"The memory limit must be a number, 0 or more, or one for each rank, not {memory_limit!r}.")
    return [float(limit) for limit in limits]
