"""A layout as text for people and as JSON for programs."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any

from rankwise.layout.node import WORLD, Hosts, Node
from rankwise.tables import format_table

# Worlds up to this size list every rank. Larger ones show the first and last few, and the stride.
FULL_LISTING = 32
_HOSTS_LISTED = 8


def tree_text(root: Node, hosts: Hosts | None = None) -> str:
    """The tree, with each node's groups of world ranks and, given hosts, whether they cross."""
    rows = [["node", "size", "hosts", "groups of world ranks"]]
    for label, node in _labelled(root):
        rows.append([label, str(node.size), crossing_text(node, hosts) if hosts else "", _groups(node, root.size)])
    return _table(rows) + (f"\n\n{_placement(hosts)}" if hosts else "")


def rank_text(root: Node, rank: int, hosts: Hosts | None = None) -> str:
    """One rank's coordinate and group at each node."""
    coordinates = root.coordinates(rank)
    rows = [["node", "coordinate", "hosts", "group"]]
    for label, node in _labelled(root):
        group = node.group_of(rank)
        where = _hosts_text(hosts.count(group)) if hosts else ""
        rows.append([label, f"{coordinates[node.name]} of {node.size}", where, ranks_text(group, FULL_LISTING)])
    title = f"rank {rank}" + (f", on host {hosts.of_rank[rank]}" if hosts else "")
    return f"{title}\n{_table(rows)}"


def tree_json(root: Node, hosts: Hosts | None = None) -> dict[str, Any]:
    def describe(node: Node) -> dict[str, Any]:
        entry = {"name": node.name, "size": node.size, "stride": node.stride, "groups": node.groups(root.size)}
        if hosts:
            entry["groups_crossing_hosts"] = sum(count > 1 for count in hosts.counts(node))
        if node.children:
            entry["children"] = [describe(child) for child in node.children]
        return entry

    return describe(root)


def rank_json(root: Node, rank: int, hosts: Hosts | None = None) -> dict[str, Any]:
    entry: dict[str, Any] = {"rank": rank, "coordinates": root.coordinates(rank)}
    groups = {node.name: node.group_of(rank) for node in root.walk()}
    entry["groups"] = {name: list(group) for name, group in groups.items()}
    if hosts:
        entry["host"] = hosts.of_rank[rank]
        entry["crosses_hosts"] = {name: hosts.count(group) > 1 for name, group in groups.items()}
    return entry


def _labelled(node: Node, branch: str = "", indent: str = "") -> Iterator[tuple[str, Node]]:
    yield branch + node.name, node
    for child in node.children:
        last = child is node.children[-1]
        yield from _labelled(child, indent + ("└─ " if last else "├─ "), indent + ("   " if last else "│  "))


def _table(rows: list[list[str]]) -> str:
    """Columns that have only a heading are left out."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    return "\n".join(format_table(list(zip(*columns, strict=True)), "<" * len(columns)))


def _groups(node: Node, world_size: int) -> str:
    count = world_size // node.size
    if world_size <= FULL_LISTING:
        groups = node.groups(world_size)
        return str(groups[0] if node.name == WORLD else groups)
    if count == 1:
        return ranks_text(node.group_at(0))
    shown = [ranks_text(node.group_at(index)) for index in sorted({0, 1, count - 1})]
    if count > len(shown):
        shown.insert(-1, "...")
    return f"{count} groups, stride {node.stride}: {', '.join(shown)}"


def ranks_text(ranks: Sequence[int], most: int = 4) -> str:
    """Evenly spaced ranks, with the middle left out when there are more than `most`."""
    if len(ranks) <= most:
        return str(list(ranks))
    if ranks[1] - ranks[0] == 1:
        return f"[{ranks[0]}..{ranks[-1]}]"
    return f"[{ranks[0]}, {ranks[1]}, ..., {ranks[-1]}]"


def _hosts_text(hosts: int) -> str:
    return "within a host" if hosts == 1 else f"crosses {hosts} hosts"


def crossing_text(node: Node, hosts: Hosts) -> str:
    counts = hosts.counts(node)
    crossing = len(counts) - counts.count(1)
    if crossing in (0, len(counts)):
        return _hosts_text(max(counts))
    return f"{crossing} of {len(counts)} groups cross hosts"


def _placement(hosts: Hosts) -> str:
    def line(host: str | int) -> str:
        ranks = hosts.ranks[host]
        evenly_spaced = len({after - before for before, after in pairwise(ranks)}) <= 1
        return f"host {host}: ranks {ranks_text(ranks) if evenly_spaced else ranks}"

    names = list(hosts.ranks)
    if len(names) <= _HOSTS_LISTED:
        return "\n".join(map(line, names))
    return "\n".join([line(names[0]), line(names[1]), f"... {len(names)} hosts in all", line(names[-1])])
