"""`rankwise check`"""

import math
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from rankwise.cli.outputs import check_outputs
from rankwise.distributed import launch
from rankwise.errors import InputError, require_range
from rankwise.layout import Layout


def check(
    *,
    ranks: int | None = None,
    backend: str = "rankwise",
    device: str | None = None,
    communicator: str | None = None,
    layout: Annotated[list[str] | None, Parameter(consume_multiple=True)] = None,
    workload: Literal["sweep", "decode", "zero3"] = "sweep",
    steps: int | None = None,
    duration: float | None = None,
    data: Literal["both", "int", "float"] = "both",
    dtype: str | None = None,
    max_size: str = "16M",
    model: str | None = None,
    hidden: int | None = None,
    vocab: int | None = None,
    all_reduces: int | None = None,
    tokens: str | None = None,
    prefill: int | None = None,
    prefill_every: int | None = None,
    seed: int = 0,
    timeout: float = 30,
    replay: str | None = None,
    json: Path | None = None,
) -> int:
    """Verify a cluster's collectives, and name any rank or link at fault. Loads no model.

    The verdict is CLEAN (exit 0), CORRUPT or HUNG (exit 1). For example: rankwise check --ranks 4 --workload decode

    On several hosts, start it with torchrun, srun or mpirun, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.

    Args:
        ranks: Ranks to start on this host; the layout's, or 2, if left out. A launcher's ranks are joined instead.
        backend: Any torch.distributed backend, such as rankwise, gloo or nccl.
        device: cpu or cuda; by default the GPU if there is one.
        communicator: Test this instead of the backend: deepspeed, mpi, vllm, pynccl or your own module:factory.
        layout: Test every group of this layout, such as tp=2 dp=2, as well as the world.
        workload: sweep tries every collective, dtype and size. decode and zero3 imitate decoding and ZeRO-3 steps.
        steps: Steps for each group; 3 of sweep, 24 of decode or 6 of zero3 if left out.
        duration: Run for this many seconds, in place of --steps.
        data: The inputs. Sums of int data must be exact, and sums of float data repeatable and within a bound.
        dtype: Test only these dtypes, joined by commas, such as bf16,fp32.
        max_size: For sweep, the largest size in bytes.
        model: For decode, take --hidden, --vocab, --all-reduces and the dtype from this transformers config.
        hidden: For decode, the width of an all-reduce; 4096 if left out.
        vocab: For decode, the width of the gathered logits; 154880 if left out.
        all_reduces: For decode, the all-reduces in a step; 90 if left out.
        tokens: For decode, the rows of an all-reduce in successive steps; 1,2,4,8,16,64 if left out.
        prefill: For decode, the rows of a prefill all-reduce, or 0 for none; 2304 if left out.
        prefill_every: For decode, the steps from one prefill to the next; 12 if left out.
        seed: The seed of the inputs.
        timeout: Seconds without progress after which the verdict is HUNG.
        replay: Repeat one call until it fails. A failure's report gives the whole command.
        json: Write the report to this file.
    """
    check_outputs(json, is_writer=launch.is_first_rank())
    with launch.importing():
        from rankwise.diagnostics import launching, names
        from rankwise.diagnostics.check import command
        from rankwise.diagnostics.check.settings import CheckSettings, Replay, read_decode

    for flag, value, least in (("--steps", steps, 1), ("--duration", duration, 1e-3), ("--timeout", timeout, 0.1)):
        require_range(flag, value, least)
    require_range("--seed", seed, 0, math.inf)
    figures = {"hidden": hidden, "vocab": vocab, "all_reduces": all_reduces, "prefill": prefill}
    decode, model_dtypes = read_decode(workload, model, tokens, figures | {"prefill_every": prefill_every})
    dtypes = names.parse_dtypes("--dtype", dtype) if dtype else model_dtypes
    if data == "float" and dtypes and not any(chosen.is_floating_point for chosen in dtypes):
        raise InputError(f"--dtype {dtype} cannot hold --data float. Use a float dtype, or --data int.")
    tree = Layout.parse(layout) if layout else None
    if tree and ranks is None and launch.find_job() is None and tree.resolved:
        ranks = tree.world_size
    ranks = launching.count_ranks(ranks)
    settings = CheckSettings(
        backend=backend,
        device=launch.choose_device(device),
        communicator=communicator,
        layout=tree.resolve(ranks).spec() if tree else None,
        workload=workload,
        steps=steps,
        duration=duration,
        data=data,
        dtypes=dtypes,
        max_size=names.parse_size("--max-size", max_size),
        decode=decode,
        seed=seed,
        timeout=timeout,
        replay=Replay.parse(replay) if replay else None,
    )
    return command.start(settings, ranks, json)
