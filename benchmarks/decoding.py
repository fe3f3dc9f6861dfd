"""Time greedy decoding with `rankwise generate`'s model beside one process, transformers' tp and llama.cpp.

    python -m benchmarks.decoding
    python -m benchmarks.decoding one-threaded llama.cpp tp --model HuggingFaceTB/SmolLM2-135M

Each contender has its own ranks, with one thread each, and they take turns on the same prompts. `one-threaded` and
llama.cpp are one process with a thread for each core. `tp-stock` is ours with torch's kernels, which transformers uses,
and `tp1` is ours on one rank with every core, which is the default. Ratios are to the first contender.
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

from benchmarks import llama_cpp
from benchmarks.contenders.tensor_parallel import PROMPT_LENGTH
from benchmarks.teams import Team
from benchmarks.workloads import Workload

_LLAMA_CPP = "llama.cpp"
_PEERS = ["one-threaded", "one", "transformers-tp", "transformers-tp/rankwise", _LLAMA_CPP]
_CONTENDERS = [*_PEERS, "tp1", "tp-stock", "tp"]
_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# Head counts that transformers can split.
_DEFAULT = dict(hidden_size=768, intermediate_size=2048, num_attention_heads=12, num_key_value_heads=4)


def random_model(name, dtype):
    """Random weights, which take as long as trained ones, and no end-of-text token to stop a run early."""
    config = (
        transformers.AutoConfig.from_pretrained(name)
        if name
        else transformers.LlamaConfig(vocab_size=32000, num_hidden_layers=12, **_DEFAULT)
    )
    torch.set_num_threads(1)  # ranks are forked from this process
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    return model


def time_turns(names, model, workload, folder, turns):
    """Each contender's seconds, and the sum of the tokens that it chose last."""
    teams = {}
    with ExitStack() as stack:
        for name in names:
            if name == _LLAMA_CPP:
                llama_cpp.write_gguf(model, model.dtype, path := Path(folder, "model.gguf"))
                teams[name] = llama_cpp.LlamaCpp(path, PROMPT_LENGTH, workload.seq)
            else:
                teams[name] = stack.enter_context(closing(Team(f"decode-{name}", workload, folder, True)))
                teams[name].advance()  # load
                teams[name].advance()  # warm up
        rounds = [{name: team.advance() for name, team in teams.items()} for _ in range(turns)]
    return {name: ([each[name] for each in rounds], team.loss) for name, team in teams.items()}


def show(title, tokens, results):
    table = Table("contender", "tokens/s (median)", "least", "most", "speed-up", "same tokens", title=title, box=None)
    first = statistics.median(next(iter(results.values()))[0])
    first_sum = next((token_sum for _, token_sum in results.values() if token_sum is not None), None)
    for name, (times, token_sum) in results.items():
        median = statistics.median(times)
        figures = tokens / median, tokens / max(times), tokens / min(times), first / median
        same = "not compared" if token_sum is None else str(token_sum == first_sum)
        table.add_row(name, *(f"{figure:.3g}" for figure in figures), same)
    Console(width=120).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("contenders", nargs="*", default=_CONTENDERS, help=", ".join(_CONTENDERS))
    parser.add_argument("--model", help="a hub name; by default a 125M-parameter Llama")
    for name, default in dict(tokens=32, ranks=2, turns=3).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--precision", choices=_DTYPES, default="fp32", help="of every contender's weights")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, names = random_model(options.model, _DTYPES[options.precision]), options.contenders
    if _LLAMA_CPP in names and not (options.device == "cpu" and llama_cpp.can_run(model.config)):
        print(f"llama.cpp is left out: it is run for a Llama on the CPU, with {llama_cpp.BINARY} on PATH.")
        names = [name for name in names if name != _LLAMA_CPP]
    with tempfile.TemporaryDirectory() as folder:
        workload = Workload(str(Path(folder, "model")), 1, options.tokens, 1, options.ranks, options.device)
        model.save_pretrained(workload.model)
        results = time_turns(names, model, workload, folder, options.turns)
    title = f"{options.model or 'Llama'}, {model.num_parameters() / 1e6:.0f}M parameters, {options.precision}"
    show(title, options.tokens, results)


if __name__ == "__main__":
    main()
