"""Time from a file to tokens on disk, beside the usual `datasets.map` recipe. Nothing is cached for either."""

import argparse
import os
import tempfile
import time
from pathlib import Path

import datasets
from rich.console import Console
from rich.table import Table
from transformers import AutoTokenizer

from benchmarks.corpora import write_corpus
from rankwise.data.corpus import open_corpus


def ours(path, tokenizer, cache):
    os.environ["RANKWISE_TOKENS"] = cache
    open_corpus([path], "text", tokenizer, lambda _: None)


def with_datasets(path, tokenizer, cache, processes):
    """Only the recipe's first pass. Its second, which joins the rows and cuts them to length, would add to this."""
    if path.suffix == ".jsonl":
        rows = datasets.Dataset.from_json(str(path), cache_dir=cache)
    else:
        rows = datasets.Dataset.from_text(str(path), cache_dir=cache, sample_by="paragraph")

    def tokenize(batch):
        return tokenizer(batch["text"], return_attention_mask=False, verbose=False)

    os.environ["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
    rows.map(tokenize, batched=True, num_proc=processes, remove_columns=["text"])
    del os.environ["TOKENIZERS_PARALLELISM"]


def seconds(contender, path, model, *arguments):
    tokenizer = AutoTokenizer.from_pretrained(model)  # A used one has a warm cache of its own.
    with tempfile.TemporaryDirectory() as cache:
        began = time.perf_counter()
        contender(path, tokenizer, cache, *arguments)
        return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"])
    parser.add_argument("--megabytes", type=float, default=10)
    options = parser.parse_args()
    datasets.disable_progress_bars()
    columns = "rankwise MB/s", "map, threads", "map, processes", "speed-up"
    table = Table("tokenizer", "file", *columns, title=f"{options.megabytes:g} MB", box=None)
    with tempfile.TemporaryDirectory() as folder:
        paths = [write_corpus(Path(folder, name), options.megabytes) for name in ("a.txt", "a.jsonl")]
        for model in options.models:
            for path in paths:
                own = seconds(ours, path, model)
                peers = [seconds(with_datasets, path, model, processes) for processes in (None, os.cpu_count())]
                rates = (f"{options.megabytes / each:.1f}" for each in (own, *peers))
                table.add_row(model, path.suffix, *rates, f"{min(peers) / own:.1f}x")
    Console(width=120).print(table)


if __name__ == "__main__":
    main()
