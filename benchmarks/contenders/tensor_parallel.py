"""transformers' own tensor parallel and ours, in training and, for `decoding.py`, in generation."""

import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
import transformers
from transformers.distributed import DistributedConfig

from benchmarks.contenders import Contender, parallelized
from benchmarks.workloads import ADAMW, share
from rankwise.generate import Request, generate_ids, load_shard
from rankwise.hf.loading import open_model

PROMPT_LENGTH = 8


def _load(workload, folder, split, axes=("tp_size",)):
    options = {"distributed_config": DistributedConfig(**dict.fromkeys(axes, workload.ranks))} if split else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="auto", **options)


def transformers_training(workload, axes=("tp_size",)):
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        folders = [folder]
        workload.new_model().save_pretrained(folder)  # only rank 0 writes
        dist.broadcast_object_list(folders)
        model = _load(workload, folders[0], split=True, axes=axes).train()
        dist.barrier()
    # The fused optimizer cannot take plain tensors and those of different meshes in one group.
    by_mesh = {}
    for weight in model.parameters():
        by_mesh.setdefault(getattr(weight, "device_mesh", None), []).append(weight)
    optimizer = ADAMW([{"params": weights} for weights in by_mesh.values()])
    place = (dist.get_rank(), workload.ranks) if "fsdp_size" in axes else (0, 1)

    def step(batch):
        loss = model(**share(batch, *place)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def transformers_decoding(workload, split):
    model = _load(workload, workload.model, split)
    model = model if split else model.to(workload.device)

    def step(batch):
        prompt = batch["input_ids"][:, :PROMPT_LENGTH]
        # Its distributed tensors do not work in inference mode; `generate` itself turns gradients off.
        with torch.inference_mode(not split):
            ids = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=workload.seq)
        return ids[0, PROMPT_LENGTH:].sum().item()

    return step


def our_decoding(workload, own_kernel=True):
    model, weights = open_model(workload.model)
    split = load_shard(model, weights, torch.device(workload.device), workload.config().dtype, own_kernel)
    return lambda batch: sum(
        generate_ids(model, split, batch["input_ids"][:, :PROMPT_LENGTH], Request("", workload.seq))
    )


CONTENDERS = {
    "transformers-tp": Contender(transformers_training),
    "tp": parallelized({"tp": -1}),
    "decode-one": Contender(partial(transformers_decoding, split=False), ranks=1),
    "decode-one-threaded": Contender(partial(transformers_decoding, split=False), ranks=1, threads=os.cpu_count()),
    "decode-transformers-tp": Contender(partial(transformers_decoding, split=True)),
    "decode-tp1": Contender(our_decoding, ours=True, ranks=1, threads=os.cpu_count()),
    "decode-tp-stock": Contender(partial(our_decoding, own_kernel=False), ours=True),
    "decode-tp": Contender(our_decoding, ours=True),
}
