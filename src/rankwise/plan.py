"""How to split a model: where its blocks and head are, and which layers tensor parallelism cuts. Pure data."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise.errors import InputError


@dataclass(frozen=True)
class Split:
    """A tensor-parallel style with details. Where it has none, the style's name alone will do."""

    style: str
    parts: tuple[Literal["q", "kv"], ...] | int = 1
    """What is fused side by side in the split dimension: so many equal parts, or query and key/value parts."""
    unit: int = 1
    """How many neighbouring features stay together, outside a module that has `Heads`."""
    dim: int = 0
    """The dimension to cut, where the pattern names a parameter and not a layer."""


@dataclass(frozen=True)
class Heads:
    """The heads of an attention module, whose layers are then cut only between heads."""

    query: int
    key_value: int
    attributes: Mapping[str, Literal["q", "kv", "group"]] = field(default_factory=dict)
    """The module's integers, such as "n_heads" or "config.n_heads", that shrink with its query heads, its key/value
    heads, or the ratio of the two."""

    def __post_init__(self) -> None:
        if not 0 < self.key_value <= self.query or self.query % self.key_value:
            raise InputError(
                f"{self.query} query heads cannot share {self.key_value} key/value heads: "
                "the first must be a positive multiple of the second."
            )


@dataclass(frozen=True)
class Plan:
    """How to split a model. Patterns are dotted names in which `*` stands for one component."""

    blocks: str | None = None
    """The list of blocks that pipelines and ZeRO-3 cut between; "" if the model is an `nn.Sequential`."""
    tp: Mapping[str, str | Split] = field(default_factory=dict)
    """The tensor-parallel style of each layer or parameter. Whatever is not named is replicated."""
    heads: Mapping[str, Heads] = field(default_factory=dict)
    """The heads of each attention module that `tp` splits."""
    pp: Mapping[str, str] = field(default_factory=dict)
    """Which pipeline stage holds a module or parameter outside the blocks: "first", "last", "both" or "every"."""
    collected: Callable[[], Any] | None = None
    """Returns a list or dict that the blocks fill without being passed it, which a pipeline then carries along."""
    head: str | None = None
    """The layer that makes the logits, so that the loss can be fused with it."""
    loss: Callable[[Any, Any], Any] | None = None
    """`loss(output, microbatch)`, a mean. The default is the model's own loss, or else next-token cross-entropy."""
    auxiliary_loss: Callable[[Any], Any] | None = None
    """`auxiliary_loss(output)`, a mean that is added to the default loss, such as a router's balancing term."""
    count: Callable[[Any], Any] | None = None
    """`count(microbatch)`: how many things the loss is a mean over. A `loss` without it is a mean over rows."""
