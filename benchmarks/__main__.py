"""`make bench`: every benchmark in docs/benchmarks.md, one after another. Run it on an otherwise idle machine.

    python -m benchmarks                  # everything, which takes hours on 2 cores
    python -m benchmarks backend zero     # some parts; the same as: make bench ONLY="backend zero"

The hosts benchmark needs root and the architecture sweep is not about speed, so neither is run from here.
"""

import subprocess
import sys

SMALL_AND_LARGE = "--model llama-42m llama-deep distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M"
PARTS = {
    "commands": ["commands", "schedule_search"],
    "backend": ["collectives peers others overhead crowded startup", "checking"],
    "zero": [
        f"training ddp ddp/rankwise fsdp2-kept fsdp2-kept/rankwise trainer3/mkl trainer3 {SMALL_AND_LARGE}",
        f"training deepspeed0 deepspeed0/rankwise deepspeed3 deepspeed3/rankwise trainer3 {SMALL_AND_LARGE}",
        f"training ddp zero0 fsdp2-kept trainer3 --batch 16 --steps 3 {SMALL_AND_LARGE}",
        f"training fsdp2 zero3 trainer3 --memory --steps 1 {SMALL_AND_LARGE}",
        "training fsdp2-bf16 zero3-bf16 trainer3-bf16",
    ],
    "steps": ["steps --scale 0.15"],  # all contenders are in memory at once
    "attention": ["attention"],
    "pipeline": [
        "training stock-zbv stock-zbv/rankwise stock-1f1b pp/mkl pp --batch 16 --model llama-42m distilbert/distilgpt2",
        "pipeline_memory",
    ],
    "tensor": [
        "training transformers-tp transformers-tp/rankwise tp/mkl tp --batch 2 16 --warmup 3",
        "decoding",
        "decoding one-threaded llama.cpp tp tp1 --model HuggingFaceTB/SmolLM2-135M",
    ],
    "context": ["context"],
    "experts": ["training transformers-ep transformers-ep-tp ep --model qwen3-moe-24 olmoe-64 --batch 4 --seq 448"],
    "train": [
        "startup --models distilbert/distilgpt2 HuggingFaceTB/SmolLM2-135M",
        "tokenizing",
        "checkpoints",
        "saving",
        "restarts recovery",
        "restarts speed",
        "dry_run",
        "scaling",
    ],
    "chat": ["chat"],
    "scripts": ["scripts sft dpo"],
    "muon": ["muon"],
    "host-cost": ["host_cost"],
    "chart": ["chart"],
}


def main():
    chosen = sys.argv[1:] or PARTS
    if unknown := [name for name in chosen if name not in PARTS]:
        sys.exit(f"There is no part called {unknown[0]}. Choose from {', '.join(PARTS)}.")
    failed = []
    for line in (line for name in chosen for line in PARTS[name]):
        print(f"\n$ python -m benchmarks.{line}", flush=True)
        if subprocess.run([sys.executable, "-m", *f"benchmarks.{line}".split()]).returncode:
            failed.append(line)
    if failed:
        sys.exit(f"Failed: {'; '.join(failed)}")


if __name__ == "__main__":
    main()
