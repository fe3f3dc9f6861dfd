"""What the scripts share. None of them imports rankwise."""

import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

MODEL, OUT = sys.argv[1:3]
ARGUMENTS = dict(
    output_dir=OUT,
    use_cpu=True,
    bf16=False,
    max_steps=3,
    per_device_train_batch_size=2,
    learning_rate=0.1,
    optim="sgd",
    logging_steps=1,
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)


def token_rows():
    return torch.randint(3, 60, (12, 16), generator=torch.Generator().manual_seed(0))


def sentences(seed):
    return [" ".join("abcdefgh"[index % 8] for index in row[: 4 + row[0] % 9]) for row in token_rows() + seed]


def report(losses, model):
    layers = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    found = dict(losses=losses, backend=dist.get_backend(), optimized=all("forward" in vars(each) for each in layers))
    if os.environ["RANK"] == "0":
        Path(OUT).mkdir(exist_ok=True)
        Path(OUT, "report.json").write_text(json.dumps(found))


def train(trainer):
    trainer.train()
    trainer.save_model()
    report([entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer.model)
