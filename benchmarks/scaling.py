"""Time and memory at ten times the corpus, steps, parameters and groups, and memory along 2,000 steps.

Each job is forked after the imports. Its memory is the highest PSS over all its processes, above that of the imports.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import tempfile
import time
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
import transformers
from rich.console import Console
from rich.table import Table
from tokenizers import ByteLevelBPETokenizer

from benchmarks.corpora import documents, write_chats, write_corpus
from rankwise.backend.shm.kernels.compiled import load_kernels
from rankwise.cli import app, train_display  # noqa: F401  (what `train` imports)
from rankwise.distributed import launch

VOCABULARY = 1024
STEPS = 2000
CHAT_TEMPLATE = (
    "{% for each in messages %}{{ each.role }}: {{ each.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_model(folder, width, layers):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY, hidden_size=width, intermediate_size=4 * width, num_hidden_layers=layers,
        num_attention_heads=2,
    )  # fmt: skip
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    engine = ByteLevelBPETokenizer()
    engine.train_from_iterator(documents(0.1), VOCABULARY, special_tokens=["<end>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=engine._tokenizer, chat_template=CHAT_TEMPLATE)
    tokenizer.save_pretrained(folder)


def train(flags, *, model="small", data="small.txt", steps=1, seq=16):
    words = f"train --model {model} --data {data} --steps {steps} --batch 2 --seq {seq} --device cpu --log log {flags}"
    with open(os.devnull, "w") as sys.stdout:
        sys.exit(app.run(words.split()))


def use_groups(count):
    for group in [dist.new_group() for _ in range(count)]:
        dist.all_reduce(torch.ones(1 << 18), group=group)
    time.sleep(0.1)  # long enough to be sampled


def megabytes(kind="pss"):
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += getattr(process.memory_full_info(), kind)
    return total / 1e6


def measure(job):
    """The job's seconds, and samples of (steps done, megabytes, resident megabytes)."""
    log, process = Path("log"), multiprocessing.get_context("fork").Process(target=job)
    log.write_bytes(b"")
    bare, samples, began = megabytes(), [], time.perf_counter()
    process.start()
    while process.is_alive():
        samples.append((log.read_bytes().count(b"\n"), megabytes() - bare, megabytes("rss")))
        process.join(min(0.5, 0.05 + (time.perf_counter() - began) / 20))
    if process.exitcode:
        raise SystemExit("A job failed; its error is above.")
    return time.perf_counter() - began, samples


def pairs_of_jobs(flags, size):
    """Each job, and one ten times its size."""
    for layers in (1, 10):
        save_model(f"{layers}-layers", 512, 2 * layers)
    sizes = f"{size:g}, {10 * size:g} MB"
    texts = [write_corpus(Path(f"{n}.txt"), n) for n in (size, 10 * size)]
    chats = [write_chats(Path(f"{n}.jsonl"), n) for n in (size, 10 * size)]
    keep = f"{flags} --save-every 2 --out out --overwrite"
    return {
        f"corpus: {sizes}": [partial(train, flags, data=path) for path in texts],
        f"corpus of chats: {sizes}": [partial(train, flags, seq=512, data=path) for path in chats],
        "parameters: 9, 85 M": [partial(train, keep, model=f"{n}-layers", steps=2) for n in (1, 10)],
        "groups: 4, 40": [partial(launch.run, use_groups, count, ranks=2) for count in (4, 40)],
        f"steps: {STEPS // 10}, {STEPS}": [partial(train, flags, steps=steps) for steps in (STEPS // 10, STEPS)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flags", default="--dp 2", help="for rankwise train, such as --flags='--pp 2'")
    parser.add_argument("--only", default="", choices=["corpus", "parameters", "groups", "steps"])
    parser.add_argument("--megabytes", type=float, default=4, help="of the smaller corpus")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # Threads started here would be missing in the forked jobs.
    torch.set_num_threads(1)
    table = Table("job", "seconds", "x", "megabytes", "x", box=None)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        save_model("small", 32, 2)
        write_corpus(Path("small.txt"), 0.5)
        pairs = pairs_of_jobs(options.flags, options.megabytes)
        jobs = {name: pair for name, pair in pairs.items() if name.startswith(options.only)}
        os.environ.update(RANKWISE_TOKENS=folder, TOKENIZERS_PARALLELISM="true")
        load_kernels()
        gc.freeze()
        measure(partial(train, options.flags))  # tokenises the small text
        for name, pair in jobs.items():
            times, samples = zip(*map(measure, pair), strict=True)
            peaks = [max(size for _, size, _ in each) for each in samples]
            table.add_row(name, *(c for a, b in (times, peaks) for c in (f"{a:.1f}, {b:.1f}", f"{b / a:.1f}")))
    Console(width=120).print(table)
    if along := [sample for sample in samples[1] if STEPS // 20 <= sample[0] < STEPS]:
        # PSS also rises as a rank writes to pages that it inherited. RSS rises only with new memory.
        table = Table("step", "megabytes", "RSS over all processes", box=None)
        for step, size, resident in [*along[: -1 : len(along) // 4 + 1], along[-1]]:
            table.add_row(str(step), f"{size:.1f}", f"{resident:.1f}")
        Console().print(table)


if __name__ == "__main__":
    main()
