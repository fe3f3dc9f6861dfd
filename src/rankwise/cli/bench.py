"""`rankwise bench`"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rankwise.cli.outputs import check_outputs
from rankwise.distributed import launch
from rankwise.errors import InputError, require_range

_COLLECTIVE_HELP = (
    "The collectives to time, joined by commas: all_reduce, reduce_scatter, all_gather, broadcast, reduce, gather, "
    "scatter, all_to_all, barrier, send (from rank 0 to 1), sendrecv (around a ring), or all."
)


def bench(
    *,
    collective: Annotated[str, Parameter(alias="--collectives", help=_COLLECTIVE_HELP)] = "all_reduce",
    ranks: int | None = None,
    backend: str = "rankwise",
    device: str | None = None,
    communicator: str | None = None,
    against: str = "",
    minbytes: Annotated[str | None, Parameter(alias="-b")] = None,
    maxbytes: Annotated[str | None, Parameter(alias="-e")] = None,
    stepfactor: Annotated[float, Parameter(alias="-f")] = 2,
    sizes: str | None = None,
    iters: Annotated[int | None, Parameter(alias="-n")] = None,
    warmup_iters: Annotated[int, Parameter(alias="-w")] = 3,
    datatype: Annotated[str, Parameter(alias=("-d", "--dtype"))] = "float32",
    op: Annotated[str, Parameter(alias="-o")] = "sum",
    shared: bool = False,
    in_place: bool = False,
    async_op: bool = False,
    pairs: bool = False,
    overlap: bool = False,
    json: Path | None = None,
    plot: Path | None = None,
) -> int:
    """Time collectives, and compare backends. Exits with 1 if any result is wrong.

    For example: rankwise bench --ranks 2 -b 8K -e 128M -f 4 --against gloo,mpi

    Args:
        ranks: Ranks to start on this host; 2 if left out. Under torchrun, srun or mpirun, their ranks are joined.
        backend: Any torch.distributed backend, such as rankwise, gloo or nccl.
        device: cpu or cuda; by default the GPU if there is one.
        communicator: Measure this instead of the backend: deepspeed, mpi, vllm, pynccl or module:factory.
        against: Others to compare with, such as gloo,mpi,deepspeed. `nothing` times torch.distributed's own cost.
        minbytes: The first size, such as 8K; 1K if left out.
        maxbytes: The last size, such as 128M; 16M if left out.
        stepfactor: The factor from each size to the next.
        sizes: Sizes joined by commas, instead of -b, -e and -f.
        iters: Timed calls of each size; from 200 at small sizes to 20 at large ones if left out.
        warmup_iters: Untimed calls before the timed ones.
        datatype: Any of bfloat16, float16 (half), float32 (float), float64 (double), uint8, int8, int32, int64, or all.
        op: Reduction operators joined by commas: sum, prod, min, max, avg, or all.
        shared: Give the backend tensors from rankwise.empty, which need no copy. Those of --against stay ordinary.
        in_place: Make an all-gather's input a slice of its output.
        async_op: Time asynchronous calls, each with its wait().
        pairs: Send between every two ranks at the last size, and mark the slow links.
        overlap: Also show how much a matmul slows beside each collective, and on a GPU beside the copy engine.
        json: Write the results to this file.
        plot: Draw the results to this .png, .svg, .pdf or .jpg file.
    """
    check_outputs(json, plot, launch.is_first_rank())
    with launch.importing():
        from rankwise.diagnostics import launching, names
        from rankwise.diagnostics.bench import command
        from rankwise.diagnostics.bench.settings import BenchSettings, size_range
        from rankwise.diagnostics.collectives import COLLECTIVES

    if sizes and (minbytes or maxbytes):
        raise InputError("--sizes and -b or -e both give the sizes. Use one or the other.")
    require_range("-n", iters, 1)
    require_range("-w", warmup_iters, 0)
    listed = sizes and tuple(sorted(names.parse_size("--sizes", size) for size in sizes.split(",")))
    settings = BenchSettings(
        backend=backend,
        device=launch.choose_device(device),
        sizes=listed or size_range(minbytes, maxbytes, stepfactor),
        collectives=tuple(names.choose("--collective", collective, COLLECTIVES)),
        dtypes=names.parse_dtypes("-d", datatype),
        ops=tuple(names.choose("-o", op, names.OPS)),
        communicator=communicator,
        against=tuple(dict.fromkeys(name.strip() for name in against.split(",") if name.strip())),
        iterations=iters,
        warmup=warmup_iters,
        shared=shared,
        in_place=in_place,
        asynchronous=async_op,
        pairs=pairs,
        overlap=overlap,
    )
    return command.start(settings, launching.count_ranks(ranks), json, plot)
