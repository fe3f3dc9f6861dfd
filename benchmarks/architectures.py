"""Run a tiny model of every causal-LM architecture on several ranks, and compare with one process.

    python -m benchmarks.architectures --seconds 900            # whatever has no result yet; it resumes
    python -m benchmarks.architectures llama opt --layout tp=3  # these, again
    python -m benchmarks.architectures --precision bf16 --seconds 900
    python -m benchmarks.architectures --redo WRONG FAILS
    python -m benchmarks.architectures --table                  # the table in docs/models.md

tp=N, cp=N, ep=N, pp=N and dp=N take a training step, generate=N decodes at tp=N from a saved folder, and export=N reads
and exports a saved folder at dp=N. Exits 1 if any architecture is silently wrong, or fails where it should be refused.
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
from safetensors.torch import load_file

import rankwise as rw
from benchmarks import near_ties
from benchmarks.tiny_configs import ARCHITECTURES, VOCABULARY, tiny_model
from rankwise.distributed import launch
from rankwise.generate import Request, generate_ids, load_shard
from rankwise.hf.loading import open_model
from rankwise.hf.models import for_next_tokens
from rankwise.ops.gemm import load_matvec
from rankwise.train.parallelize import parallelize

LAYOUTS = ["tp=2", "pp=2", "generate=2"]
IN_BF16 = " bf16"
FAULTS = ("WRONG", "FAILS")
IDS = torch.randint(3, 128, (4, 12), generator=torch.Generator().manual_seed(0))
MASK = (torch.arange(12) < torch.tensor([[12], [9], [12], [7]])).long()
BATCH = {"input_ids": IDS, "attention_mask": MASK, "labels": IDS.masked_fill(MASK == 0, -100)}
PROMPT, NEW_TOKENS = IDS[:1, :5], 6  # the last three replay each block as a graph


def _stepped(model):
    """The loss, and the gradient of each parameter, in plain PyTorch."""
    logits = model(input_ids=IDS, attention_mask=MASK, use_cache=False).logits.float()
    loss = F.cross_entropy(logits[:, :-1].flatten(0, 1), BATCH["labels"][:, 1:].flatten())
    loss.backward()
    gradients = {
        name: torch.zeros(weight.shape) if weight.grad is None else weight.grad.float()
        for name, weight in model.named_parameters()
    }
    if not all(gradient.isfinite().all() for gradient in gradients.values()):
        raise ValueError("its gradients are not finite")
    return loss.item(), gradients


def _loaded(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def _flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()]).double()


def _choices_of_all_ranks(choices):
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, choices)
    return [choice for each in gathered for choice in each]


class Training:
    """One step of SGD on a padded batch."""

    precision = "fp32"

    def __init__(self, model, _folder):
        self.model, self.before = model, {name: weight.detach().clone() for name, weight in model.named_parameters()}
        self.loss, self.gradients = _stepped(copy.deepcopy(model))

    def compare(self, axis):
        mesh, sgd = rw.init(rw.Layout(**{axis: -1})), partial(torch.optim.SGD, lr=1)
        trainer = parallelize(self.model, mesh, sgd, microbatches=2, precision=self.precision)
        share = {key: value.tensor_split(trainer.data_size)[trainer.data_rank] for key, value in BATCH.items()}
        loss = self._step(trainer, for_next_tokens(self.model, share))
        weights = trainer.full_state_dict()
        trainer.audit()
        if weights and (fault := self.fault(loss, {name: old - weights[name] for name, old in self.before.items()})):
            return "WRONG", fault
        held, whole = (sum(map(torch.numel, each)) for each in (self.model.parameters(), self.before.values()))
        return "matches", f"rank 0 holds {held / whole:.0%}"

    def _step(self, trainer, share):
        return trainer.step(share).loss

    def fault(self, loss, updates):
        if not abs(loss - self.loss) <= 1e-5 * self.loss:
            return f"the loss is {loss}, not {self.loss}"
        for name, wanted in self.gradients.items():
            if not (error := (updates[name] - wanted).abs().max()) <= 1e-6 + 1e-3 * (size := wanted.abs().max()):
                return f"{name} is off by {error:.2g} in an update of {size:.2g}"
        return None


class TrainingInBf16(Training):
    """About as near to the fp32 step as transformers' own bf16 model is, and with no error of scale."""

    precision = "bf16"

    def __init__(self, model, folder):
        super().__init__(model, folder)
        self.folder, self.choices = folder, []
        self.rounded_loss, self.rounded = _stepped(_loaded(folder, torch.bfloat16).train())

    def _step(self, trainer, share):
        with near_ties.recording(self.choices):
            loss = super()._step(trainer, share)
        self.choices = _choices_of_all_ranks(self.choices)
        return loss

    def fault(self, loss, updates):
        if self._fault(loss, updates) and self.choices:
            with near_ties.following(self.choices):
                self.loss, self.gradients = _stepped(_loaded(self.folder).train())
                self.rounded_loss, self.rounded = _stepped(_loaded(self.folder, torch.bfloat16).train())
        return self._fault(loss, updates)

    def _fault(self, loss, updates):
        if not abs(loss - self.loss) <= 2e-3 * self.loss + 3 * abs(self.rounded_loss - self.loss):
            return f"the loss is {loss}, not {self.loss}"
        got, rounded, whole = _flat(updates), _flat(self.rounded), _flat(self.gradients)
        # Rounding averages out of the projection on the true gradient, and a wrong scale does not.
        scale, rounded_scale = (float(each @ whole / (whole @ whole)) for each in (got, rounded))
        if not abs(scale - 1) <= 0.02 + 2 * abs(rounded_scale - 1):
            return f"the update is {scale:.3f} times the gradient, and {rounded_scale:.3f} in plain bf16"
        for name, wanted in self.gradients.items():
            allowed = 3 * (self.rounded[name] - wanted).norm() + 0.2 * wanted.norm() + 1e-3 * whole.norm()
            if not (error := (updates[name] - wanted).norm()) <= allowed:
                return f"{name} is off by {error:.2g} in an update of {wanted.norm():.2g}"
        return None


