"""torch's own pipeline schedules, over hand-written Llama and GPT-2 stages cut as evenly as ours, and our pipelines."""

from functools import partial

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.contenders import Contender, parallelized
from benchmarks.workloads import ADAMW
from rankwise.parallel.pipeline import preview
from rankwise.schedules import KINDS
from rankwise.train.settings import complete_plan


class LlamaStage(nn.Module):
    def __init__(self, model, blocks, first, last):
        super().__init__()
        self.embed = model.model.embed_tokens if first else nn.Identity()
        self.blocks, self.rotary = model.model.layers[blocks.start : blocks.stop], model.model.rotary_emb
        self.finish = nn.Sequential(model.model.norm, model.lm_head) if last else nn.Identity()

    def forward(self, inputs):
        hidden = self.embed(inputs)
        tables = self.rotary(hidden, torch.arange(hidden.shape[1], device=hidden.device)[None])
        for block in self.blocks:
            hidden = block(hidden, position_embeddings=tables)
        return self.finish(hidden)


class GPT2Stage(nn.Module):
    def __init__(self, model, blocks, first, last):
        super().__init__()
        body = model.transformer
        self.embed = nn.ModuleList([body.wte, body.wpe, body.drop]) if first else None
        self.rest = nn.Sequential(*body.h[blocks.start : blocks.stop], *[body.ln_f, model.lm_head] * last)

    def forward(self, inputs):
        if self.embed:
            tokens, positions, drop = self.embed
            inputs = drop(tokens(inputs) + positions(torch.arange(inputs.shape[1], device=inputs.device)))
        return self.rest(inputs)


def next_token_loss(logits, labels):
    targets = nn.functional.pad(labels[:, 1:], (0, 1), value=-100)
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def stock(kind, workload):
    from torch.distributed import pipelining

    model, rank, ranks = workload.new_model(), dist.get_rank(), workload.ranks
    cuts = preview(model, complete_plan(model, None, 1, ranks, False), ranks, kind, workload.microbatches)[rank].blocks
    count = ranks * len(cuts)
    numbers = [rank, count - 1 - rank][: len(cuts)]
    make = GPT2Stage if model.config.model_type == "gpt2" else LlamaStage
    parts = [make(model, blocks, n == 0, n == count - 1) for n, blocks in zip(numbers, cuts, strict=True)]
    device = torch.device(workload.device)
    stages = [pipelining.PipelineStage(part, n, count, device) for n, part in zip(numbers, parts, strict=True)]
    if kind == "1f1b":
        schedule = pipelining.Schedule1F1B(stages[0], workload.microbatches, next_token_loss)
    else:
        schedule = pipelining.ScheduleZBVZeroBubble(stages, workload.microbatches, next_token_loss)
    optimizer = ADAMW(nn.ModuleList(parts).parameters())
    # Without this sum, torch's pipelines train the two copies of a tied embedding apart.
    ends = dist.new_group([0, ranks - 1]) if kind == "1f1b" and model.config.tie_word_embeddings else None
    tied = model.get_input_embeddings().weight if ends and rank in (0, ranks - 1) else None
    del model

    def step(batch):
        inputs, losses = [batch["input_ids"]] if rank == 0 else [], []
        ending = {"target": batch["labels"], "losses": losses} if count - 1 in numbers else {}
        schedule.step(*inputs, **ending, return_outputs=False)
        if tied is not None:
            dist.all_reduce(tied.grad, group=ends)
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean().item() if losses else None

    return step


CONTENDERS = {
    "stock-1f1b": Contender(partial(stock, "1f1b"), imports=("torch.distributed.pipelining",)),
    "stock-zbv": Contender(partial(stock, "zb-v"), imports=("torch.distributed.pipelining",)),
    "pp": parallelized({"pp": -1}),
    **{f"pp-{kind}": parallelized({"pp": -1}, schedule=kind) for kind in KINDS},
}
