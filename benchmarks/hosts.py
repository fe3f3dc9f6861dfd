"""Bytes on the link and time for collectives on 2 hosts of 2 ranks, beside flat Gloo. Needs root, for namespaces.

    python -m benchmarks.hosts --megabytes 8 --rate 1gbit

The hosts are network and process namespaces on this machine, joined by a virtual cable that is limited to `--rate`.
"""

import argparse
import multiprocessing
import statistics
import subprocess
import time
from contextlib import closing

import torch
import torch.distributed as dist
from rich.console import Console
from rich.table import Table

from tests.internode.namespaces import INTERFACE, CannotMakeHosts, TwoHosts
from tests.internode.traffic import bytes_for, calls_on
from tests.pool import Ranks


def measure(megabytes, repeats):
    whole, groups, results = torch.ones(megabytes << 18), (None, dist.new_group(backend="gloo")), {}
    for name, call in calls_on(whole).items():
        crossed = [bytes_for(call, group) / whole.nbytes for group in groups]
        seconds = [[], []]
        for _ in range(repeats):
            for group, taken in zip(groups, seconds, strict=True):
                whole.fill_(1)
                dist.barrier()
                start = time.perf_counter()
                call(group)
                dist.barrier()
                taken.append(time.perf_counter() - start)
        ours, gloo = map(statistics.median, seconds)
        results[name] = *crossed, ours * 1e3, gloo * 1e3, gloo / ours
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--megabytes", type=int, default=8, help="of the whole tensor, in MiB")
    parser.add_argument("--rate", default="1gbit", help="each way, as tc writes it")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["tests.internode.traffic"])
    try:
        hosts = TwoHosts()
    except CannotMakeHosts as reason:
        raise SystemExit(f"Network and process namespaces cannot be made here: {reason}") from None
    with closing(hosts), closing(Ranks()) as ranks:
        for host in (0, 1):
            limit = f"tc qdisc add dev {INTERFACE} root tbf burst 256kb latency 50ms rate {options.rate}"
            subprocess.run(hosts.command(host, *limit.split()), check=True)
        results = hosts.run(ranks, (0, 0, 1, 1), measure, options.megabytes, options.repeats, timeout=600)[0]
    table = Table("", "link, ours", "link, Gloo", "ms, ours", "ms, Gloo", "speed-up", box=None)
    table.caption = f"Link traffic is in tensors of {options.megabytes} MiB, both ways together."
    for name, figures in results.items():
        table.add_row(name, *(f"{figure:.2f}" for figure in figures))
    Console().print(table)


if __name__ == "__main__":
    main()
