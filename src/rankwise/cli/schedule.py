"""`rankwise schedule`: simulate, draw and compare pipeline schedules."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rankwise.cli.outputs import check_outputs
from rankwise.errors import InputError
from rankwise.schedules import KINDS, Costs, Schedule, Timeline, named, search, simulate
from rankwise.schedules.drawing import draw
from rankwise.tables import counted, format_table

_RANKS_LISTED = 16
_NAMES = (*KINDS, "auto")


def schedule(
    *kind: str,
    ranks: int | None = None,
    microbatches: int | None = None,
    costs: str = "1,1,1",
    latency: float = 0.0,
    w_memory: float = 0.5,
    memory_limit: float | None = None,
    stages_per_rank: int | None = None,
    plot: Path | None = None,
    json: Path | None = None,
) -> None:
    """Draw a pipeline schedule with its step time, bubble and memory, or compare several. Starts no processes.

    For example: rankwise schedule 1f1b zb-v auto --ranks 4 --costs 1,1,0.7

    F is a forward pass, B computes the input gradients, and W computes the weight gradients.

    Args:
        kind: Any of gpipe, 1f1b, interleaved, zb-h1, zb-h2, zb-v, v-half, auto and JSON files; all if left out.
        ranks: Pipeline ranks; 4 if left out.
        microbatches: Microbatches in a step; twice the ranks if left out.
        costs: The times F,B,W of one microbatch over all of a rank's layers, in any unit.
        latency: Delay between ranks, in the unit of the costs.
        w_memory: The share of a microbatch's activations that stays in memory between its B and its W.
        memory_limit: The limit on a rank's activations, in microbatches. If left out, auto uses 1F1B's peak.
        stages_per_rank: By default the schedule's own. In a comparison, it applies only to interleaved and auto.
        plot: Write a picture to this .png, .svg, .pdf or .jpg file.
        json: Write the last schedule to this file, which this command and train --schedule can read.
    """
    pass_costs = Costs(*_parse_costs(costs), latency=latency, w_memory=w_memory)
    check_outputs(json, plot)
    words = [word.lower() if word.lower() in _NAMES else word for word in kind or _NAMES]
    files = {word: _load(word) for word in words if word not in _NAMES}
    sizes = _sizes(files, ranks, microbatches, stages_per_rank if len(words) == 1 else None)

    def build(word: str) -> Schedule:
        if word == "auto":
            return search(*sizes, pass_costs, memory_limit, stages_per_rank)
        # A comparison shows the others in their usual form.
        return files.get(word) or named(
            word, *sizes, stages_per_rank if len(words) == 1 or word == "interleaved" else None
        )

    timelines = [simulate(build(word), pass_costs) for word in words]
    if len(timelines) == 1:
        _check_memory(timelines[0], memory_limit)
        _print_timeline(timelines[0])
    else:
        _print_comparison(timelines, memory_limit, searched="auto" in words)
    if json:
        json.write_text(_to_json(timelines[-1]), encoding="utf-8")
    if plot:
        from rankwise.schedules.picture import render  # Matplotlib takes longer to load than all the rest

        render(timelines, plot)
    for path in filter(None, (json, plot)):
        print(f"Wrote {path}", file=sys.stderr)


def _parse_costs(text: str) -> tuple[float, float, float]:
    try:
        forward, backward, weight = map(float, text.split(","))
    except ValueError:
        raise InputError(f"--costs is {text!r}. Give three numbers, F,B,W, such as --costs 1,1.2,0.8.") from None
    if forward == backward == weight == 0:
        raise InputError(f"--costs is {text!r}, so there is nothing to time. Make at least one cost above 0.")
    return forward, backward, weight


def _load(word: str) -> Schedule:
    if not (word.lower().endswith(".json") or os.path.exists(word)):
        raise InputError(f"There is no schedule or file named {word!r}. Use {', '.join(_NAMES)} or a JSON file.")
    return Schedule.load(word)


def _sizes(
    files: Mapping[str, Schedule], ranks: int | None, microbatches: int | None, stages_per_rank: int | None
) -> tuple[int, int]:
    """Ranks and microbatches, on which the flags and all files must agree."""
    for path, own in files.items():
        for flag, given, actual in (
            ("--ranks", ranks, len(own.ranks)),
            ("--microbatches", microbatches, own.microbatches),
            ("--stages-per-rank", stages_per_rank, len(own.stage_ranks) / len(own.ranks)),
        ):
            if given not in (None, actual):
                raise InputError(f"{flag} is {given}, but {path} has {actual:g}. Flags and files must agree.")
        ranks, microbatches = len(own.ranks), own.microbatches
    ranks = 4 if ranks is None else ranks
    return ranks, 2 * ranks if microbatches is None else microbatches


def _check_memory(timeline: Timeline, limit: float | None) -> None:
    if limit is not None and (excess := timeline.first_excess(limit)):
        rank, span = excess
        raise InputError(
            f"{timeline.schedule.name} does not fit --memory-limit {limit:g}: rank {rank} holds {span.memory:g} after "
            f"{span.action}, and the peak is {timeline.peak_memory:g}. Raise the limit, or use auto."
        )


def _print_timeline(timeline: Timeline) -> None:
    plan, console = timeline.schedule, Console(highlight=False)
    sizes = [counted(len(plan.ranks), "rank"), counted(len(plan.stage_ranks), "stage")]
    console.print(Text(f"{plan.name}: {', '.join(sizes)}, {counted(plan.microbatches, 'microbatch')}\n", "bold"))
    console.print(draw(timeline, console.width), end="\n\n", soft_wrap=True)
    listed = 1 < len(plan.ranks) <= _RANKS_LISTED
    by_rank = f"  (by rank: {' '.join(f'{peak:.4g}' for peak in timeline.peaks)})" if listed else ""
    lines = [
        f"step time    {timeline.makespan:.12g}",
        f"bubble rate  {timeline.bubble_rate:.2%}  ({timeline.overlapped_bubble_rate:.2%} if steps overlap)",
        f"lower bound  {timeline.lower_bound:.12g}",
        f"peak memory  {timeline.peak_memory:.6g}{by_rank}",
    ]
    if listed and len(plan.stage_ranks) > len(plan.ranks):
        lines.append(f"stage ranks  {' '.join(map(str, plan.stage_ranks))}")
    console.out("\n".join(lines))


def _print_comparison(timelines: Sequence[Timeline], limit: float | None, searched: bool) -> None:
    last, console = timelines[-1].schedule, Console(highlight=False)
    rows, styles = [["schedule", "stages", "step time", "bubble rate", "lower bound", "peak memory", ""]], ["bold"]
    for timeline in timelines:
        plan = timeline.schedule
        over = limit is not None and timeline.first_excess(limit)
        times = f"{timeline.makespan:.10g}", f"{timeline.bubble_rate:.2%}", f"{timeline.lower_bound:.10g}"
        memory = f"{timeline.peak_memory:.4g}", "too much" if over else ""
        rows.append([plan.name, str(len(plan.stage_ranks)), *times, *memory])
        styles.append("dim" if over else "")
    console.print(Text(f"{counted(len(last.ranks), 'rank')}, {counted(last.microbatches, 'microbatch')}\n", "bold"))
    for line, style in zip(format_table(rows, "<>>>>><"), styles, strict=True):
        console.out(line, style=style)
    if searched:
        within = "1f1b's memory" if limit is None else f"a memory limit of {limit:g}"
        console.out(f"\nauto searched within {within}. To draw a schedule, name it alone.")


def _to_json(timeline: Timeline) -> str:
    figures = ("makespan", "bubble_rate", "overlapped_bubble_rate", "lower_bound", "peak_memory")
    return timeline.schedule.to_json(**{figure: getattr(timeline, figure) for figure in figures})