class Decoding:
    """The logits of a few tokens, since wrong logits often choose the right token."""

    dtype = torch.float32

    def __init__(self, _model, folder):
        self.opened, self.logits = open_model(folder), self._generated(_loaded(folder))

    def _generated(self, model):
        logits = self._watch(model)
        model.generate(PROMPT, attention_mask=torch.ones_like(PROMPT), max_new_tokens=NEW_TOKENS)
        return torch.stack(logits)

    def _watch(self, model):
        logits = []
        model.register_forward_hook(lambda _model, _in, output: logits.append(output.logits[0, -1].float().clone()))
        return logits

    def compare(self, _axis):
        model, weights = self.opened
        split = load_shard(model, weights, torch.device("cpu"), self.dtype)
        logits = self._watch(model)
        self._decode(model, split)
        if self.is_near(got := torch.stack(logits)):
            return "matches", ""
        return "WRONG", f"the logits are off by {(got - self.logits).abs().max():.2g}"

    def _decode(self, model, split):
        generate_ids(model, split, PROMPT, Request("", NEW_TOKENS))

    def is_near(self, logits):
        return torch.allclose(logits, self.logits, atol=1e-4, rtol=1e-4)


class DecodingInBf16(Decoding):
    dtype = torch.bfloat16

    def __init__(self, model, folder):
        super().__init__(model, folder)
        self.folder, self.choices = folder, []
        self.rounded = self._generated(_loaded(folder, self.dtype))

    def _decode(self, model, split):
        with near_ties.recording(self.choices):
            super()._decode(model, split)

    def _watch(self, model):
        # Rounding may choose another token, after which the logits would not be comparable.
        model.generation_config.suppress_tokens = [token for token in range(VOCABULARY) if token != 5]
        return super()._watch(model)

    def is_near(self, logits):
        if not self._is_near(logits) and self.choices:
            with near_ties.following(self.choices):
                self.logits = self._generated(_loaded(self.folder))
                self.rounded = self._generated(_loaded(self.folder, self.dtype))
        return self._is_near(logits)

    def _is_near(self, logits):
        return (logits - self.logits).norm() <= 3 * (self.rounded - self.logits).norm() + 0.02 * self.logits.norm()


class Exporting:
    """The keys, dtypes and bits that `from_pretrained` and `save_pretrained` give."""

    dtype = torch.float32

    def __init__(self, _model, folder):
        self.folder, self.opened = Path(folder), open_model(folder)
        _loaded(folder, self.dtype).save_pretrained(self.folder / "plain")

    def compare(self, _axis):
        model, weights = self.opened
        trainer = parallelize(model, rw.init(rw.Layout(dp=-1)), partial(torch.optim.SGD, lr=1), zero=1, weights=weights)
        trainer.export(self.folder / "export", dtype=self.dtype)
        got, wanted = (
            {
                key: value
                for file in (self.folder / name).glob("*.safetensors")
                for key, value in load_file(file).items()
            }
            for name in ("export", "plain")
        )
        try:
            torch.testing.assert_close(got, wanted, atol=0, rtol=0)
        except AssertionError as error:
            return "WRONG", " ".join(str(error).split())
        return "matches", ""


class ExportingInBf16(Exporting):
    dtype = torch.bfloat16


def _kind(axis, in_bf16):
    kinds = {"generate": (Decoding, DecodingInBf16), "export": (Exporting, ExportingInBf16)}
    return kinds.get(axis, (Training, TrainingInBf16))[in_bf16]


def _saved_model(architecture, folder):
    model = tiny_model(architecture)
    model.generation_config = transformers.GenerationConfig(pad_token_id=0)
    model.save_pretrained(folder)
    return model


def _outcomes(architecture, layouts, folder):
    """The model and each reference are made once, here, and the forked ranks inherit them."""
    model, references = None, {}
    for layout in layouts:
        axis, size = layout.removesuffix(IN_BF16).split("=")
        kind = _kind(axis, layout.endswith(IN_BF16))
        try:
            model = model or _saved_model(architecture, folder)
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
    load_matvec()
    path.parent.mkdir(parents=True, exist_ok=True)
    for done, (architecture, layouts) in enumerate(due.items()):
        if time.monotonic() > deadline:
            return print(f"{len(due) - done} architectures are left: run this again to go on.")
        with tempfile.TemporaryDirectory() as folder, path.open("a", buffering=1) as log:
            for layout, status, detail in _outcomes(architecture, layouts, folder):
                results[architecture, layout] = status
                print(json.dumps([architecture, layout, status, detail]), file=log)
                summary = detail.strip().rpartition("\n")[2][:200]
                print(f"{architecture:28}{layout:17}{status:14}{summary}", flush=True)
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
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--redo", nargs="+", default=[], metavar="STATUS")
    parser.add_argument("--seconds", type=float, default=50, help="start no architecture after so long; default: 50")
    parser.add_argument("--results", type=Path, default=Path("runs/architectures.jsonl"))
    parser.add_argument("--table", action="store_true")
    options = parser.parse_args()
    options.layout = [layout + IN_BF16 * (options.precision == "bf16") for layout in options.layout]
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
