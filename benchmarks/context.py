"""Measure context parallelism against its three targets, on Llamas with random weights.

    python -m benchmarks.context                        # all three
    python -m benchmarks.context --small                # the same measurements on a tiny model, in under a minute
    python -m benchmarks.context speed --layers 2 --vocabulary 3277

memory: a rank's activations at cp=2 and cp=4, as a multiple of 1/cp of one process's. The target is at most 1.15.
  "saved" is what a step keeps for backward. "peak" is the most that torch's allocator holds during a step.
speed: one row at cp=2 against one rank, each rank with one thread. The target is at least 1.8x at 8,192 tokens.
long: one step on a row of 32,768 tokens at cp=2 with recompute, with its time and each rank's peak resident memory.
"""

import argparse
import resource
import statistics
import time
from functools import partial
from itertools import accumulate

import torch
import transformers

import rankwise as rw
from benchmarks.workloads import ADAMW
from rankwise.distributed import launch
from rankwise.distributed.agreement import gather_from_all

SMOLLM2_135M = dict(
    vocab_size=49152,
    hidden_size=576,
    intermediate_size=1536,
    num_hidden_layers=30,
    num_attention_heads=9,
    num_key_value_heads=3,
)
SMALL = SMOLLM2_135M | dict(vocab_size=512, hidden_size=144, intermediate_size=384, num_hidden_layers=4)
LENGTHS = {"memory": 4096, "speed": 8192, "long": 32768}


def prepare(sizes, seq, zero=3, **settings):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(max_position_embeddings=seq, tie_word_embeddings=True, **sizes)
    mesh = rw.init(rw.Layout(cp=-1), device="cpu")
    zero = zero if mesh.size() > 1 else 0  # as `rankwise train` chooses
    trainer = rw.parallelize(transformers.LlamaForCausalLM(config), mesh, ADAMW, zero=zero, **settings)
    ids = torch.randint(config.vocab_size, (1, seq))
    trainer.step({"input_ids": ids[:, :256], "labels": ids[:, :256]})  # loads the kernels
    return trainer, {"input_ids": ids, "labels": ids}


def peak_bytes(step, batch):
    """From the profiler, since a dispatch mode would replace our kernels with torch's."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step(batch)
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))


def activations(sizes, seq):
    trainer, batch = prepare(sizes, seq, zero=0)
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step(batch)
    for weight in trainer.model.parameters():
        storages.pop(weight.untyped_storage().data_ptr(), None)
    saved = sum(storage.nbytes() for storage in storages.values())
    storages.clear()
    return [max(gather_from_all(each)) for each in (saved, peak_bytes(trainer.step, batch))]


def timed(sizes, seq, steps, **settings):
    """The median seconds of a step, the last loss, and each rank's peak resident bytes."""
    trainer, batch = prepare(sizes, seq, **settings)
    seconds = []
    for _ in range(steps):
        began = time.perf_counter()
        loss = trainer.step(batch).loss
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), loss, gather_from_all(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)


def memory(sizes, seq, _steps):
    wholes = launch.run(activations, sizes, seq, ranks=1)
    for cp in (2, 4):
        parts = launch.run(activations, sizes, seq, ranks=cp)
        for name, part, whole in zip(("saved", "peak"), parts, wholes, strict=True):
            print(f"{name} at cp={cp}: {part / 1e6:.0f} MB of {whole / 1e6:.0f}, {part * cp / whole:.2f}/cp")


def speed(sizes, seq, steps):
    (one, loss, _), (two, split_loss, _) = (launch.run(timed, sizes, seq, steps, ranks=cp) for cp in (1, 2))
    print(f"speed, {seq} tokens: {one:.2f} s at cp=1 and {two:.2f} s at cp=2, {one / two:.2f}x")
    print(f"  losses {loss:.5f} and {split_loss:.5f}")


def long(sizes, seq, _steps):
    seconds, loss, peaks = launch.run(partial(timed, recompute=True), sizes, seq, 1, ranks=2)
    print(f"long, {seq} tokens: {seconds:.0f} s, loss {loss:.3f}, {' and '.join(f'{p / 1e9:.1f}' for p in peaks)} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="*", default=list(LENGTHS), metavar="{memory,speed,long}")
    parser.add_argument("--small", action="store_true")
    parser.add_argument("--seq", type=int)
    parser.add_argument("--layers", type=int, help="by default 30, or 4 with --small")
    parser.add_argument("--vocabulary", type=int, help="cut it with the layers, to keep the head's share of a step")
    parser.add_argument("--steps", type=int, default=1, help="timed steps for speed; default: 1")
    options = parser.parse_args()
    given = {"num_hidden_layers": options.layers, "vocab_size": options.vocabulary}
    sizes = (SMALL if options.small else SMOLLM2_135M) | {name: size for name, size in given.items() if size}
    for target in options.targets:
        seq = options.seq or LENGTHS[target] // (8 if options.small else 1)
        {"memory": memory, "speed": speed, "long": long}[target](sizes, seq, options.steps)


if __name__ == "__main__":
    main()
