"""Draw the README's chart, docs/images/speed.png, from figures that are already measured.

    python -m benchmarks.chart [PAGE.md [PICTURE]]

It reads the table in the page, by default README.md, that has the columns in `COLUMNS`. A speed-up is written as 1.8x.
"""

import argparse
import re
import textwrap
from itertools import dropwhile, takewhile
from pathlib import Path

from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
COLUMNS = ["Job", "Peer", "Speed-up"]
_OURS, _PEER = "#1f6feb", "#8c959f"


def read_speed_ups(page):
    """Each row's job, peer and speed-up."""
    lines = page.read_text(encoding="utf-8").replace("`", "").replace("*", "").splitlines()
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    table = list(takewhile(bool, dropwhile(lambda row: not set(COLUMNS) <= set(row), rows)))
    if not table:
        raise SystemExit(f"{page} has no table with the columns {', '.join(COLUMNS)}.")
    found = []
    for row in table[2:]:
        job, peer, speed_up = (row[table[0].index(column)] for column in COLUMNS)
        if not re.fullmatch(r"\d+(\.\d+)?x", speed_up):
            raise SystemExit(f"The speed-up of {job!r} is {speed_up!r}. Write one number, such as 1.8x.")
        found.append((job, peer, float(speed_up[:-1])))
    return found


def draw(rows, picture):
    jobs, peers, speed_ups = zip(*rows, strict=True)
    figure = Figure(figsize=(10, 0.9 + 0.45 * len(rows)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh(range(len(rows)), speed_ups, 0.6, color=[_OURS if each >= 1 else _PEER for each in speed_ups])
    for place, (bar, peer) in enumerate(zip(bars, peers, strict=True)):
        axes.text(max(1, bar.get_width()), place, f"  {bar.get_width():g}x {peer}", va="center", fontsize=9)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks(range(len(rows)), [textwrap.fill(job, 48) for job in jobs], fontsize=9)
    axes.set(xlabel="rankwise's speed over the peer's", xlim=(0, 1.4 * max(1, *speed_ups)))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("page", nargs="?", type=Path, default=ROOT / "README.md")
    parser.add_argument("picture", nargs="?", type=Path, default=ROOT / "docs/images/speed.png")
    options = parser.parse_args()
    draw(read_speed_ups(options.page), options.picture)


if __name__ == "__main__":
    main()
