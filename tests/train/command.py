"""Runs `rankwise train` in this process, and the same steps in plain PyTorch."""

import json
from functools import partial

import torch
from transformers import AutoModelForCausalLM

from rankwise.cli.app import run
from rankwise.data.batches import Dataset, Sequences, Source
from rankwise.data.corpus import open_corpus
from tests.models import tiny_model, train_in_one_process
from tests.train.texts import small_tokenizer

# The default precision depends on the processor, and the references are in fp32.
SGD = "--optimizer sgd --lr 0.1 --decay none --batch 12 --seq 16 --packing stream --precision fp32"


def save_model(folder, family="llama", **overrides):
    tiny_model(family, vocab_size=300, **overrides).save_pretrained(folder)
    small_tokenizer().save_pretrained(folder)


def train(flags):
    defaults = [
        word for pair in (("--model", "model"), ("--data", "data.txt")) if pair[0] not in flags for word in pair
    ]
    return run(["train", "--device", "cpu", *defaults, *flags.split()])


def weights(path):
    return {name: tensor.clone() for name, tensor in AutoModelForCausalLM.from_pretrained(path).state_dict().items()}


def logged(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def sequences(path, rank=0, ranks=1):
    corpus = open_corpus([path], "text", small_tokenizer(), lambda _: None)
    return Sequences(Dataset((Source(corpus, range(corpus.tokens // 16)),), 16, is_packed=False), rank, ranks)


def one_process(folder, steps, optimizer=None):
    model, data = AutoModelForCausalLM.from_pretrained("model"), sequences(folder / "data.txt")
    batches = [data.shuffled(12 * step, 12, seed=0) for step in range(steps)]
    return model, train_in_one_process(model, batches, optimizer or partial(torch.optim.SGD, lr=0.1), clip=1.0)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "cache" not in path.parts}
