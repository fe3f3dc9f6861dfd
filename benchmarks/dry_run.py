"""Compare the memory that `rankwise train --dry-run` predicts for each rank with what a real run then uses.

    python -m benchmarks.dry_run [NUMBER ...]

A rank's use is its highest PSS during three steps, above that after the same steps on a tiny model.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import asdict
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
]


def pss():
    return psutil.Process().memory_full_info().pss


def train(folder, workload, layout, settings):
    mesh = rw.init(layout, device="cpu")
    model, weights = open_model(folder)
    trainer = rw.parallelize(model, mesh, ADAMW, weights=weights, schedule="zb-h1", **asdict(settings))
    for _, batch in zip(range(3), workload.batches(), strict=False):
        trainer.step(share(batch, mesh.rank("dp"), mesh.size("dp")))
    used = pss()
    dist.barrier()
    return used


def used_bytes(folders, workloads, layout, settings):
    peak = bare = train(folders[0], workloads[0], layout, settings)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train, folders[1], workloads[1], layout, settings)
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
        for name, batch, seq, axes, settings in [CASES[int(number)] for number in sys.argv[1:]] or CASES:
            layout = rw.Layout(**axes)
            workloads = [Workload("llama-tiny", batch, 4, 1, 2, "cpu"), Workload(name, batch, seq, 1, 2, "cpu")]
            folders = [saved(workload, root) for workload in workloads]
            used = launch.run(used_bytes, folders, workloads, layout, settings, ranks=layout.world_size)
            predicted = estimate(
                build_model(folders[1]),
                layout,
                settings,
                sequences=batch,
                length=seq,
                schedule="zb-h1",
                shares_host=True,
            )
            changed = {key: value for key, value in asdict(settings).items() if value != getattr(Settings(), key)}
            print(f"{name}, {batch} x {seq}, {layout.spec()}, {changed}")
            for memory, real in zip(predicted, used[:: len(used) // len(predicted)], strict=True):
                print(
                    f"  predicted {memory.total / 1e6:.0f} MB, used {real / 1e6:.0f} MB: {memory.total / real - 1:+.0%}"
                )


if __name__ == "__main__":
    main()
