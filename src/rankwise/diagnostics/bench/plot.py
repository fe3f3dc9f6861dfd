"""The results as a picture: time and bus bandwidth by size, or the matrix of links."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from rankwise.diagnostics.bench.run import Results, Row
from rankwise.diagnostics.bench.tables import links
from rankwise.diagnostics.names import size_name


def draw(results: Results, path: Path, pairs: bool) -> None:
    (_matrices(results) if pairs else _curves(results)).savefig(path, dpi=120)


def _curves(results: Results) -> Figure:
    panels: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for rows in results.cases:
        for row in rows:
            panels[" ".join(filter(None, (rows[0].collective, rows[0].dtype, rows[0].op)))][row.contender].append(row)
    colours = list(dict.fromkeys(row.contender for rows in results.cases for row in rows))
    figure = Figure(figsize=(11, 3.8 * len(panels)), layout="constrained")
    for (time, speed), (title, series) in zip(
        figure.subplots(len(panels), 2, squeeze=False), panels.items(), strict=True
    ):
        for name, rows in series.items():
            sizes, colour = [max(row.size, 1) for row in rows], f"C{colours.index(name)}"
            time.plot(sizes, [row.mean_us for row in rows], "o-", color=colour, label=name)
            speed.plot(sizes, [row.busbw for row in rows], "o-", color=colour)
        time.set(title=f"{title}, {len(results.hosts)} ranks", ylabel="mean time (µs)", yscale="log")
        speed.set(ylabel="bus bandwidth (GB/s)", ylim=(0, None))
        time.legend()
        for axes in (time, speed):
            axes.set_xscale("log", base=2)
            axes.set_xlabel("size")
            axes.xaxis.set_major_formatter(FuncFormatter(lambda size, _: size_name(size)))
            axes.grid(alpha=0.3)
    return figure


def _matrices(results: Results) -> Figure:
    rows, side = results.cases[0], min(24, 3.5 + 0.45 * len(results.hosts))
    figure = Figure(figsize=(side * len(rows), side), layout="constrained")
    for axes, row in zip(figure.subplots(1, len(rows), squeeze=False)[0], rows, strict=True):
        _matrix(axes, results, row)
    return figure


def _matrix(axes: Axes, results: Results, row: Row) -> None:
    ranks = range(len(results.hosts))
    speeds = np.full((len(ranks), len(ranks)), np.nan)
    for link in links(results, row.contender):
        speeds[link.sender, link.receiver] = link.bandwidth
        colour, weight = ("red", "bold") if link.slow else ("black", "normal")
        axes.text(
            link.receiver, link.sender, f"{link.bandwidth:.2f}", ha="center", va="center", c=colour, weight=weight
        )
    axes.imshow(speeds, cmap="Blues", vmin=0, vmax=1.8 * np.nanmax(speeds))
    title = f"{row.contender}: GB/s at {size_name(row.size)}, slow links in red"
    axes.set(title=title, xlabel="receiver", ylabel="sender", xticks=ranks, yticks=ranks)
