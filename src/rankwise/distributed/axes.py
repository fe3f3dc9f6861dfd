"""Where this rank sits along tp, dp and pp, each of which a layout may leave out."""

from typing import NamedTuple, Self

import torch.distributed as dist

from rankwise.distributed.mesh import Mesh
from rankwise.errors import InputError
from rankwise.layout import Layout


class Axis(NamedTuple):
    group: dist.ProcessGroup | None
    """None where the size is 1."""
    rank: int
    size: int


class Axes(NamedTuple):
    tp: Axis
    dp: Axis
    pp: Axis

    @classmethod
    def of(cls, mesh: Mesh) -> Self:
        return cls(
            *(
                Axis(mesh.group(name), mesh.rank(name), size) if size > 1 else Axis(None, 0, 1)
                for name, size in axis_sizes(mesh.layout).items()
            )
        )


def axis_sizes(layout: Layout) -> dict[str, int]:
    sizes = {name: layout.size(name) if name in layout else 1 for name in Axes._fields}
    if sizes["tp"] * sizes["dp"] * sizes["pp"] != layout.world_size:
        raise InputError(
            f"Training needs a layout whose ranks are divided among tp, dp and pp alone, not {layout.spec()}. "
            "Use, for example, Layout(tp=2, dp=-1)."
        )
    return sizes
