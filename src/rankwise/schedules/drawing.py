"""Draws a timeline in the terminal: a row for each rank, with time running to the right."""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import dropwhile, groupby

from rich.text import Text

from rankwise.schedules.placements import stages_by_rank
from rankwise.schedules.schedule import Schedule
from rankwise.schedules.simulator import Span, Timeline

# Dark for a rank's first, third... stage and light for the others. Blue, orange and green survive colour blindness.
COLOURS = {"F": "#2166ac", "B": "#b35806", "W": "#1b7837", "f": "#92c5de", "b": "#fdb863", "w": "#a6dba0"}
_IDLE = "."
_STYLES = {letter: f"{'#ffffff' if letter.isupper() else '#000000'} on {fill}" for letter, fill in COLOURS.items()}
_MAX_LINES = 32  # for a drawing that wraps to keep its microbatch numbers
_MAX_BANDS = 4

Cell = tuple[str, str]  # a column's text and its style; a label's first column has all of its text, and the rest none


def letters(schedule: Schedule) -> dict[tuple[str, int], str]:
    """The letter of each kind of pass on each stage, which is also its key in COLOURS."""
    return {
        (kind, stage): kind.lower() if chunk % 2 else kind
        for stages in stages_by_rank(schedule.stage_ranks)
        for chunk, stage in enumerate(stages)
        for kind in "FBW"
    }


def meanings(schedule: Schedule) -> dict[str, str]:
    if schedule.splits_backward:
        return {"F": "forward", "B": "input gradient", "W": "weight gradient"}
    return {"F": "forward", "B": "backward"}


def lower_case_meaning(schedule: Schedule) -> str | None:
    """What lower case and light colours stand for, if they appear."""
    most = max(Counter(schedule.stage_ranks).values())
    return None if most == 1 else "a rank's second stage" if most <= 3 else "a rank's even-numbered stages"


def draw(timeline: Timeline, width: int) -> Text:
    """Every action with its microbatch where that fits in a few bands, or else one letter for each slice of time."""
    ranks = len(timeline.spans)
    margin = len(f"rank {ranks - 1} ")
    room = max(width - margin, 10)
    names = letters(timeline.schedule)
    grid = _grid_for_labels(timeline, room, bands=max(1, min(_MAX_BANDS, _MAX_LINES // ranks)))
    columns, band = grid or (room, room)
    step = (timeline.makespan or 1.0) / columns
    rows = [(_labelled if grid else _sliced)(row, names, step, columns) for row in timeline.spans]
    text = Text()
    for first in range(0, columns, band):
        for rank, cells in enumerate(rows):
            text.append(f"rank {rank}".ljust(margin))
            shown = list(dropwhile(lambda cell: not cell[0], cells[first : first + band]))
            text.append(" " * (min(band, columns - first) - len(shown)))  # under a label that ended the last band
            for style, run in groupby(shown, key=lambda cell: cell[1]):
                text.append("".join(characters for characters, _ in run), style)
            text.append("\n")
        text.append("\n")
    return text + _legend(timeline.schedule, None if grid else step)


def _grid_for_labels(timeline: Timeline, room: int, bands: int) -> tuple[int, int] | None:
    """Columns in all and in a band such that the shortest action holds its label, or None if `bands` are too few."""
    durations = [span.end - span.start for row in timeline.spans for span in row if span.end > span.start]
    if not durations:
        return None
    tightest = 1 + len(str(timeline.schedule.microbatches - 1))
    room -= tightest - 1  # a label may overhang its band
    slots = min(timeline.makespan / min(durations), room * bands)
    cells = max(tightest, min(tightest + 1, int(room / slots)))
    whole_slots = math.ceil(round(slots, 6))
    needed = math.ceil(whole_slots / (max(1, room // cells)))
    return (math.ceil(round(slots * cells, 6)), cells * math.ceil(whole_slots / needed)) if needed <= bands else None


def _labelled(row: Sequence[Span], names: dict[tuple[str, int], str], step: float, columns: int) -> list[Cell]:
    cells = [(_IDLE, "dim")] * columns
    for action, start, end, _ in row:
        # The nudge makes halves all round one way, so that equal actions get equal widths.
        left, right = (min(columns, math.floor(time / step + 0.5001)) for time in (start, end))
        label = f"{names[action.kind, action.stage]}{action.microbatch}"
        spare = right - left - len(label)
        shown = [label, *[""] * (len(label) - 1), *" " * spare] if spare >= 0 else [label[0]] * (right - left)
        cells[left:right] = [(characters, _STYLES[label[0]]) for characters in shown]
    return cells


def _sliced(row: Sequence[Span], names: dict[tuple[str, int], str], step: float, columns: int) -> list[Cell]:
    """A column shows whichever of its letters is furthest short of its share so far, so short passes and gaps show."""
    shares: list[dict[str, float]] = [{} for _ in range(columns)]
    for action, start, end, _ in row:
        letter = names[action.kind, action.stage]
        for column in range(int(start / step), min(columns, math.ceil(end / step))):
            overlap = min(end / step, column + 1) - max(start / step, column)
            shares[column][letter] = shares[column].get(letter, 0.0) + overlap
    cells = []
    owed = dict.fromkeys([_IDLE, *COLOURS], 0.0)
    for share in shares:
        if (idle := 1 - sum(share.values())) > 1e-6:
            share[_IDLE] = idle
        for letter, part in share.items():
            owed[letter] += part
        letter = max(share, key=owed.__getitem__)
        owed[letter] -= 1
        cells.append((letter, _STYLES.get(letter, "dim")))
    return cells


def _legend(schedule: Schedule, column_time: float | None) -> Text:
    text = Text()
    for letter, meaning in meanings(schedule).items():
        text.append(letter, _STYLES[letter]).append(f" {meaning}   ")
    text.append(f"{_IDLE} idle\n")
    notes = ["Numbers are microbatches." if column_time is None else f"A column spans {column_time:.6g}."]
    if light := lower_case_meaning(schedule):
        notes.append(f"Lower case is {light}.")
    return text.append(" ".join(notes), "dim")
