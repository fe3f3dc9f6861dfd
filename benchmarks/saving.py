"""How long a step waits for a save at 2 ranks, beside FSDP2 with torch's `async_save` on Gloo.

    python -m benchmarks.saving [MODEL ...] [--rounds N]      # one model takes about 40 s

Each contender has its own ranks and AdamW state, and the allocator settings that its users get. The figure is the time
until the slowest rank may go on: for the first save, and the median of the later ones. Each save is finished before
the next begins. "cached" is `async_save` with a stager that keeps its buffers between saves. rankwise leaves the copy
of the optimizer's state to its writer's thread, which has until the next update; the last column is the whole save.
"""

import argparse
import statistics
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import staging, state_dict
from torch.distributed.fsdp import fully_shard

import rankwise as rw
from benchmarks.checkpoints import BATCH
from benchmarks.workloads import ADAMW
from rankwise.distributed import launch
from rankwise.distributed.launch import resources
from rankwise.hf.blocks import find_all_blocks
from rankwise.hf.loading import open_model


def rankwise(name, folder):
    model, weights = open_model(name)
    trainer = rw.parallelize(model, rw.init(rw.Layout(dp=-1), device="cpu"), ADAMW, zero=3, weights=weights)
    trainer.step(BATCH)
    return {"rankwise": lambda: trainer.save_in_background(folder, keep=1).wait}


def fsdp2(name, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*find_all_blocks(model), model):
        fully_shard(module, mesh=mesh)
    optimizer = ADAMW(model.parameters())
    model(**BATCH).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    group = dist.new_group(backend="gloo")
    cached = staging.DefaultStager(staging.StagingOptions(False, False, False, False))

    def save(**options):
        state = dict(zip(["model", "optimizer"], state_dict.get_state_dict(model, optimizer), strict=True))
        return dcp.async_save(state, checkpoint_id=folder, process_group=group, **options).result

    return {"async_save": save, "async_save, cached": lambda: save(async_stager=cached)}


def waits(contender, name, folder, rounds):
    seconds = {}
    for label, save in contender(name, folder).items():
        for _ in range(rounds):
            dist.barrier()
            began = time.perf_counter()
            finish = save()
            waited = time.perf_counter() - began
            finish()
            times = torch.tensor([waited, time.perf_counter() - began])
            dist.all_reduce(times, dist.ReduceOp.MAX)
            seconds.setdefault(label, []).append(times.tolist())
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["distilbert/distilgpt2"])
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in arguments.models:
        local = Path(transformers.utils.cached_file(name, "model.safetensors")).parent
        with tempfile.TemporaryDirectory() as root:
            seconds = launch.run(waits, rankwise, local, Path(root), arguments.rounds, ranks=2)
        with tempfile.TemporaryDirectory() as root, mock.patch.object(resources, "keep_freed_memory", lambda: None):
            seconds |= launch.run(waits, fsdp2, local, Path(root), arguments.rounds, ranks=2, backend="gloo")
        print(f"| {name}, seconds | First wait | Later waits | Until on disk |\n|---|---|---|---|")
        for label, (first, *later) in seconds.items():
            waited, whole = map(statistics.median, zip(*later, strict=True))
            print(f"| {label} | {first[0]:.2f} | {waited:.2f} | {whole:.2f} |", flush=True)


if __name__ == "__main__":
    main()
