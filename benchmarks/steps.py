"""Training steps at real sizes, with AdamW and clipping: rankwise at 2 ranks beside eager and compiled PyTorch.

    python -m benchmarks.steps                                      # every row, with the default contenders
    python -m benchmarks.steps lora long --contenders eager-fp32 rankwise-bf16
    python -m benchmarks.steps --scale 0.15                         # that share of the blocks and the vocabulary
    python -m benchmarks.steps --small                              # two blocks and no compiled peers, as a check

Contenders get the same weights and batches. Each first takes two steps alone with the default malloc, in which it
compiles and its memory is found. Then all keep freed memory, take steps in turn, and each one's best step counts.
torch.compile keeps its cache between runs (TORCHINDUCTOR_CACHE_DIR), and the first run takes minutes longer.

A step's arithmetic is that of its matmuls, with causal attention and only the chosen experts. The matmul rate is the
best of torch's and ours on one core in that precision, times the ranks. Without bf16 instructions torch's bf16 is many
times slower than its fp32, so there bf16 peers run only when named.
"""

import argparse
import json
import tempfile
import time
import timeit
import warnings
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import peft
import torch
import transformers

from benchmarks.contenders.steps import CONTENDERS
from benchmarks.teams import Team
from benchmarks.training import preload
from benchmarks.workloads import Workload
from rankwise.distributed.launch.resources import keep_freed_memory
from rankwise.hf.models import HF_LAYERS
from rankwise.ops.matmul import has_fast_bf16, matmul
from rankwise.tables import format_table


def _sizes(vocabulary, hidden, intermediate, blocks, heads, key_value_heads, **others):
    return dict(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_hidden_layers=blocks,
        num_attention_heads=heads,
        num_key_value_heads=key_value_heads,
        head_dim=hidden // heads,
        **others,
    )


MODELS = {
    "smollm2-135m": ("llama", _sizes(49152, 576, 1536, 30, 9, 3, tie_word_embeddings=True)),
    "qwen3-69m": ("qwen3", _sizes(16384, 768, 2048, 7, 12, 4)),
    "llama-42m": ("llama", _sizes(8192, 512, 2048, 8, 8, 8)),
    "gemma3-38m": ("gemma3_text", _sizes(32768, 512, 2048, 6, 4, 1, sliding_window=1024)),
    "mixtral-24x": ("mixtral", _sizes(8192, 512, 512, 4, 8, 4, num_local_experts=24, num_experts_per_tok=4)),
    "qwen3-64x": (
        "qwen3_moe",
        _sizes(32768, 512, 1024, 4, 8, 4, num_experts=64, num_experts_per_tok=8, moe_intermediate_size=256),
    ),
}
ROWS = {  # the models, sequences, their length, and the LoRA rank
    "dense": (("smollm2-135m", "qwen3-69m"), 4, 512, 0),
    "lora": (("smollm2-135m", "qwen3-69m"), 4, 512, 16),
    "long": (("llama-42m", "gemma3-38m"), 2, 4096, 0),
    "experts": (("mixtral-24x", "qwen3-64x"), 4, 512, 0),
}
LAYOUTS = {  # further contenders of a row
    "dense": ("rankwise-threads-bf16", "rankwise-tp-bf16", "rankwise-pp-bf16"),
    "experts": ("rankwise-ep-bf16",),
}
MEMORY_STEPS = 2
PEERS = ("eager", "compiled", "ddp-eager", "ddp-compiled")


@dataclass(frozen=True)
class Step(Workload):
    lora: int = 0
    small: bool = False
    scale: float = 1.0

    def config(self):
        kind, sizes = MODELS[self.model]
        whole = sizes["num_hidden_layers"]
        blocks = 2 if self.small else max(round(whole * self.scale), 2)
        # The vocabulary shrinks with the blocks, so that the head keeps its share of the work.
        vocabulary = 1024 if self.small else sizes["vocab_size"] * blocks // whole // 64 * 64
        if kinds := getattr(transformers.AutoConfig.for_model(kind, **sizes), "layer_types", None):
            sizes = sizes | {"layer_types": (kinds * blocks)[-blocks:]}  # only Gemma's last has no window
        sizes = sizes | {"num_hidden_layers": blocks, "vocab_size": vocabulary}
        tokens = dict(bos_token_id=1, eos_token_id=2, pad_token_id=None)
        return transformers.AutoConfig.for_model(kind, max_position_embeddings=4096, use_cache=False, **tokens, **sizes)

    def new_model(self):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(self.config(), dtype=torch.float32)
        if self.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=self.lora, target_modules="all-linear"))
        return model.train()

    def batches(self):
        for index, batch in enumerate(super().batches()):  # on each rank
            if index == MEMORY_STEPS:
                keep_freed_memory()
            yield batch

    def matmul_flops(self):
        """A product forward and two backward, or one for a frozen weight."""
        with torch.device("meta"):
            model, config = self.new_model(), self.config()
        linear = [each.weight for each in model.modules() if HF_LAYERS.output_dim(each) is not None]
        products = sum(weight.numel() * (2 + weight.requires_grad) for weight in linear)
        products += sum(
            3 * each[0].numel() * config.num_experts_per_tok for each in model.parameters() if each.ndim == 3
        )
        for kind in getattr(config, "layer_types", None) or [None] * config.num_hidden_layers:
            window = min(config.sliding_window if kind == "sliding_attention" else self.seq, self.seq)
            keys = window - window * (window - 1) / (2 * self.seq)
            products += 3 * 2 * keys * config.num_attention_heads * config.head_dim
        return 2 * self.batch * self.seq * products


