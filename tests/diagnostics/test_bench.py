"""What `rankwise bench` reports. Nothing here depends on how fast anything is."""

import itertools
import json
import os
import threading
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from rankwise.diagnostics.bench import plot, tables, timing
from rankwise.diagnostics.bench.command import measure
from rankwise.diagnostics.bench.run import Results
from rankwise.diagnostics.bench.settings import BenchSettings, size_range
from rankwise.diagnostics.collectives import COLLECTIVES
from rankwise.diagnostics.launching import can_make_private_network
from rankwise.errors import InputError
from tests.diagnostics.harness import FAULTY, command

QUICK = BenchSettings("rankwise", "cpu", sizes=(6000,), iterations=2, warmup=1)


def bench(ranks, world, fresh=False, **changes):
    return ranks.run(world, measure, replace(QUICK, **changes), fresh=fresh)[0]


def test_every_collective_with_the_factors_of_nccl_tests(ranks):
    results = bench(ranks, 3, collectives=tuple(COLLECTIVES), against=("gloo",), shared=True)
    factors = {"all_reduce": 4 / 3, "broadcast": 1, "reduce": 1, "send": 1, "sendrecv": 1}
    assert [ours.collective for ours, _ in results.cases] == list(COLLECTIVES)
    for ours, peer in results.cases[:-1]:
        assert (ours.size, ours.wrong, peer.wrong) == (6000, 0, 0)
        assert (ours.transport, peer.transport) == ("shared memory", "gloo")
        assert ours.algbw == pytest.approx(6000 / 1e9 / (ours.mean_us / 1e6))
        assert ours.busbw == pytest.approx(ours.algbw * factors.get(ours.collective, 2 / 3))


class Scripted:
    """A right all-reduce whose calls take set times, on a clock that each thread has to itself."""

    clock = threading.local()

    def __init__(self, group, microseconds):
        self.group, self.microseconds = group, itertools.cycle(microseconds)

    @classmethod
    def now(cls, elapsed_us=0):
        cls.clock.ns = getattr(cls.clock, "ns", 0) + 1000 * elapsed_us
        return cls.clock.ns

    def all_reduce(self, x):
        dist.all_reduce(x, group=self.group)
        self.now(next(self.microseconds))
        return x

    all_gather = None


def uneven(group):
    return Scripted(group, [(1000, 2000, 6000)[group.rank()] * slowness for slowness in (1, 1, 11, 1, 1)])


def steady(group):
    return Scripted(group, [15_000])


def measure_on_the_scripted_clock(settings):
    """A matmul takes 10 ms, or 15 while a collective is made on another thread."""
    old_threads, communicated, all_reduce = set(threading.enumerate()), threading.Event(), Scripted.all_reduce
    own_thread = threading.current_thread()

    def watched_all_reduce(self, x):
        if threading.current_thread() is not own_thread:
            communicated.set()
        return all_reduce(self, x)

    def matmul(*_, **__):
        has_helper = any(
            thread.name.startswith("ThreadPoolExecutor") for thread in {*threading.enumerate()} - old_threads
        )
        Scripted.now(15_000 if has_helper and communicated.wait(60) else 10_000)

    with (
        patch.object(timing, "time", SimpleNamespace(perf_counter_ns=Scripted.now)),
        patch.object(Scripted, "all_reduce", watched_all_reduce),
        patch("torch.mm", matmul),
    ):
        return measure(settings)


def test_the_figures_of_calls_that_take_known_times(ranks):
    contenders = {"communicator": f"{__name__}:uneven", "against": (f"{__name__}:steady",)}
    settings = replace(QUICK, iterations=5, warmup=0, overlap=True, **contenders)
    ((ours, peer),) = ranks.run(3, measure_on_the_scripted_clock, settings)[0].cases
    # The ranks' means are 3, 6 and 18 ms, their medians 1, 2 and 6, and the two slowest calls 22 and 66.
    assert (ours.min_us, ours.mean_us, ours.max_us, ours.median_us) == (3000, 9000, 18_000, 6000)
    assert 22_000 < ours.p99_us < 66_000
    assert (ours.ratio, peer.ratio, ours.wrong, peer.wrong) == (None, 2.5, 0, 0)
    assert ours.overlap == timing.Overlap(matmul_alone_us=10_000, matmul_beside_us=15_000, slowdown=1.5)


