"""The backend's collectives beside Gloo, Open MPI and DeepSpeed. Every timing of a call is made by `rankwise bench`.

    python -m benchmarks.collectives            # the part called peers
    python -m benchmarks.collectives PART ...   # any of peers, others, overhead, crowded and startup

peers and others need `pip install 'rankwise[peers]'`. Times are the slowest rank's median, in microseconds. A ratio is
a peer's time over ours, so above 1 we are faster. The script fails if any result is wrong.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

from rankwise.diagnostics.names import size_name

MAIN_THREE = "all_reduce,reduce_scatter,all_gather"

START_UP = """
import sys, time
import torch.distributed as dist

def seconds(step):
    start = time.perf_counter()
    step()
    return time.perf_counter() - start

took = [seconds(lambda: __import__("rankwise"))]
for turn, backend in enumerate(["gloo", "gloo", "rankwise"]):  # the first brings the ranks into step
    options = {"init_method": f"file://{sys.argv[1]}/{turn}", "rank": int(sys.argv[2]), "world_size": 2}
    took.append(seconds(lambda: dist.init_process_group(backend, **options)))
    dist.barrier()
    dist.destroy_process_group()
print(f"Registering: {took[0] * 1e3:.1f} ms. First init: {took[3]:.2f} s, and Gloo's {took[2]:.3f} s.")
"""

# By collective and then by size: each contender's name and time, ours first.
Times = dict[str, dict[int, list[tuple[str, float]]]]


def bench(arguments: str) -> Times:
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.json")
        command = [sys.executable, "-m", "rankwise", "bench", "--device", "cpu", *arguments.split()]
        print(f"\n`rankwise bench {arguments}`\n", flush=True)
        subprocess.run([*command, "--json", results], check=True, stdout=subprocess.DEVNULL)
        rows = json.loads(results.read_text())["rows"]
    times: Times = defaultdict(lambda: defaultdict(list))
    for row in rows:
        times[row["collective"]][row["size"]].append((row["contender"], row["median_us"]))
    return times


def print_table(heading: list[str], rows: list[list[str]]) -> None:
    for row in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(row)} |")


def print_ratios(times: Times) -> None:
    """Our time, and the ratio to the first peer."""
    rows = [
        [name, *(f"{ours:,.0f} ({theirs / ours:.2f}x)" for (_, ours), (_, theirs), *_ in cells.values())]
        for name, cells in times.items()
    ]
    print_table(["", *map(size_name, next(iter(times.values())))], rows)


def peers() -> None:
    common = f"--collective {MAIN_THREE} --shared --against rankwise,gloo,mpi,deepspeed"
    small = bench(f"{common} --sizes 8K,50000,256K,1500000 -n 100")
    large = bench(f"{common} --sizes 4M,24000000,128M -w 1 -n 10")
    times = {name: small[name] | large[name] for name in small}
    rows, ratios = [], {"ordinary": [], "rw.empty": []}
    for name, cells in times.items():
        for size, contenders in cells.items():
            shared, ordinary, *theirs = (time for _, time in contenders)
            ratios["ordinary"].append(min(theirs) / ordinary)
            ratios["rw.empty"].append(min(theirs) / shared)
            figures = [f"{time:,.1f}" for time in (*theirs, ordinary, shared)]
            rows.append([name, size_name(size), *figures, *(f"{found[-1]:.2f}x" for found in ratios.values())])
    heading = ["", "size", "Gloo", "Open MPI", "DeepSpeed", "ours", "ours, rw.empty", "ratio", "ratio, rw.empty"]
    print_table(heading, rows)
    for memory, found in ratios.items():
        print(f"\n{memory}: geometric mean {geometric_mean(found):.2f}x the best peer, least {min(found):.2f}x.")


def others() -> None:
    common = "--sizes 64K,256K,1500000,4M,32M --against mpi"
    times = bench(f"--collective broadcast,reduce,gather,scatter,all_to_all,send,sendrecv {common},nothing")
    print_ratios(times)
    print("\nAt 64 KiB, torch.distributed with a backend that does nothing, beside Open MPI's whole call:\n")
    for name, cells in times.items():
        if "nothing" in (cell := dict(cells[64 << 10])):
            print(f"{name}: {cell['nothing']:.1f} µs and {cell['mpi']:.1f} µs")
    print_ratios(bench(f"--collective {MAIN_THREE} -d bfloat16 {common}"))


def overhead() -> None:
    for form in ("", " --async-op"):
        (_, ours), (_, floor) = bench(f"--sizes 1K -n 5000 --against nothing{form}")["all_reduce"][1024]
        print(f"{ours:.2f} µs, which is {ours - floor:.2f} µs more than a backend that does nothing.")


def crowded() -> None:
    """Meant for a machine with fewer cores than ranks."""
    for ranks in (4, 8):
        sizes = "8K,256K,4M,32M"
        print_ratios(bench(f"--ranks {ranks} --collective {MAIN_THREE} --sizes {sizes} -w 1 -n 5 --against gloo"))


def startup() -> None:
    from rankwise.backend.shm.kernels.compiled import load_kernels

    load_kernels()  # so that the cache is warm
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        ranks = [subprocess.Popen([sys.executable, "-c", START_UP, folder, rank], env=environment) for rank in "01"]
        assert [rank.wait() for rank in ranks] == [0, 0]


def main() -> None:
    parts = {part.__name__: part for part in (peers, others, overhead, crowded, startup)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default="peers", choices=parts)
    chosen = parser.parse_args().parts
    for name in [chosen] if isinstance(chosen, str) else chosen:
        parts[name]()


if __name__ == "__main__":
    main()
