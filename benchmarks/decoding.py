"""Time greedy decoding with `rankwise generate`'s model beside one process and transformers' tensor parallel.

    python -m benchmarks.decoding
    python -m benchmarks.decoding one one-threaded tp --model HuggingFaceTB/SmolLM2-135M

Each contender has its own ranks, with one thread each, and they take turns on the same prompts. Ratios are to the first
contender. `tp-stock` is ours with torch's matrix-vector product, which the peers use, and `tp1` is ours on one rank.
"""

import argparse
import statistics
import tempfile
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import transformers
from rich.console import Console
from rich.table import Table

from benchmarks.teams import Team
from benchmarks.workloads import Workload

_CONTENDERS = ["one", "one-threaded", "transformers-tp", "tp1", "tp-stock", "tp"]
# Head counts that transformers can split.
_DEFAULT = dict(hidden_size=768, intermediate_size=2048, num_attention_heads=12, num_key_value_heads=4)


def save_model(name, folder):
    """Random weights, which take as long as trained ones, and no end-of-text token to stop a run early."""
    config = (
        transformers.AutoConfig.from_pretrained(name)
        if name
        else transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=12, **_DEFAULT)
    )
    torch.set_num_threads(1)  # ranks are forked from this process
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    model.save_pretrained(folder)
    return model.num_parameters()


def time_turns(names, workload, folder, turns):
    with ExitStack() as stack:
        teams = [stack.enter_context(closing(Team(f"decode-{name}", workload, folder, True))) for name in names]
        rounds = [[team.advance() for team in teams] for _ in range(2 + turns)]  # load, warm up, then time
    return list(zip(*rounds[2:], strict=True)), [team.loss for team in teams]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=_CONTENDERS, help=", ".join(_CONTENDERS))
    parser.add_argument("--model", help="a hub name; by default a 125M-parameter Llama")
    for name, default in dict(tokens=32, ranks=2, turns=3).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(str(Path(folder, "model")), 1, options.tokens, 1, options.ranks, options.device)
        count = save_model(options.model, workload.model)
        seconds, token_sums = time_turns(options.contenders, workload, folder, options.turns)
    title = f"{options.model or 'Llama'}, {count / 1e6:.0f}M parameters"
    table = Table("contender", "tokens/s (median)", "least", "most", "speed-up", "same tokens", title=title, box=None)
    for name, times, token_sum in zip(options.contenders, seconds, token_sums, strict=True):
        rates = [options.tokens / time for time in (statistics.median(times), max(times), min(times))]
        speed_up = statistics.median(seconds[0]) / statistics.median(times)
        table.add_row(name, *(f"{figure:.3g}" for figure in (*rates, speed_up)), str(token_sum == token_sums[0]))
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
