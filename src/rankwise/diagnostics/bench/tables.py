"""The results as text and as JSON."""

import statistics
from collections import defaultdict
from dataclasses import asdict, dataclass
from typing import Any

from rankwise.diagnostics.bench.run import Results, Row
from rankwise.diagnostics.bench.settings import BenchSettings
from rankwise.diagnostics.communicators import NOTHING
from rankwise.diagnostics.names import size_name
from rankwise.tables import format_table

SLOW_SHARE = 0.6  # of the median of links of the same kind


class RowPrinter:
    """Prints rows as they come, in columns as nccl-tests does, with a heading for each collective."""

    def __init__(self, settings: BenchSettings) -> None:
        self._settings = settings
        self._collective = ""
        self._compares = bool(settings.against)

    def show(self, rows: list[Row]) -> None:
        if self._settings.pairs:
            return
        self._compares |= len(rows) > 1
        if rows[0].collective != self._collective:
            self._collective = rows[0].collective
            print(f"\n{self._collective}: times in us, bandwidths in GB/s")
            print(self._line({heading: heading for heading in self._cells(rows[0])}))
        for row in rows:
            print(self._line(self._cells(row)), flush=True)

    def _cells(self, row: Row) -> dict[str, str]:
        times = {"mean": row.mean_us, "min": row.min_us, "max": row.max_us, "p99": row.p99_us, "median": row.median_us}
        cells = {"size": str(row.size), "count": str(row.count), "dtype": row.dtype, "op": row.op or "-"}
        cells |= {heading: f"{time:.{2 if time < 100 else 1 if time < 1e4 else 0}f}" for heading, time in times.items()}
        cells |= {"algbw": f"{row.algbw:.3f}", "busbw": f"{row.busbw:.3f}", "wrong": str(row.wrong)}
        if self._compares:
            cells["ratio"] = f"{row.ratio:.2f}x" if row.ratio else ""
        if row.overlap:
            cells["matmul"] = f"{row.overlap.slowdown - 1:+.0%}"
        return cells | {"transport": f"{row.contender}: {row.transport}" if self._compares else row.transport}

    @staticmethod
    def _line(cells: dict[str, str]) -> str:
        widths = {"size": 10, "count": 10, "dtype": 8, "op": 4, "wrong": 5}
        *figures, transport = cells.values()
        columns = [f">{widths.get(heading, 7)}" for heading in cells if heading != "transport"]
        return format_table([[*figures, f" {transport}"]], [*columns, "<"], gap=1)[0]


@dataclass(frozen=True)
class Speedup:
    """Over one collective's cases, a peer's median time divided by the first contender's."""

    collective: str
    peer: str
    geometric_mean: float
    least: float
    least_at_size: int


def speedups(results: Results) -> list[Speedup]:
    ratios = defaultdict(list)
    several = len({row.contender for _, *peers in results.cases for row in peers} - {NOTHING}) > 1
    for first, *peers in results.cases:
        by_peer = {peer.contender: peer.ratio for peer in peers if peer.ratio and peer.contender != NOTHING}
        if several and by_peer:
            by_peer["the best peer"] = min(by_peer.values())
        for name, ratio in by_peer.items():
            ratios[first.collective, name].append((ratio, first.size))
    return [
        Speedup(*key, statistics.geometric_mean(ratio for ratio, _ in found), *min(found))
        for key, found in ratios.items()
    ]


@dataclass(frozen=True)
class LinkSpeed:
    sender: int
    receiver: int
    bandwidth: float
    slow: bool


def links(results: Results, contender: str) -> list[LinkSpeed]:
    """A link is slow relative to others of its kind: those within a host, or those between hosts."""
    rows = [row for rows in results.cases for row in rows if row.contender == contender]
    speeds = {row.link: row.size / row.median_us / 1e3 for row in rows if row.link}
    within_host = {link: results.hosts[link[0]] == results.hosts[link[1]] for link in speeds}
    usual = {
        sort: statistics.median_high(speed for link, speed in speeds.items() if within_host[link] == sort)
        for sort in set(within_host.values())
    }
    return [LinkSpeed(*link, speed, speed < SLOW_SHARE * usual[within_host[link]]) for link, speed in speeds.items()]


def _matrix(results: Results, row: Row) -> list[str]:
    found, ranks = links(results, row.contender), range(len(results.hosts))
    cells = {(link.sender, link.receiver): f"{link.bandwidth:.2f}{'*' if link.slow else ' '}" for link in found}
    slow = ", ".join(f"{link.sender}->{link.receiver}" for link in found if link.slow)
    rows = [["", *(f"{rank} " for rank in ranks), ""]]
    for sender, host in enumerate(results.hosts):
        rows.append([str(sender), *(cells.get((sender, rank), "- ") for rank in ranks), f" {host}"])
    return [
        f"\n{row.contender}: GB/s sending {size_name(row.size)} from the row's rank to the column's",
        *format_table(rows, [">5", *[">8"] * len(ranks), "<"], gap=1),
        f"* slow, under {SLOW_SHARE:.0%} of the median of like links: {slow}" if slow else "No link is slow.",
    ]


def _speedup_lines(results: Results) -> list[str]:
    rows = [["collective", "peer", "geometric mean", "least", ""]]
    for found in speedups(results):
        ratios = f"{found.geometric_mean:.2f}x", f"{found.least:.2f}x"
        rows.append([found.collective, found.peer, *ratios, f"at {size_name(found.least_at_size)}"])
    title = f"\nRatios: a peer's median time over that of {results.cases[0][0].contender}. Above 1, the peer is slower."
    return [title, *format_table(rows, ("<15", "<14", ">", ">8", "<"), gap=1)] if rows[1:] else []


def count_wrong(results: Results) -> int:
    return sum(row.wrong for rows in results.cases for row in rows)


def closing_lines(results: Results, settings: BenchSettings) -> list[str]:
    first = results.cases[0]
    lines = [line for row in first for line in _matrix(results, row)] if settings.pairs else []
    lines += _speedup_lines(results)
    hosts = ", ".join(dict.fromkeys(results.hosts))
    lines.append(f"\n{first[0].contender}, {settings.device}, world size {len(results.hosts)}, on {hosts}.")
    if settings.overlap:
        lines.append("The matmul column is how much longer a matmul takes while the collective runs beside it.")
    wrong = count_wrong(results)
    lines.append(f"{wrong} WRONG elements. Run `rankwise check` to find the cause." if wrong else "No wrong elements.")
    return lines


def as_json(results: Results, settings: BenchSettings) -> dict[str, Any]:
    contenders = [row.contender for row in results.cases[0]] if settings.pairs else []
    return {
        "ranks": len(results.hosts),
        "hosts": results.hosts,
        "device": settings.device,
        "shared": settings.shared,
        "wrong": count_wrong(results),
        "rows": [asdict(row) for rows in results.cases for row in rows],
        "speedups": [asdict(found) for found in speedups(results)],
        "links": {name: [asdict(link) for link in links(results, name)] for name in contenders},
    }
