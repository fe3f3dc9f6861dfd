"""Draws timelines to an image file, one above another on one time axis."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from rankwise.schedules.drawing import COLOURS, letters, lower_case_meaning, meanings
from rankwise.schedules.simulator import Timeline

_IDLE = "#eeeeee"
_BOUND: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 0.8}
_NARROWEST, _UNNUMBERED, _WIDEST = 10.0, 14.0, 24.0  # inches
_DIGIT = 0.075  # inches
_MAX_LABELS = 2500
_MAX_VECTORS = 20_000


def render(timelines: Sequence[Timeline], path: Path) -> None:
    """Write the picture, in the format that the path's suffix names."""
    horizon = max(timeline.makespan for timeline in timelines) or 1.0
    shortest = min((s.end - s.start for t in timelines for s in t.spans[0] if s.end > s.start), default=horizon)
    label = _DIGIT * (1 + len(str(timelines[0].schedule.microbatches - 1)))
    wanted = label * horizon / shortest + 1
    height = min(0.26 * len(timelines[0].spans), 8.0) + 0.5
    actions = sum(len(timeline.schedule.order) for timeline in timelines)
    numbered = actions <= _MAX_LABELS and wanted <= _WIDEST
    width = max(wanted, _NARROWEST) if numbered else _UNNUMBERED
    figure = Figure(figsize=(width, height * len(timelines) + 0.7), layout="constrained")
    panels = figure.subplots(len(timelines), sharex=True, squeeze=False)[:, 0]
    for axes, timeline in zip(panels, timelines, strict=True):
        _draw_actions(axes, timeline, numbered, dense=actions > _MAX_VECTORS)
        _annotate(axes, timeline)
    panels[-1].ticklabel_format(axis="x", scilimits=(-4, 9))
    panels[-1].set(xlim=(0, horizon), xlabel="time")
    figure.legend(handles=_legend(timelines), loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=130)


def _draw_actions(axes: Axes, timeline: Timeline, numbered: bool, dense: bool) -> None:
    names = letters(timeline.schedule)
    boxes, fills = [], []
    for rank, row in enumerate(timeline.spans):
        top, bottom = rank - 0.46, rank + 0.46
        for action, start, end, _ in row:
            letter = names[action.kind, action.stage]
            boxes.append([(start, top), (start, bottom), (end, bottom), (end, top)])
            fills.append(COLOURS[letter])
            if numbered and end > start:
                ink = "white" if letter.isupper() else "black"
                middle = (start + end) / 2
                axes.text(
                    middle, rank, str(action.microbatch), ha="center", va="center", size=7, c=ink, in_layout=False
                )
    axes.axvspan(0, timeline.makespan, color=_IDLE, linewidth=0, zorder=0)
    outline = 0.5 if numbered else 0
    axes.add_collection(
        PolyCollection(boxes, facecolors=fills, edgecolors="white", linewidths=outline, rasterized=dense)
    )


def _annotate(axes: Axes, timeline: Timeline) -> None:
    figures = f"step {timeline.makespan:.9g}, bubble {timeline.bubble_rate:.1%}, peak memory {timeline.peak_memory:.4g}"
    note = "" if timeline.schedule.splits_backward else " (B includes W)"
    axes.set_title(f"{timeline.schedule.name}{note}: {figures}", loc="left", size=10, parse_math=False)
    axes.axvline(timeline.lower_bound, **_BOUND)
    axes.set(ylim=(len(timeline.spans) - 0.5, -0.5), ylabel="rank")
    axes.yaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.spines[:].set_visible(False)


def _legend(timelines: Sequence[Timeline]) -> list[Artist]:
    schedules = [timeline.schedule for timeline in timelines]
    kinds = max(map(meanings, schedules), key=len)
    keys = [Patch(color=COLOURS[letter], label=f"{letter} {meaning}") for letter, meaning in kinds.items()]
    if light := next(filter(None, map(lower_case_meaning, schedules)), None):
        keys.append(Patch(color=COLOURS["f"], label=f"light: {light}"))
    return [*keys, Patch(color=_IDLE, label="idle"), Line2D([], [], label="lower bound", **_BOUND)]
