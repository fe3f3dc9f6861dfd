"""`rankwise layout`"""

from json import dumps
from pathlib import Path

from rankwise.cli.outputs import check_outputs
from rankwise.errors import InputError
from rankwise.layout import Layout, text
from rankwise.layout.node import Hosts

_MAX_RANKS_LISTED = 1 << 22


def layout(
    *tree: str,
    ranks: int | None = None,
    ranks_per_host: int | None = None,
    rank: int | None = None,
    json: bool = False,
    plot: Path | None = None,
) -> None:
    """Show where each rank of a layout sits, and which groups cross hosts. Starts no processes.

    For example: rankwise layout tp=4 dp=-1 pp=2 --ranks 32 --ranks-per-host 8

    Args:
        tree: Sizes such as tp=2 dp=-1 or model.h=2, or a TOML, YAML or JSON file. The first has the closest ranks.
        ranks: The world size, to infer a -1 from or to check the sizes against.
        ranks_per_host: Show which groups cross hosts, when consecutive ranks fill one host after another.
        rank: Show one rank's coordinates and groups.
        json: Print JSON, with every group in full.
        plot: Draw the ranks by host, coloured by group, to a .png, .svg, .pdf or .jpg file.
    """
    check_outputs(plot=plot)
    parsed = Layout.parse(tree)
    if ranks is not None:
        parsed = parsed.resolve(ranks)
    if not parsed.resolved:
        raise InputError(f"{parsed.spec()} has a size to infer, which needs the number of ranks. Give --ranks.")
    if ranks_per_host is not None and ranks_per_host < 1:
        raise InputError(f"--ranks-per-host is {ranks_per_host}, and must be a positive whole number.")
    if (json or plot or ranks_per_host) and parsed.world_size > _MAX_RANKS_LISTED:
        raise InputError(
            f"This layout has {parsed.world_size:,} ranks, and --json, --plot and --ranks-per-host take at most "
            f"{_MAX_RANKS_LISTED:,}. Leave them out, or use smaller sizes."
        )
    hosts = None if ranks_per_host is None else Hosts.evenly(parsed.world_size, ranks_per_host)
    root = parsed.root
    if json:
        shown = dumps(text.tree_json(root, hosts) if rank is None else text.rank_json(root, rank, hosts))
    else:
        shown = text.tree_text(root, hosts) if rank is None else text.rank_text(root, rank, hosts)
    if plot is not None:
        from rankwise.layout.picture import draw

        draw(parsed, hosts, plot)
    print(shown)