def matmul_rates():
    """For each precision, the best FLOP/s of one core on a large square matrix."""

    def rate(multiply, dtype):
        matrix = torch.ones(1536, 1536, dtype=dtype)
        seconds = timeit.repeat(partial(multiply, matrix, matrix), timer=time.thread_time, number=1, repeat=6)
        return 2 * len(matrix) ** 3 / min(seconds)

    fp32 = max(rate(torch.mm, torch.float32), rate(matmul, torch.float32))
    return {"fp32": fp32, "bf16": max(fp32, rate(matmul, torch.bfloat16))}


def peak_megabytes(team):
    """The highest PSS in the first steps, above that of the same ranks before they built a model."""
    bare, samples = team.pss(), []
    team.advance()
    for _ in range(MEMORY_STEPS):
        team.advance(while_waiting=lambda: (samples.append(team.pss()), time.sleep(0.02)))
    return (max(samples) - bare) / 1e6


def measure(names, workload, steps):
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        results = {}
        for name in names:
            team = stack.enter_context(closing(Team(name, workload, folder, tune_malloc=False)))
            results[team] = {"megabytes": peak_megabytes(team), "seconds": []}
        for _ in range(steps):
            for team, result in results.items():
                result["seconds"].append(team.advance())
    return {team.name: result | {"loss": team.loss} for team, result in results.items()}


def show(row, workload, results, rates):
    config, flops = workload.config(), workload.matmul_flops()
    seconds = {name: min(result["seconds"]) for name, result in results.items()}
    peers = [name for name in results if not CONTENDERS[name].ours] or list(results)
    fastest, leanest = min(seconds[name] for name in peers), min(results[name]["megabytes"] for name in peers)
    lines = [
        ("contender", "seconds", "over the fastest peer", "of the matmul rate", "MB", "of the leanest peer", "loss")
    ]
    for name, result in results.items():
        least = flops / workload.ranks / rates[name.rpartition("-")[2]]
        speed = f"{seconds[name]:.3f}", f"{fastest / seconds[name]:.2f}x", f"{least / seconds[name]:.0%}"
        memory = f"{result['megabytes']:.0f}", f"{result['megabytes'] / leanest:.2f}x"
        lines.append((name, *speed, *memory, f"{result['loss']:.4f}"))
    title = (
        f"{row}: {workload.model} with {config.num_hidden_layers} blocks and a vocabulary of {config.vocab_size:,}, "
        f"{workload.batch} x {workload.seq} tokens, {flops / 1e9:.0f} GFLOP a step"
    )
    print("", title, *format_table(lines, "<>>>>>>"), sep="\n", flush=True)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--model", nargs="+", choices=MODELS, help="in place of each row's two")
    for name, default in dict(ranks=2, steps=3).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--scale", type=float, default=1.0, help="the share of each model to keep, at least two blocks")
    parser.add_argument("--small", action="store_true", help="each row's first model, cut down, for one step")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"unknown row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.small:
        options.steps = 1
    precisions = ("bf16", "fp32") if has_fast_bf16() else ("fp32",)
    peers = [f"{peer}-{precision}" for peer in PEERS[: 1 if options.small else None] for precision in precisions]
    options.defaults = [*peers, "rankwise-bf16", "rankwise-fp32"]
    return options


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # ranks are forked from this process
    rates, runs = matmul_rates(), []
    print("GFLOP/s of one core:", ", ".join(f"{rate / 1e9:.0f} in {name}" for name, rate in rates.items()))
    for row in options.rows:
        models, batch, seq, lora = ROWS[row]
        names = options.contenders or [*options.defaults, *LAYOUTS.get(row, ())]
        for model in options.model or models[: 1 if options.small else None]:
            length = seq // 4 if options.small else seq
            workload = Step(model, batch, length, 4, options.ranks, "cpu", lora, options.small, options.scale)
            preload(names, [workload])
            results = measure(names, workload, options.steps)
            show(row, workload, results, rates)
            runs.append({"row": row, "workload": asdict(workload), "matmul_rates": rates, "results": results})
            if options.json:
                options.json.write_text(json.dumps(runs, indent=1))


if __name__ == "__main__":
    main()
