"""The unit of pipeline work, what it waits for, and how much of it a schedule may hold."""

from typing import NamedTuple

from rankwise.errors import InputError

MAX_STAGES = 1024
MAX_FORWARDS = 2**18


class Action(NamedTuple):
    """One pass of one microbatch through one stage: "F" forward, "B" input gradient or "W" weight gradient."""

    kind: str
    stage: int
    microbatch: int

    def __str__(self) -> str:
        return f"{self.kind}(stage {self.stage}, microbatch {self.microbatch})"


def prerequisite(action: Action, stages: int) -> tuple[str, int, int] | None:
    """The one action whose result this one needs, as a plain tuple, which equals the Action and is quicker to make."""
    kind, stage, microbatch = action
    if kind == "F":
        return ("F", stage - 1, microbatch) if stage else None
    if kind == "W":
        return ("B", stage, microbatch)
    return ("B", stage + 1, microbatch) if stage + 1 < stages else ("F", stage, microbatch)


def check_size(ranks: int, microbatches: int, stages_per_rank: int = 1) -> None:
    """Refuse counts that are not positive whole numbers, or that would take minutes and gigabytes to schedule."""
    for name, count in (("ranks", ranks), ("microbatches", microbatches), ("stages per rank", stages_per_rank)):
        if not isinstance(count, int) or count < 1:
            raise InputError(f"The number of {name} must be a whole number, 1 or more, not {count!r}.")
    stages = ranks * stages_per_rank
    if stages > MAX_STAGES or stages * microbatches > MAX_FORWARDS:
        raise InputError(
            f"{stages} stages with {microbatches} microbatches is too large: a schedule has at most {MAX_STAGES} "
            f"stages, and stages x microbatches is at most {MAX_FORWARDS}. Use fewer of either."
        )
