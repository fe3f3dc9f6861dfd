"""The groups that training uses, each named for its role. Only `ROLE_AXES` knows which axes of a layout make one."""

from math import prod
from typing import NamedTuple

from rankwise.distributed.group import Group
from rankwise.errors import InputError
from rankwise.layout import Layout

AXES = ("tp", "cp", "ep", "dp", "pp")

ROLE_AXES = {
    "data": ("ep", "dp"),
    "gradient": ("cp", "ep", "dp"),
    "expert_gradient": ("cp", "dp"),
    "same_batch": ("tp", "cp", "pp"),
    "tensor": ("tp",),
    "expert": ("ep",),
    "context": ("cp",),
    "pipeline": ("pp",),
}


class Roles(NamedTuple):
    """This rank's group for each role: the ranks that differ from it only along that role's axes.

    Attributes:
        data: take different rows of the global batch, so token counts and losses add up over them.
        gradient: hold the same parameters. ZeRO shards over them, and by default they reduce every gradient.
        expert_gradient: hold the same experts, and take the place of `gradient` for those.
        same_batch: must be given the same rows.
        tensor: hold the parts of one layer.
        expert: hold different experts of one layer, and exchange tokens.
        context: compute on different parts of the same rows. Each has the whole loss, and counts 1 / cp of it.
        pipeline: hold the stages of one model.
        world: all ranks.
    """

    data: Group
    gradient: Group
    expert_gradient: Group
    same_batch: Group
    tensor: Group
    expert: Group
    context: Group
    pipeline: Group
    world: Group

    @property
    def is_first_of_output(self) -> bool:
        """Whether this is the first of the tp and cp peers, which all get the same output from the model."""
        return self.tensor.rank == self.context.rank == 0

    @property
    def wait_seconds(self) -> float:
        return sum(group.wait_seconds for group in self)


def axis_sizes(layout: Layout) -> dict[str, int]:
    """The size of each of `AXES`, 1 where the layout leaves it out."""
    sizes = {name: layout.size(name) if name in layout else 1 for name in AXES}
    if prod(sizes.values()) != layout.world_size:
        raise InputError(
            f"Training needs a layout whose ranks are divided among {', '.join(AXES[:-1])} and {AXES[-1]} alone, "
            f"not {layout.spec()}. Use, for example, Layout(tp=2, dp=-1)."
        )
    return sizes


def role_ranks(layout: Layout, role: str) -> list[list[int]]:
    """The world ranks of each of the groups that have this role."""
    others = [
        layout.node(name) for name, size in axis_sizes(layout).items() if size > 1 and name not in ROLE_AXES[role]
    ]
    groups: dict[tuple[int, ...], list[int]] = {}
    for rank in range(layout.world_size):
        groups.setdefault(tuple(node.coordinate(rank) for node in others), []).append(rank)
    return list(groups.values())
