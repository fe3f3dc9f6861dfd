"""What `rankwise train` shows of its data: the counts of examples, and --preview."""

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

import numpy as np
from rich.console import Console
from rich.text import Text

from rankwise.data.batches import Dataset
from rankwise.data.examples import TOKEN, TRAINED
from rankwise.hf.loading import build_model
from rankwise.tables import format_table
from rankwise.train.run.data import DataOpener, RunData, counts_of, tokenizer_of
from rankwise.train.run.options import Options

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def data_settings(options: Options, data: RunData) -> Iterator[tuple[str, str]]:
    others = f" and {len(options.data) - 1:,} more" if options.data[1:] else ""
    counts = counts_of(data.training)
    tokens = f"{counts['tokens']:,} tokens, {counts['trained']:,} trained"
    yield "data", f"{options.data[0]}{others}: {tokens}, packing {options.packing}, seed {options.seed}"
    if counts["examples"]:
        yield "examples", _examples(data.training)
    if options.mix:
        passes = zip(options.data, data.training.rows_per_source, data.training.sources, strict=True)
        yield "mix", "; ".join(f"{name}: {rows / len(each.rows):.3g} passes an epoch" for name, rows, each in passes)
    if data.held_out and options.eval_data and counts_of(data.held_out)["examples"]:
        yield "held out", _examples(data.held_out)
    elif data.held_out:
        yield "held out", f"{counts['held']:,} examples" if counts["held"] else f"{data.held_out.count:,} sequences"


def _examples(data: Dataset) -> str:
    counts = counts_of(data)
    split = f", {counts['split']:,} long texts split" if counts["split"] else ""
    return (
        f"{counts['examples']:,} examples: {counts['cut']:,} cut at {data.length:,} tokens, "
        f"{counts['untrained']:,} with nothing to train{split}"
    )


def show_preview(options: Options, console: Console) -> None:
    tokenizer = tokenizer_of(options)
    opener = DataOpener(options, build_model(options.model), tokenizer, lambda _: None)
    console.print("Trained tokens are between ⟦ and ⟧.\n")
    for number, example in enumerate(islice(opener.examples(), options.preview), start=1):
        trained = np.count_nonzero(example >= TRAINED)
        console.print(f"Example {number}: {len(example):,} tokens, {trained:,} trained", style="bold")
        console.print(_marked(example, tokenizer), end="\n\n")
    console.print(*format_table(list(data_settings(options, opener.open(batch=1))), ("<10", "<"), gap=1), sep="\n")


def _marked(example: np.ndarray, tokenizer: Any) -> Text:
    ids, trained = (example & TOKEN).tolist(), example >= TRAINED
    edges = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(ids)]
    # A run of tokens that is decoded alone may lose its leading space, so each is found in the whole text.
    heads = [tokenizer.decode(ids[:edge], clean_up_tokenization_spaces=False) for edge in edges]
    text = Text()
    for edge, (before, after) in zip(edges, pairwise(heads), strict=False):
        run = _CONTROL.sub(lambda match: repr(match[0])[1:-1], heads[-1][len(before) : len(after)])
        text.append(*((f"⟦{run}⟧", "green") if trained[edge] else (run, "dim")))
    return text
