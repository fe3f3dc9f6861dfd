"""Train a tiny model of every causal-LM architecture for one step on several ranks, and compare with one process.

    python -m benchmarks.architectures                          # whatever has no result yet, at tp=2 and pp=2
    python -m benchmarks.architectures llama opt --layout tp=3  # these, again
    python -m benchmarks.architectures --redo WRONG FAILS
    python -m benchmarks.architectures --table                  # the table in docs/models.md

Exits 1 if any architecture is silently wrong, or fails where it should have been refused.
"""

import argparse
import copy
import json
import multiprocessing
import os
import warnings
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import rankwise as rw
from benchmarks.tiny_configs import ARCHITECTURES, tiny_model
from tests.pool import Ranks

LAYOUTS = ["tp=2", "pp=2"]
FAULTS = ("WRONG", "FAILS")


def _reference(architecture):
    """The model, a batch with padding, and the loss and weights after one plain step."""
    model = tiny_model(architecture)
    ids = torch.randint(3, 128, (4, 12), generator=torch.Generator().manual_seed(0))
    mask = (torch.arange(12) < torch.tensor([[12], [9], [12], [7]])).long()
    batch = {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}
    stepped = copy.deepcopy(model)
    logits = stepped(input_ids=ids, attention_mask=mask, use_cache=False).logits
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    loss.backward()
    torch.optim.SGD(stepped.parameters(), lr=1).step()
    if not all(weight.isfinite().all() for weight in stepped.parameters()):
        raise ValueError("its gradients are not finite")
    return model, batch, loss.item(), dict(stepped.named_parameters())


def _train_one_step(model, batch, axis, size):
    mesh = rw.init(rw.Layout(**{axis: size}))
    trainer = rw.parallelize(model, mesh, optimizer=partial(torch.optim.SGD, lr=1), microbatches=2, clip=None)
    return trainer.step(batch).loss, trainer.full_state_dict()


def _first_line(error):
    return f"{type(error).__name__}: {error}".strip().splitlines()[0]


def _check(architecture, axis, size):
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    try:
        model, batch, wanted_loss, wanted = _reference(architecture)
    except Exception as error:
        return "not built", _first_line(error)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    try:
        loss, weights = _train_one_step(model, batch, axis, size)
    except rw.UnsupportedError as error:
        return "refused", str(error)
    if abs(loss - wanted_loss) > 1e-5 * wanted_loss:
        return "WRONG", f"the loss is {loss}, not {wanted_loss}"
    for name in wanted if dist.get_rank() == 0 else []:
        error, update = (weights[name] - wanted[name]).abs().max(), (before[name] - wanted[name]).abs().max()
        if not error <= 1e-6 + 1e-3 * update:
            return "WRONG", f"{name} is off by {error:.2g} in an update of {update:.2g}"
    return "matches", ""


def _run(ranks, architecture, layout):
    axis, size = layout.split("=")
    try:
        return ranks.run(int(size), _check, architecture, axis, int(size), timeout=30)[0]
    except pytest.fail.Exception as failure:
        return "FAILS", str(failure)


def _read(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {(architecture, layout): outcome for architecture, layout, *outcome in rows}


def _print_table(results, layouts):
    by_outcome = {}
    for architecture in ARCHITECTURES:
        outcome = tuple(results.get((architecture, layout), ["not run"])[0] for layout in layouts)
        by_outcome.setdefault(outcome, []).append(architecture)
    print("|", " | ".join([*layouts, "Count", "Architectures"]), "|\n" + "|---" * (len(layouts) + 2) + "|")
    for outcome, names in sorted(by_outcome.items(), key=lambda item: -len(item[1])):
        print("|", " | ".join([*outcome, str(len(names)), ", ".join(names)]), "|")


def _sweep(cases, results, path):
    multiprocessing.set_forkserver_preload(["benchmarks.tiny_configs", "transformers.models.llama.modeling_llama"])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    path.parent.mkdir(parents=True, exist_ok=True)
    ranks = Ranks()
    try:
        for case in cases:
            status, detail = results[case] = _run(ranks, *case)
            with path.open("a") as log:
                print(json.dumps([*case, status, detail]), file=log)
            print(f"{case[0]:28}{case[1]:6}{status:10}{detail.strip().splitlines()[-1][:200] if detail else ''}")
    finally:
        ranks.close()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*")
    parser.add_argument("--layout", nargs="+", default=LAYOUTS)
    parser.add_argument("--redo", nargs="+", default=[], metavar="STATUS")
    parser.add_argument("--results", type=Path, default=Path("runs/architectures.jsonl"))
    parser.add_argument("--table", action="store_true")
    options = parser.parse_args()
    results = _read(options.results)
    if options.table:
        return _print_table(results, options.layout)
    cases = [(name, layout) for name in options.architectures or ARCHITECTURES for layout in options.layout]
    due = [case for case in cases if options.architectures or case not in results or results[case][0] in options.redo]
    _sweep(due, results, options.results)
    return int(any(results[case][0] in FAULTS for case in cases))


if __name__ == "__main__":
    raise SystemExit(main())
