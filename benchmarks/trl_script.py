"""A plain TRL script, which knows nothing of rankwise: trl_script.py sft|dpo MODEL ROWS OUT fp32|bf16."""

import json
import os
import random
import sys
from pathlib import Path

import trl
from datasets import Dataset

kind, model, rows, out, precision = sys.argv[1:]
words, draw = random.__doc__.split(), random.Random(0)


def turn(role, most):
    return [{"role": role, "content": " ".join(draw.choices(words, k=draw.randint(most // 4, most)))}]


settings = dict(
    output_dir=out,
    use_cpu=True,
    bf16=precision == "bf16",
    gradient_checkpointing=False,
    num_train_epochs=1,
    per_device_train_batch_size=8 // int(os.environ.get("WORLD_SIZE", 1)),
    ddp_find_unused_parameters=False,
    logging_steps=1,  # without a log entry, the final loss is rank 0's alone
    save_strategy="no",
    report_to=[],
    disable_tqdm=True,
)
if kind == "sft":
    data = [{"messages": turn("user", 40) + turn("assistant", 60)} for _ in range(int(rows))]
    trainer = trl.SFTTrainer(model, trl.SFTConfig(**settings), train_dataset=Dataset.from_list(data))
else:
    data = [
        {"prompt": turn("user", 16), "chosen": turn("assistant", 24), "rejected": turn("assistant", 24)}
        for _ in range(int(rows))
    ]
    trainer = trl.DPOTrainer(model, args=trl.DPOConfig(**settings), train_dataset=Dataset.from_list(data))
metrics = trainer.train().metrics
if trainer.is_world_process_zero():
    Path(out, "metrics.json").write_text(json.dumps(metrics))
trainer.accelerator.end_training()  # Gloo may abort at exit if its group is still open
