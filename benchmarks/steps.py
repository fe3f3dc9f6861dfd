"""Training steps at real sizes, with AdamW and clipping: rankwise at 2 ranks beside eager and compiled PyTorch.

    python -m benchmarks.steps                                      # every row, with the default contenders
    python -m benchmarks.steps lora long --contenders eager-fp32 rankwise-bf16
    python -m benchmarks.steps --small                              # two blocks and no compiled peers, as a check

Contenders run one at a time, on the same weights and batches. A step's arithmetic is that of its matmuls, with causal
attention and only the chosen experts. The matmul rate is the best of torch's and ours on one core, times the ranks.
Without bf16 instructions torch's bf16 is many times slower than its fp32, so there bf16 peers run only when named.
"""

import argparse
import json
import statistics
import tempfile
import time
import timeit
import warnings
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import peft
import torch
import transformers
from rich.console import Console
from rich.table import Table

from benchmarks.contenders.steps import CONTENDERS
from benchmarks.training import measure_memory, preload, time_steps
from benchmarks.workloads import Workload
from rankwise.hf.models import HF_LAYERS
from rankwise.ops.matmul import has_fast_bf16, matmul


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
PEERS = ("eager", "compiled", "ddp-eager", "ddp-compiled")


@dataclass(frozen=True)
class Step(Workload):
    lora: int = 0
    small: bool = False

    def config(self):
        kind, sizes = MODELS[self.model]
        sizes = sizes | ({"num_hidden_layers": 2, "vocab_size": 1024} if self.small else {})
        tokens = dict(bos_token_id=1, eos_token_id=2, pad_token_id=None)
        return transformers.AutoConfig.for_model(kind, max_position_embeddings=4096, use_cache=False, **tokens, **sizes)

    def new_model(self):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(self.config(), dtype=torch.float32)
        if self.lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=self.lora, target_modules="all-linear"))
        return model.train()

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


def matmul_rate():
    """The best FLOP/s of one core on a large square matrix."""
    fp32, bf16 = (torch.ones(1536, 1536, dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    calls = [partial(torch.mm, fp32, fp32), partial(matmul, fp32, fp32), partial(matmul, bf16, bf16)]
    return (
        2 * len(fp32) ** 3 / min(min(timeit.repeat(call, timer=time.thread_time, number=1, repeat=4)) for call in calls)
    )


def measure(name, workload, options):
    with tempfile.TemporaryDirectory() as timing, tempfile.TemporaryDirectory() as weighing:
        result = time_steps([name], workload, timing, options)[name]
        if options.memory:
            brief = argparse.Namespace(warmup=1, steps=1)
            result["megabytes"] = measure_memory(name, workload, weighing, brief)["megabytes"][0]
    return result


def show(row, workload, results, rate):
    least = workload.matmul_flops() / workload.ranks / rate
    seconds = {name: statistics.median(result["seconds"]) for name, result in results.items()}
    peers = [name for name in results if not CONTENDERS[name].ours] or list(results)
    fastest, leanest = min(seconds[name] for name in peers), min(results[name].get("megabytes", 0) for name in peers)
    table = Table(
        *("contender", "seconds", "over the fastest peer", "of the matmul rate", "MB", "of the leanest peer", "loss"),
        title=f"{row}: {workload.model}, {workload.batch} x {workload.seq} tokens",
        caption=f"At {rate / 1e9:.0f} GFLOP/s a core, the arithmetic alone takes {least:.3g} s.",
        box=None,
    )
    for name, result in results.items():
        speed = f"{seconds[name]:.3f}", f"{fastest / seconds[name]:.2f}x", f"{least / seconds[name]:.0%}"
        memory = (f"{result['megabytes']:.0f}", f"{result['megabytes'] / leanest:.2f}x") if leanest else ("", "")
        table.add_row(name, *speed, *memory, f"{result['loss']:.4f}")
    Console(width=120).print(table)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", default=list(ROWS), help=", ".join(ROWS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, metavar="NAME", help=", ".join(CONTENDERS))
    parser.add_argument("--model", nargs="+", choices=MODELS, help="in place of each row's two")
    for name, default in dict(ranks=2, steps=3, warmup=2).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="skip the second run, which finds PSS")
    parser.add_argument("--small", action="store_true", help="each row's first model, cut down, for one step")
    parser.add_argument("--json", type=Path, help="also write every sample here")
    parser.set_defaults(tune_malloc=True)
    options = parser.parse_args()
    if unknown := [row for row in options.rows if row not in ROWS]:
        parser.error(f"unknown row {unknown[0]}; choose from {', '.join(ROWS)}")
    if options.small:
        options.steps, options.warmup, options.memory = 1, 1, False
    precisions = ("bf16", "fp32") if has_fast_bf16() else ("fp32",)
    peers = [f"{peer}-{precision}" for peer in PEERS[: 1 if options.small else None] for precision in precisions]
    options.contenders = options.contenders or [*peers, "rankwise-bf16", "rankwise-fp32"]
    return options


def main():
    options = parse_arguments()
    warnings.simplefilter("ignore", FutureWarning)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)  # ranks are forked from this process
    rate, runs = matmul_rate(), []
    for row in options.rows:
        models, batch, seq, lora = ROWS[row]
        for model in options.model or models[: 1 if options.small else None]:
            workload = Step(
                model, batch, seq // (4 if options.small else 1), 4, options.ranks, "cpu", lora, options.small
            )
            preload(options.contenders, [workload])
            results = {name: measure(name, workload, options) for name in options.contenders}
            show(row, workload, results, rate)
            runs.append({"row": row, "workload": asdict(workload), "matmul_rate": rate, "results": results})
            if options.json:
                options.json.write_text(json.dumps(runs, indent=1))


if __name__ == "__main__":
    main()
