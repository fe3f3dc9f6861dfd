"""Time loading, saving, resuming and exporting at 2 ranks, beside FSDP2 with torch's distributed checkpoint on Gloo.

    python -m benchmarks.checkpoints [MODEL ...]

Both contenders run in the same ranks, in turn, with AdamW state and a warm page cache. The figures are medians of the
seconds until the slowest rank is done. Both sync their checkpoint files to disk; only rankwise syncs its export.
"""

import shutil
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint import state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import rankwise as rw
from benchmarks.workloads import ADAMW
from rankwise.distributed import launch
from rankwise.hf.blocks import find_all_blocks
from rankwise.hf.loading import open_model

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
ROUNDS = 3
BATCH = dict.fromkeys(["input_ids", "labels"], torch.arange(4)[None])


def rankwise(name, folder):
    model, weights = open_model(name)
    trainer = rw.parallelize(model, rw.init(rw.Layout(dp=-1), device="cpu"), ADAMW, zero=3, weights=weights)
    yield "load"
    trainer.step(BATCH)
    yield None
    trainer.save(folder / "checkpoint")
    yield "save"
    trainer.load(folder / "checkpoint")
    yield "resume"
    trainer.export(folder / "export")
    yield "export"


def fsdp2(name, folder):
    group = dist.new_group(backend="gloo")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in (*find_all_blocks(model), model):
        fully_shard(module, mesh=DeviceMesh.from_group(group, "cpu"))
    optimizer = ADAMW(model.parameters())
    yield "load"
    model(**BATCH).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    yield None
    state = dict(zip(["model", "optimizer"], state_dict.get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / "checkpoint", process_group=group)
    yield "save"
    dcp.load(state, checkpoint_id=folder / "checkpoint", process_group=group)
    state_dict.set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    yield "resume"
    options = state_dict.StateDictOptions(full_state_dict=True, cpu_offload=True)
    whole = state_dict.get_model_state_dict(model, options=options)
    if dist.get_rank() == 0:
        del whole["lm_head.weight"]  # tied
        model.save_pretrained(folder / "export", state_dict=whole)
    yield "export"


def time_phases(name, root):
    seconds = defaultdict(lambda: defaultdict(list))
    for _ in range(ROUNDS):
        for contender in (fsdp2, rankwise):
            dist.barrier()
            began = time.perf_counter()
            for phase in contender(name, root / "run"):
                dist.barrier()
                seconds[phase][contender.__name__].append(time.perf_counter() - began)
                began = time.perf_counter()
            if dist.get_rank() == 0:
                shutil.rmtree(root / "run")
    return {phase: [statistics.median(each) for each in times.values()] for phase, times in seconds.items() if phase}


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for name in sys.argv[1:] or MODELS:
        # A folder, so that neither contender waits for the hub.
        local = Path(transformers.utils.cached_file(name, "model.safetensors")).parent
        transformers.AutoConfig.from_pretrained(name)
        with tempfile.TemporaryDirectory() as root:
            figures = launch.run(time_phases, local, Path(root), ranks=2)
        print(f"{name}: seconds for FSDP2, seconds for rankwise, speed-up")
        for phase, (theirs, ours) in figures.items():
            print(f"  {phase:8}{theirs:7.2f}{ours:7.2f}{theirs / ours:7.2f}x", flush=True)


if __name__ == "__main__":
    main()
