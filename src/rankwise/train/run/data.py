"""A run's training and held-out data, opened as its flags say and checked against the model."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from rankwise.data.batches import Dataset, Sequences, Source
from rankwise.data.corpus import Corpus, open_corpus, open_examples
from rankwise.data.examples import Examples
from rankwise.data.files import find_files
from rankwise.data.rows import has_text, read_records
from rankwise.errors import InputError
from rankwise.hf.models import context_length, embedding_shape, offsets_positions, takes_fixed_lengths
from rankwise.hf.tokenizer import open_tokenizer, set_chat_template
from rankwise.ops.cross_entropy import IGNORED
from rankwise.train.run.options import Options

_DEFAULT_SEQ = 2048


def sequence_length(options: Options, model: Any) -> int:
    context = context_length(model)
    if context and options.seq and options.seq > context:
        raise InputError(f"--seq {options.seq} is longer than {options.model}'s context. Use {context} or less.")
    return options.seq or min(_DEFAULT_SEQ, context or _DEFAULT_SEQ)


def tokenizer_of(options: Options) -> Any:
    tokenizer = open_tokenizer(options.model)
    if options.chat_template:
        set_chat_template(tokenizer, options.chat_template)
    return tokenizer


@dataclass(frozen=True)
class RunData:
    training: Dataset
    held_out: Dataset | None

    @property
    def longest_example(self) -> int:
        sources = self.training.sources + (self.held_out.sources if self.held_out else ())
        return max(source.corpus.counts.get("longest", self.training.length) for source in sources)


def describe(data: Dataset) -> str:
    """What a checkpoint records of the data."""
    return " ".join(source.corpus.description for source in data.sources)


def counts_of(data: Dataset) -> Counter[str]:
    counts: Counter[str] = Counter()
    for source in data.sources:
        counts.update(source.corpus.counts or {"tokens": source.corpus.tokens, "trained": source.corpus.tokens})
    return counts


class DataOpener:
    def __init__(self, options: Options, model: Any, tokenizer: Any, progress: Callable[[int], None]) -> None:
        self._options, self._tokenizer, self._progress = options, tokenizer, progress
        self._seq, self._vocabulary = sequence_length(options, model), embedding_shape(model)[0]
        self._is_packed = options.packing == "fit"
        if self._is_packed and offsets_positions(model):
            raise InputError(
                f"{options.model} does not number its positions from 0, as packed examples do. Add --packing stream."
            )
        if self._is_packed and takes_fixed_lengths(model):
            raise InputError(f"{options.model} trains only on sequences of one length. Add --packing stream.")
        longest, today = self._seq if self._is_packed else None, date.fromisoformat(options.began)
        self._examples = Examples(tokenizer, self._vocabulary, longest, today)

    def open(self, batch: int, resumes: str | None = None) -> RunData:
        """`resumes` is what a saved run recorded of its data."""
        options = self._options
        held_out = [self._sources(options.eval_data, "test")[0]] if options.eval_data else []
        groups = [[name] for name in options.data] if options.mix else [options.data]
        training = []
        for names, weight in zip(groups, options.mix or [0.0], strict=True):
            kept, held = self._sources(names, "train", options.eval_fraction, resumes)
            training.append(Source(kept.corpus, kept.rows, weight))
            held_out += [held] if held.rows else []
        data = Dataset(tuple(training), self._seq, self._is_packed)
        if not self._is_packed and data.count < batch:
            raise InputError(
                f"{_named(options.data)} is too short: it has {counts_of(data)['tokens']:,} tokens, and one step needs "
                f"{batch * self._seq:,}. Add text, or lower --batch or --seq."
            )
        if 0 in data.rows_per_source:
            name = options.data[data.rows_per_source.index(0)]
            raise InputError(
                f"--mix gives {name} none of an epoch's {data.count:,} sequences. Raise its weight, or lower --seq."
            )
        if not held_out:
            return RunData(data, None)
        evaluated = Dataset(tuple(held_out), self._seq, self._is_packed)
        batches = Sequences(evaluated, 0, 1).in_order(batch, options.eval_batches)
        if not any((each["labels"][:, 1:] != IGNORED).any() for each in batches):
            raise InputError(
                "The held-out sequences have no token of a reply or completion, so there is no loss to measure. "
                "Hold out more, raise --eval-batches, or use --packing fit."
            )
        return RunData(data, evaluated)

    def examples(self) -> Iterator[np.ndarray]:
        """Of --data, in the files' order."""
        files = _files(self._options.data, "train")
        return self._examples.of(read_records(files, self._text_field(files)))

    def _text_field(self, files: list[Path]) -> str | None:
        if self._options.text_field or self._is_packed:
            return self._options.text_field
        return "text" if all(map(has_text, files)) else None

    def _sources(
        self, names: list[Path], split: str, fraction: float = 0.0, resumes: str | None = None
    ) -> tuple[Source, Source]:
        """The rows to train on, and those that `fraction` holds out."""
        files, name = _files(names, split), _named(names)
        field = self._text_field(files)
        if self._is_packed:
            corpus = open_examples(files, field, self._examples, self._seq, fraction, self._progress)
        elif field:
            corpus = open_corpus(files, field, self._tokenizer, self._progress, resumes)
        else:
            corpus = open_examples(files, None, self._examples, None, 0.0, self._progress)
        self._require_usable(corpus, name)
        rows = range(corpus.tokens // self._seq)
        held = corpus.counts.get("held_rows", 0) or (max(round(fraction * len(rows)), 1) if fraction else 0)
        if held >= len(rows):
            raise InputError(f"--eval-fraction {fraction:g} leaves nothing of {name} to train on. Lower it or --seq.")
        return Source(corpus, rows[: len(rows) - held]), Source(corpus, rows[len(rows) - held :])

    def _require_usable(self, corpus: Corpus, name: str) -> None:
        if corpus.tokens == 0 and (cut := corpus.counts.get("cut")):
            raise InputError(
                f"{name} has nothing to train: {cut:,} of its {corpus.counts['examples']:,} examples are cut at "
                f"--seq {self._seq} before their first trained token. Raise --seq."
            )
        if corpus.tokens == 0:
            raise InputError(f"{name} is empty: it has no text, assistant turn or completion, so nothing to train.")
        if corpus.tokens < self._seq:
            raise InputError(
                f"{name} is too short: it has {corpus.tokens:,} tokens, and one sequence needs {self._seq:,}. "
                "Add text, or lower --seq."
            )
        if corpus.largest_token >= self._vocabulary:
            raise InputError(
                f"The tokenizer turns {name} into ids up to {corpus.largest_token}, but the model has only "
                f"{self._vocabulary} embeddings. Use the model's own tokenizer, or save it after "
                "resize_token_embeddings()."
            )


def _files(names: list[Path], split: str) -> list[Path]:
    return [file for name in names for file in find_files(name, split)]


def _named(names: list[Path]) -> str:
    return str(names[0]) + (" and the rest" if names[1:] else "")
