"""The time of torch's Muon at 2 ranks: with one owner for each matrix, and repeated on every rank as under DDP."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import transformers

import rankwise as rw
from benchmarks.workloads import LLAMAS
from rankwise.distributed import launch


def muon(parameters):
    return torch.optim.Muon([each for each in parameters if each.ndim == 2 and 1024 not in each.shape])


def seconds(optimizer):
    for tensor in (tensor for group in optimizer.param_groups for tensor in group["params"]):
        tensor.grad = torch.randn_like(tensor)
    dist.barrier()
    began = time.perf_counter()
    optimizer.step()
    dist.barrier()
    return time.perf_counter() - began


def measure(options):
    def model():
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=1024, **LLAMAS[options.model]))

    mesh, ids = rw.init(rw.Layout(dp=2)), torch.ones((1, 8), dtype=torch.long)
    plain, ratios = muon(model().parameters()), {}
    for zero in (0, 1, 3):
        trainer, marks = rw.parallelize(model(), mesh, muon, zero=zero), []
        for register in (trainer.optimizer.register_step_pre_hook, trainer.optimizer.register_step_post_hook):
            register(lambda *_, marks=marks: dist.barrier() or marks.append(time.perf_counter()))
        rounds = []
        for _ in range(options.steps):
            trainer.step({"input_ids": ids, "labels": ids})
            rounds.append((marks[-1] - marks[-2]) / seconds(plain))
        ratios[zero] = statistics.median(rounds)
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=LLAMAS, default="llama-42m")
    parser.add_argument("--steps", type=int, default=3)
    for zero, ratio in launch.run(measure, parser.parse_args(), ranks=2).items():
        print(f"zero={zero}: {ratio:.2f} of the time under DDP")


if __name__ == "__main__":
    main()
