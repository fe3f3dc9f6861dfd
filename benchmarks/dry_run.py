"""Compare the memory that `rankwise train --dry-run` predicts for each rank with what a real run then uses.

    python -m benchmarks.dry_run [NUMBER ...]

A rank's use is its highest PSS during three steps, above that after the same steps on a tiny model.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
from functools import partial
from pathlib import Path

import psutil
import torch.distributed as dist
import transformers

import rankwise as rw
from benchmarks.workloads import ADAMW, Workload, share
from rankwise.distributed import launch
from rankwise.distributed.agreement import gather_from_all
from rankwise.hf.loading import build_model, open_model
from rankwise.train.memory import estimate
from rankwise.train.run.optimizer import StackedMuon, hidden_matrices
from rankwise.train.settings import Settings

CASES = [
    ("llama-42m", 4, 128, dict(dp=2), Settings(zero=0)),
    ("llama-42m", 4, 128, dict(dp=2), Settings(zero=2, microbatches=2)),
    ("llama-42m", 4, 128, dict(dp=2), Settings(zero=3, precision="bf16")),
    ("llama-deep", 4, 256, dict(tp=2, dp=1), Settings()),
    ("llama-deep", 4, 256, dict(dp=2), Settings(zero=1, recompute=True)),
    ("llama-deep", 4, 256, dict(dp=1, pp=2), Settings(microbatches=4)),
    ("distilbert/distilgpt2", 2, 128, dict(dp=2), Settings(zero=3)),
    ("distilbert/distilgpt2", 2, 128, dict(tp=2, dp=1), Settings()),
    ("distilbert/distilgpt2", 2, 64, dict(dp=1, pp=2), Settings(microbatches=2)),
    ("llama-42m", 2, 64, dict(dp=2), Settings(zero=3), "muon"),
    ("llama-42m", 2, 64, dict(tp=2, dp=1), Settings(), "muon"),
    ("qwen3-moe-24", 2, 64, dict(dp=2), Settings(zero=1), "muon"),
]


def pss():
    return psutil.Process().memory_full_info().pss


def muon_and_adamw(model, parameters):
    hidden = hidden_matrices(model)
    others, matrices = ([each for each in parameters if (each in hidden) == side] for side in (False, True))
    return [ADAMW(others), StackedMuon(matrices)]


def train(folder, workload, layout, settings, muon):
    mesh = rw.init(layout, device="cpu")
    model, weights = open_model(folder)
    optimizer = partial(muon_and_adamw, model) if muon else ADAMW
    trainer = rw.parallelize(model, mesh, optimizer, weights=weights, schedule="zb-h1", **asdict(settings))
    for _, batch in zip(range(3), workload.batches(), strict=False):
        trainer.step(share(batch, trainer.data_rank, trainer.data_size))
    used = pss()
    dist.barrier()
    return used


def used_bytes(folders, workloads, *job):
    peak = bare = train(folders[0], workloads[0], *job)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, folders[1], workloads[1], *job)
        while wait([run], timeout=0.1).not_done:
            peak = max(peak, pss())
    return gather_from_all(max(peak, run.result()) - bare)


def saved(workload, root):
    folder = Path(root, workload.model)
    if not folder.exists():
        transformers.AutoModelForCausalLM.from_config(workload.config()).save_pretrained(folder)
    return folder


def main():
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as root:
        for name, batch, seq, axes, settings, *muon in [CASES[int(number)] for number in sys.argv[1:]] or CASES:
            layout = rw.Layout(**axes)
            workloads = [Workload("llama-tiny", batch, 4, 1, 2, "cpu"), Workload(name, batch, seq, 1, 2, "cpu")]
            folders = [saved(workload, root) for workload in workloads]
            used = launch.run(used_bytes, folders, workloads, layout, settings, muon, ranks=layout.world_size)
            model = build_model(folders[1])
            predicted = estimate(
                model,
                layout,
                settings,
                sequences=batch,
                length=seq,
                schedule="zb-h1",
                muon_weights=hidden_matrices(model) if muon else set(),
                shares_host=True,
            )
            changed = {key: value for key, value in asdict(settings).items() if value != getattr(Settings(), key)}
            print(f"{name}, {batch} x {seq}, {layout.spec()}, {changed}", *muon)
            for memory, real in zip(predicted, used[:: len(used) // len(predicted)], strict=True):
                print(
                    f"  predicted {memory.total / 1e6:.0f} MB, used {real / 1e6:.0f} MB: {memory.total / real - 1:+.0%}"
                )


if __name__ == "__main__":
    main()
