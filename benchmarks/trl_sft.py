"""The peer of benchmarks.chat: TRL's SFTTrainer on every core, with no gradient checkpointing."""

import json
import os
import sys
from types import SimpleNamespace

import torch
from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

run = SimpleNamespace(**json.loads(sys.argv[1]))
torch.set_num_threads(len(os.sched_getaffinity(0)))
config = SFTConfig(
    output_dir=run.out,
    num_train_epochs=1,
    max_length=run.seq,
    packing=run.packed,
    per_device_train_batch_size=run.batch,
    train_sampling_strategy="random" if run.packed else "group_by_length",
    assistant_only_loss=True,
    learning_rate=run.lr,
    lr_scheduler_type="constant",
    optim="adamw_torch_fused",
    bf16=run.bf16,
    # A frozen model needs no fp32 copy.
    model_init_kwargs={"dtype": torch.bfloat16 if run.bf16 and run.lora else torch.float32},
    gradient_checkpointing=False,
    use_cpu=True,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
)
lora = LoraConfig(task_type="CAUSAL_LM", r=run.lora, lora_alpha=2 * run.lora, target_modules="all-linear")
chats = load_dataset("json", data_files=run.data, split="train")
trainer = SFTTrainer(run.model, config, train_dataset=chats, peft_config=lora if run.lora else None)
trainer.train()
trainer.save_model()
