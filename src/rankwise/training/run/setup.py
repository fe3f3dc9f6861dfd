"""All that can be opened and checked once, before there are ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from rankwise.errors import InputError
from rankwise.launch import Job, choose_device
from rankwise.schedules import KINDS, Schedule
from rankwise.tensor_parallel.reading import read_plan
from rankwise.training.data.corpus import Corpus, open_corpus
from rankwise.training.hf.loading import build_model, open_model, open_tokenizer
from rankwise.training.planning import complete_plan
from rankwise.training.run.options import Options
from rankwise.training.run.sizes import LearningRate, Sizes
from rankwise.training.settings import Settings
from rankwise.training.tensor_files import TensorFiles

_USUAL_SEQ = 128


@dataclass(frozen=True)
class Setup:
    options: Options
    sizes: Sizes
    seq: int
    learning_rate: LearningRate
    schedule: str | Schedule
    device: str
    model: nn.Module
    weights: TensorFiles | None
    tokenizer: Any
    corpus: Corpus
    held_out: Corpus | None

    @property
    def steps(self) -> int:
        return self.learning_rate.steps


def prepare(options: Options, job: Job | None, tokenized: Callable[[int], None]) -> Setup:
    """`tokenized` is told of each part of the data as it is done, in tokens."""
    device, schedule = choose_device(options.device), read_schedule(options)
    sizes = Sizes.of(options, job, device)
    _refuse_before_downloading(options)
    model, weights = open_model(options.model, options.random_weights)
    seq = sequence_length(options, model)
    tokenizer = open_tokenizer(options.model)

    def corpus_of(files: list[Path], sequences: int) -> Corpus:
        corpus = open_corpus(files, options.text_field, tokenizer, tokenized)
        _require_fit(corpus, str(files[0]) + (" and the rest" if files[1:] else ""), sequences, seq, model)
        return corpus

    held_out = corpus_of(options.eval_data, sequences=1) if options.eval_data else None
    corpus = corpus_of(options.data, sizes.batch)
    learning_rate = LearningRate.of(options, options.steps or corpus.tokens // seq // sizes.batch)
    return Setup(options, sizes, seq, learning_rate, schedule, device, model, weights, tokenizer, corpus, held_out)


def _refuse_before_downloading(options: Options) -> None:
    """The config alone shows whether tp can split the model."""
    if options.tp > 1:
        outline = build_model(options.model)
        read_plan(outline, complete_plan(outline, None, options.tp, options.pp, options.recompute), 0, options.tp)


def settings_of(options: Options, sizes: Sizes) -> Settings:
    clip = options.clip or None
    return Settings(sizes.zero, sizes.microbatches, clip, options.precision, options.recompute, options.audit_every)


def read_schedule(options: Options) -> str | Schedule:
    if options.schedule in ("auto", *KINDS):
        return options.schedule
    if options.schedule.lower().endswith(".json"):
        return Schedule.load(options.schedule)
    raise InputError(f"--schedule {options.schedule} is unknown. Use auto, {', '.join(KINDS)}, or a .json file.")


def sequence_length(options: Options, model: Any) -> int:
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 0
    if context <= 0:  # Some models have no limit.
        return options.seq or _USUAL_SEQ
    if options.seq and options.seq > context:
        raise InputError(f"--seq {options.seq} is longer than {options.model}'s context. Use {context} or less.")
    return options.seq or min(_USUAL_SEQ, context)


def _require_fit(corpus: Corpus, name: str, sequences: int, seq: int, model: Any) -> None:
    if corpus.tokens == 0:
        raise InputError(f"{name} is empty: it has no text.")
    if corpus.tokens < sequences * seq:
        needed = f"one step needs {sequences * seq:,}" if sequences > 1 else f"one sequence needs {seq:,}"
        raise InputError(
            f"{name} is too short: it has {corpus.tokens:,} tokens, and {needed}. "
            f"Add text, or lower {'--batch or ' if sequences > 1 else ''}--seq."
        )
    vocabulary = model.get_input_embeddings().weight.shape[0]
    if corpus.largest_token >= vocabulary:
        raise InputError(
            f"The tokenizer turns {name} into ids up to {corpus.largest_token}, but the model has only {vocabulary} "
            "embeddings. Use the model's own tokenizer, or save it after resize_token_embeddings()."
        )