def test_operators_and_dtypes(ranks):
    ops = ("sum", "prod", "min", "max", "avg")
    results = bench(ranks, 3, dtypes=(torch.bfloat16, torch.float64), ops=ops, asynchronous=True)
    assert [(row.op, row.count, row.wrong) for (row,) in results.cases] == [
        (op, count, 0) for count in (3000, 750) for op in ops
    ]


def test_a_peer_that_cannot_average_integers_gets_floats(ranks):
    (rows,) = bench(ranks, 2, dtypes=(torch.int64,), ops=("avg",), against=("gloo",)).cases
    assert [(row.dtype, row.size, row.wrong) for row in rows] == [("int64", 6000, 0), ("float32", 6000, 0)]


def test_the_backend_that_does_nothing_is_no_rival(ranks):
    results = bench(ranks, 2, fresh=True, against=("nothing", "gloo"))
    assert [found.peer for found in tables.speedups(results)] == ["gloo"]
    assert tables.count_wrong(results) == 0


def measure_a_faulty_communicator():
    with patch.dict(os.environ, FAULTS=json.dumps([{"pattern": "stuck", "sender": 1}])):
        return measure(replace(QUICK, communicator=FAULTY))


def test_wrong_elements_are_counted(ranks):
    assert tables.count_wrong(ranks.run(2, measure_a_faulty_communicator)[0]) == 2


def refuse_a_petabyte():
    with pytest.raises(InputError, match="cannot fit in memory"):
        measure(replace(QUICK, sizes=(1 << 50,)))
    return dist.get_rank()


def test_a_size_beyond_memory_is_refused(ranks):
    assert ranks.run(2, refuse_a_petabyte) == [0, 1]


def test_links_are_slow_only_beside_others_of_their_sort(ranks, tmp_path):
    def timed(row):
        crosses = row.link[0] // 2 != row.link[1] // 2
        return replace(row, median_us=(10 if crosses else 1) * (3 if row.link == (1, 2) else 1))

    results = Results(["a", "a", "b", "b"], [[timed(row)] for (row,) in bench(ranks, 4, pairs=True).cases])
    links = tables.links(results, "rankwise")
    assert len(links) == 12
    assert [(link.sender, link.receiver) for link in links if link.slow] == [(1, 2)]
    assert "1->2" in "\n".join(tables.closing_lines(results, replace(QUICK, pairs=True)))
    plot.draw(results, tmp_path / "links.svg", pairs=True)
    assert "#ff0000" in (tmp_path / "links.svg").read_text()


def test_sizes_follow_nccl_tests():
    assert size_range("8K", "128M", 128) == (8 << 10, 1 << 20, 128 << 20)
    assert size_range("1000", "3KiB", 1.5) == (1000, 1500, 2250)


def test_the_command_with_every_peer_that_is_installed(tmp_path):
    usable = {
        "gloo": True,
        "mpi": find_spec("mpi4py") and can_make_private_network(),
        "deepspeed": find_spec("deepspeed"),
    }
    peers = [name for name in usable if usable[name]]
    flags = f"--device cpu -b 8K -e 32K -f 4 -n 2 -w 1 -d half -o sum --against {','.join(peers)}".split()
    files = ["--json", tmp_path / "rows.json", "--plot", tmp_path / "rows.png"]
    status, output, errors = command("bench", *flags, *files)
    assert status == 0, errors
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [(row["size"], row["contender"], row["wrong"]) for row in rows] == [
        (size, name, 0) for size in (8192, 32768) for name in ("rankwise", *peers)
    ]
    assert "busbw" in output and (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")


def measure_on_a_gpu(settings):
    if "SIMULATED_GPUS" in os.environ:  # a CPU would take minutes over the GPU's matmuls
        timing._MATMULS["cuda"] = timing._MATMULS["cpu"]
    return measure(settings)


@pytest.mark.gpu
def test_on_a_gpu_overlap_adds_the_copy_engine(ranks):
    settings = replace(QUICK, device="cuda", collectives=("all_gather",), overlap=True)
    (rows,) = ranks.run(2, measure_on_a_gpu, settings, fresh=True)[0].cases
    assert [(row.contender, row.wrong) for row in rows] == [("rankwise", 0), ("copy engine", 0)]
