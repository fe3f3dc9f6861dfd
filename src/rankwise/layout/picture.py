"""A picture of a layout: for each node, a grid of the ranks with a row for each host, coloured by group."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rankwise.layout.node import Hosts, Node
from rankwise.layout.text import crossing_text
from rankwise.layout.tree import Layout

_CELL_INCHES = 0.42
_PAGE_INCHES = 14
# Past these, cells are too small for their numbers.
_MAX_ROWS, _MAX_COLUMNS = 32, 32
_COLUMNS_WITHOUT_HOSTS = 16
_GOLDEN_RATIO = 0.618034


def draw(layout: Layout, hosts: Hosts | None, path: Path) -> None:
    grid = _grid(hosts or Hosts.evenly(layout.world_size, _COLUMNS_WITHOUT_HOSTS))
    nodes = [layout.node(name) for name in layout.names]
    width = max(3.0, 1 + _CELL_INCHES * min(grid.shape[1], _MAX_COLUMNS))
    height = 0.8 + _CELL_INCHES * min(grid.shape[0], _MAX_ROWS)
    columns = max(1, min(len(nodes), int(_PAGE_INCHES // width)))
    rows = -(-len(nodes) // columns)
    figure = Figure(figsize=(width * columns, height * rows + 0.6), layout="constrained")
    figure.suptitle(f"{layout.spec()}\nRanks of one colour form a group", fontsize=11, wrap=True)
    for position, node in enumerate(nodes, start=1):
        _draw_node(figure.add_subplot(rows, columns, position), node, grid, hosts)
    figure.savefig(path, dpi=130)


def _grid(hosts: Hosts) -> np.ndarray:
    """World ranks by host and position there, with -1 where a host has fewer than the others."""
    grid = np.full((len(hosts.ranks), max(map(len, hosts.ranks.values()))), -1)
    for row, ranks in enumerate(hosts.ranks.values()):
        grid[row, : len(ranks)] = ranks
    return grid


def _draw_node(axes: Axes, node: Node, grid: np.ndarray, hosts: Hosts | None) -> None:
    axes.imshow(_colours(node, grid), aspect="auto", interpolation="nearest")
    where = f"\n{crossing_text(node, hosts)}" if hosts else ""
    axes.set_title(f"{node.name}: groups of {node.size}{where}", fontsize=10)
    axes.set_xticks([])
    axes.set_yticks([])
    axes.tick_params(length=0, which="both")
    axes.set_frame_on(False)
    if hosts:
        axes.yaxis.set_major_locator(MaxNLocator(_MAX_ROWS, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_formatter("host {x:.0f}")
    if grid.shape[0] <= _MAX_ROWS and grid.shape[1] <= _MAX_COLUMNS:
        axes.hlines(np.arange(grid.shape[0] - 1) + 0.5, -0.5, grid.shape[1] - 0.5, color="white", linewidth=4)
        axes.vlines(np.arange(grid.shape[1] - 1) + 0.5, -0.5, grid.shape[0] - 0.5, color="white", linewidth=1)
        for row, column in np.argwhere(grid >= 0):
            axes.text(column, row, str(grid[row, column]), ha="center", va="center", fontsize=9)


def _colours(node: Node, grid: np.ndarray) -> np.ndarray:
    """Golden-ratio steps of hue keep neighbouring groups far apart, however many there are."""
    group = np.vectorize(node.group_number)(grid)
    hue = (0.58 + group * _GOLDEN_RATIO) % 1
    saturation = np.where(grid < 0, 0, 0.55 - 0.15 * (group // 4 % 3))
    value = np.where(grid < 0, 1, 0.97 - 0.12 * (group // 12 % 2))
    return hsv_to_rgb(np.stack([hue, saturation, value], axis=-1))
