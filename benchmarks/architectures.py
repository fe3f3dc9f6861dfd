"""Run a tiny model of every causal-LM architecture on several ranks, and compare with one process.

    python -m benchmarks.architectures --seconds 900            # whatever has no result yet; it resumes
    python -m benchmarks.architectures llama opt --layout tp=3  # these, again
    python -m benchmarks.architectures --redo WRONG FAILS
    python -m benchmarks.architectures --table                  # the table in docs/models.md

tp=N and pp=N take a training step, and generate=N decodes at tp=N from a saved folder. Exits 1 if any architecture
is silently wrong, or fails where it should have been refused.
"""

import argparse
import copy
import gc
import json
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import rankwise as rw
from benchmarks.tiny_configs import ARCHITECTURES, tiny_model
from rankwise import launch
from rankwise.tensor_parallel import decoding
from rankwise.training.hf.generation import Request, generate_ids, load_slice
from rankwise.training.hf.loading import open_model
from rankwise.training.parallelize import parallelize

LAYOUTS = ["tp=2", "pp=2", "generate=2"]
FAULTS = ("WRONG", "FAILS")
IDS = torch.randint(3, 128, (4, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) < torch.tensor([[12], [9], [12], [7]])).long()
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
PROMPT, NEW_TOKENS = IDS[:1, :5], 3


class Training:
    """One step of SGD on a padded batch."""

    def __init__(self, model, _folder):
        self.model, stepped = model, copy.deepcopy(model)
        logits = stepped(input_ids=IDS, attention_mask=MASK, use_cache=False).logits
        loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), BATCH["labels"][:, 1:].flatten())
        loss.backward()
        torch.optim.SGD(stepped.parameters(), lr=1).step()
        self.loss, self.weights = loss.item(), dict(stepped.named_parameters())
        if not all(weight.isfinite().all() for weight in self.weights.values()):
            raise ValueError("its gradients are not finite")
        self.updates = {name: (weight - self.weights[name]).abs().max() for name, weight in model.named_parameters()}

    def compare(self, axis):
        mesh = rw.init(rw.Layout(**{axis: -1}))
        trainer = parallelize(self.model, mesh, partial(torch.optim.SGD, lr=1), microbatches=2)
        loss, weights = trainer.step(BATCH).loss, trainer.full_state_dict()
        trainer.audit()
        if not abs(loss - self.loss) <= 1e-5 * self.loss:
            return "WRONG", f"the loss is {loss}, not {self.loss}"
        for name, update in self.updates.items() if dist.get_rank() == 0 else []:
            if not (error := (weights[name] - self.weights[name]).abs().max()) <= 1e-6 + 1e-3 * update:
                return "WRONG", f"{name} is off by {error:.2g} in an update of {update:.2g}"
        held, whole = (sum(map(torch.numel, each)) for each in (self.model.parameters(), self.weights.values()))
        return "matches", f"rank 0 holds {held / whole:.0%}"


class Decoding:
    """The logits of a few greedy tokens, since wrong logits often choose the right token."""

    def __init__(self, model, folder):
        model = copy.deepcopy(model)
        model.generation_config = transformers.GenerationConfig(pad_token_id=0)
        model.save_pretrained(folder)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.opened, self.logits = open_model(folder), self._watch(model)
        model.generate(PROMPT, attention_mask=torch.ones_like(PROMPT), max_new_tokens=NEW_TOKENS)

    @staticmethod
    def _watch(model):
        logits = []
        model.register_forward_hook(lambda _model, _inputs, output: logits.append(output.logits[0, -1].clone()))
        return logits

    def compare(self, _axis):
        model, weights = self.opened
        split = load_slice(model, weights, torch.device("cpu"))
        logits = self._watch(model)
        generate_ids(model, split, PROMPT, Request("", NEW_TOKENS))
        if torch.allclose(got := torch.stack(logits), wanted := torch.stack(self.logits), atol=1e-4, rtol=1e-4):
            return "matches", ""
        return "WRONG", f"the logits are off by {(got - wanted).abs().max():.2g}"


def _outcomes(architecture, layouts, folder):
    """The model and each reference are made once, here, and the forked ranks inherit them."""
    model, references = None, {}
    for layout in layouts:
        axis, size = layout.split("=")
        kind = Decoding if axis == "generate" else Training
        try:
            model = model or tiny_model(architecture)
            references[kind] = references.get(kind) or kind(model, folder)
        except Exception as error:
            status = "refused" if isinstance(error, rw.InputError) else "no reference"
            yield layout, status, f"{type(error).__name__}: {error}".strip().splitlines()[0]
            continue
        gc.freeze()  # or each rank's first collection copies every page
        try:
            yield layout, *launch.run(references[kind].compare, axis, ranks=int(size), timeout=60)
        except rw.InputError as error:
            yield layout, "refused", str(error)
        except Exception:
            yield layout, "FAILS", traceback.format_exc()


def _sweep(due, results, path, seconds):
    deadline = time.monotonic() + seconds
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    decoding.load_kernel()
    path.parent.mkdir(parents=True, exist_ok=True)
    for done, (architecture, layouts) in enumerate(due.items()):
        if time.monotonic() > deadline:
            return print(f"{len(due) - done} architectures are left: run this again to go on.")
        with tempfile.TemporaryDirectory() as folder, path.open("a", buffering=1) as log:
            for layout, status, detail in _outcomes(architecture, layouts, folder):
                results[architecture, layout] = status
                print(json.dumps([architecture, layout, status, detail]), file=log)
                summary = detail.strip().rpartition("\n")[2][:200]
                print(f"{architecture:28}{layout:12}{status:14}{summary}", flush=True)
    return None


def _read(path):
    rows = map(json.loads, path.read_text().splitlines()) if path.exists() else []
    return {(architecture, layout): status for architecture, layout, status, _ in rows}


def _print_table(results, layouts):
    by_outcome = {}
    for architecture in ARCHITECTURES:
        outcome = tuple(results.get((architecture, layout), "not run") for layout in layouts)
        by_outcome.setdefault(outcome, []).append(architecture)
    print("|", " | ".join([*layouts, "Count", "Architectures"]), "|\n" + "|---" * (len(layouts) + 2) + "|")
    for outcome, names in sorted(by_outcome.items(), key=lambda item: -len(item[1])):
        print("|", " | ".join([*outcome, str(len(names)), ", ".join(names)]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("architectures", nargs="*")
    parser.add_argument("--layout", nargs="+", default=LAYOUTS)
    parser.add_argument("--redo", nargs="+", default=[], metavar="STATUS")
    parser.add_argument("--seconds", type=float, default=50, help="start no architecture after so long; default: 50")
    parser.add_argument("--results", type=Path, default=Path("runs/architectures.jsonl"))
    parser.add_argument("--table", action="store_true")
    options = parser.parse_args()
    results = _read(options.results)
    if options.table:
        return _print_table(results, options.layout)
    cases = [(name, layout) for name in options.architectures or ARCHITECTURES for layout in options.layout]
    due = {}
    for name, layout in cases:
        if options.architectures or results.get((name, layout)) in (None, *options.redo):
            due.setdefault(name, []).append(layout)
    _sweep(due, results, options.results, options.seconds)
    return int(any(results.get(case) in FAULTS for case in cases))


if __name__ == "__main__":
    raise SystemExit(main())
