"""The flags of `rankwise train`. Each docstring is its flag's help."""

import sys
from dataclasses import dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from cyclopts import Group, Parameter

from rankwise.errors import InputError, require_range
from rankwise.schedules.actions import MAX_FORWARDS, MAX_STAGES

_INPUT, _TRAINING, _ADAPTER, _LAYOUT, _OUTPUT, _CHECKS = (
    Parameter(group=Group(title, sort_key=position))
    for position, title in enumerate(("Model and data", "Training", "LoRA", "Layout", "Output", "Checks"))
)
_FILES = Parameter(consume_multiple=1, json_list=False)
_RANGES: dict[str, tuple[float, float]] = {
    **dict.fromkeys(("steps", "preview", "eval_batches", "save_every", "eval_every", "audit_every"), (1, 10**12)),
    "keep_saves": (1, 10**12),
    "max_restarts": (0, 10**12),
    **dict.fromkeys(("batch", "tp", "cp", "ep", "lora"), (1, 1 << 24)),
    "epochs": (0, 10**9),
    "eval_fraction": (0, 1),
    "seq": (2, 1 << 24),
    "pp": (1, MAX_STAGES),
    "microbatches": (1, MAX_FORWARDS),
    "warmup": (0, 10**12),
    "decay_steps": (1, 10**12),
    "seed": (0, (1 << 64) - 1),
    **dict.fromkeys(("lr", "final_lr", "weight_decay", "clip", "router_aux_loss_coef"), (0, sys.float_info.max)),
    **dict.fromkeys(("eps", "lora_alpha"), (1e-30, sys.float_info.max)),
}


@dataclass(frozen=True, kw_only=True)
class Options:
    model: Annotated[str, _INPUT] = ""
    """A transformers causal language model, or a LoRA adapter: a folder, or a name on huggingface.co. Required."""
    data: Annotated[list[Path], _INPUT, _FILES] = field(default_factory=list)
    """Chats, completions or text: files, folders, globs or hub datasets. Required for a new run, except a --dry-run."""
    mix: Annotated[list[float], _INPUT, _FILES] = field(default_factory=list)
    """One weight for each entry of --data, which sets its share of the sequences. By default, its size does."""
    eval_data: Annotated[list[Path], _INPUT, _FILES] = field(default_factory=list)
    """Held-out files, whose loss is measured before the first step and after the last."""
    eval_fraction: Annotated[float, _INPUT] = 0.0
    """Hold out this fraction of --data, such as 0.05, in place of --eval-data."""
    text_field: Annotated[str | None, _INPUT] = None
    """Train on this field of each row as plain text, such as body or meta.body. By default its fields decide."""
    chat_template: Annotated[str | None, _INPUT] = None
    """A Jinja file, or a model whose template to use in place of this model's own. It is exported with the model."""
    began: Annotated[str, Parameter(parse=False)] = field(default_factory=lambda: date.today().isoformat())
    """Not a flag. The date that a chat template sees, which a resumed run keeps."""
    packing: Annotated[Literal["fit", "stream"], _INPUT] = "fit"
    """fit packs whole examples, which do not attend to each other. stream joins them all and cuts anywhere."""
    preview: Annotated[int | None, _INPUT] = None
    """Show this many examples with their trained tokens marked, and stop. Loads no weights and starts no ranks."""
    random_weights: Annotated[bool, _INPUT] = False
    """Start from random weights, so that the model needs only a config and a tokenizer."""
    config: Annotated[Path | None, _INPUT, Parameter(allow_config=False)] = None
    """A TOML, YAML or JSON file that maps flag names to values. The command line overrides it."""

    steps: Annotated[int | None, _TRAINING] = None
    """The number of optimizer steps, in place of --epochs."""
    epochs: Annotated[float | None, _TRAINING] = None
    """Passes over the data. By default 1."""
    batch: Annotated[int | None, _TRAINING] = None
    """Sequences per step, over all ranks. By default 8, or fewer on little data, rounded up to suit the layout."""
    seq: Annotated[int | None, _TRAINING] = None
    """Tokens per sequence. By default 2048, or less if the model's context is shorter or there is little data."""
    lr: Annotated[float | None, _TRAINING] = None
    """The peak learning rate. By default 1e-4, or 5e-4 for an adapter."""
    final_lr: Annotated[float | None, _TRAINING] = None
    """The learning rate of the last step. By default a tenth of the peak."""
    warmup: Annotated[int | None, _TRAINING] = None
    """Steps of linear warm-up. By default a tenth of the steps, and at most 2000."""
    decay: Annotated[Literal["cosine", "linear", "wsd", "none"], _TRAINING] = "cosine"
    """How the learning rate falls to --final-lr. wsd (warm-up, stable, decay) holds the peak, then is linear."""
    decay_steps: Annotated[int | None, _TRAINING] = None
    """Decay over this many final steps. By default all after the warm-up, or under wsd a fifth of the run."""
    optimizer: Annotated[Literal["adamw", "sgd", "muon"], _TRAINING] = "adamw"
    """Fused AdamW; plain SGD; or Muon on the hidden matrices with AdamW on the rest, both at --lr."""
    betas: Annotated[tuple[float, float], _TRAINING] = (0.9, 0.999)
    """AdamW's two betas, as in --betas 0.9 0.95."""
    eps: Annotated[float, _TRAINING] = 1e-8
    """AdamW's epsilon."""
    weight_decay: Annotated[float, _TRAINING] = 0.0
    """The weight decay of matrices and embeddings. Norms and biases are not decayed."""
    decay_all: Annotated[bool, Parameter(parse=False)] = False
    """Not a flag. A run that release 0.1.0 began decays its norms and biases too."""
    clip: Annotated[float, _TRAINING] = 1.0
    """The largest global gradient norm, or 0 for no clipping."""
    router_aux_loss_coef: Annotated[float | None, _TRAINING] = None
    """The weight of the MoE balancing loss; 0 is off. By default as in the config, but on with --random-weights."""
    precision: Annotated[Literal["auto", "fp32", "bf16"], _TRAINING] = "auto"
    """auto is bf16 where the hardware has it. bf16 keeps fp32 master weights and gradients."""
    seed: Annotated[int, _TRAINING] = 0
    """The seed of the data order, dropout and a new adapter's weights."""
    new_phase: Annotated[Path | None, _TRAINING] = None
    """Start from the weights and optimizer state in this folder's newest checkpoint, with a new LR schedule."""

    lora: Annotated[int | None, _ADAPTER] = None
    """Freeze the model, and train a LoRA adapter of this rank."""
    lora_alpha: Annotated[float | None, _ADAPTER] = None
    """The adapter's output is scaled by alpha over the rank. By default twice the rank."""
    lora_dropout: Annotated[float, _ADAPTER] = 0.0
    """The dropout rate on the adapter's input."""
    lora_targets: Annotated[list[str], _ADAPTER, _FILES] = field(default_factory=list)
    """The layers to adapt, such as q_proj v_proj. By default every linear layer but the head."""
    merge: Annotated[bool, _ADAPTER] = False
    """Write a plain model to --out, with the adapter merged into it."""

    dp: Annotated[int | None, _LAYOUT] = None
    """Data-parallel ranks. By default they fill a launcher's job, or the host if no other axis is given."""
    tp: Annotated[int, _LAYOUT] = 1
    """Tensor-parallel ranks. Each holds a part of every large layer."""
    cp: Annotated[int, _LAYOUT] = 1
    """Context-parallel ranks. Each computes on its part of every sequence, and keeps only that part's activations."""
    ep: Annotated[int, _LAYOUT] = 1
    """Expert-parallel ranks. Each holds some of a mixture's experts, and takes its own rows as a dp rank does."""
    pp: Annotated[int, _LAYOUT] = 1
    """Pipeline ranks. Each holds some of the layers."""
    zero: Annotated[Literal[0, 1, 2, 3] | None, _LAYOUT] = None
    """ZeRO stage: 1 shards optimizer state, 2 also gradients, 3 also weights. By default 1, or 3 on one CPU host."""
    microbatches: Annotated[int | None, _LAYOUT] = None
    """Cut each rank's share of the batch into this many parts. By default as many as --pp and memory need."""
    schedule: Annotated[str, _LAYOUT] = "auto"
    """The pipeline schedule: auto, gpipe, 1f1b, interleaved, zb-h1, zb-h2, zb-v, v-half or a .json file."""
    recompute: Annotated[bool, _LAYOUT] = False
    """Repeat each block's forward during backward, instead of keeping its activations. On if memory is short."""
    device: Annotated[Literal["cpu", "cuda"] | None, _LAYOUT] = None
    """The device to train on. By default cuda where there is a GPU."""
    backend: Annotated[str, _LAYOUT] = "rankwise"
    """The torch.distributed backend: rankwise, gloo or nccl."""
    timeout: Annotated[float, _LAYOUT] = 1800
    """Seconds to wait for a stalled rank."""
    max_restarts: Annotated[int, _LAYOUT] = 3
    """Restart up to this many times after a rank is killed or stalls. Under a launcher, use its flag instead."""

    out: Annotated[Path | None, _OUTPUT] = None
    """A new or empty folder for the trained model, its tokenizer and the checkpoints."""
    export_dtype: Annotated[Literal["fp32", "bf16"], _OUTPUT] = "fp32"
    """The dtype of the exported weights. bf16 takes half the space. Checkpoints are never rounded."""
    overwrite: Annotated[bool, _OUTPUT] = False
    """Write to --out, --log and --trace even if they are not empty. Replaces another run's model and checkpoints."""
    log: Annotated[Path | None, _OUTPUT] = None
    """Write one JSON line per step to this file."""
    report: Annotated[list[Literal["tensorboard", "wandb"]], _OUTPUT, _FILES] = field(default_factory=list)
    """Send each step's metrics to these trackers, whose packages must be installed."""
    save_every: Annotated[int | None, _OUTPUT] = None
    """Save a checkpoint in --out every N steps and at the end. By default, a temporary one every 15 minutes."""
    keep_saves: Annotated[int, _OUTPUT] = 2
    """The number of checkpoints to keep."""
    resume: Annotated[list[Path] | None, _OUTPUT, Parameter(consume_multiple=(0, 1), json_list=False)] = None
    """Continue from the newest checkpoint in --out, if any, or in this folder. Other flags keep their saved values."""
    trace: Annotated[Path | None, _OUTPUT] = None
    """Write a Perfetto timeline of the last step to this file."""

    eval_every: Annotated[int | None, _CHECKS] = None
    """Also measure the held-out loss every N steps."""
    eval_batches: Annotated[int | None, _CHECKS] = None
    """Measure at most this many batches of held-out data. By default, all."""
    verify: Annotated[bool, _CHECKS] = False
    """Before training, compare one step's gradients with those of one process."""
    audit_every: Annotated[int | None, _CHECKS] = None
    """Check every N steps that all copies of each weight are equal. Every save checks this too."""
    dry_run: Annotated[bool, _CHECKS] = False
    """Print the layout, and each rank's layers and memory. Loads no weights and starts no ranks."""

    if TYPE_CHECKING:
        given: frozenset[str] = field(init=False)
        """The flags that were given, even if with their default value."""

    def __new__(cls, **given: Any) -> Self:
        options = super().__new__(cls)
        object.__setattr__(options, "given", frozenset(given))
        return options

    def with_defaults(self, defaults: dict[str, Any]) -> Self:
        """A copy that takes from `defaults` the flags that were not given."""
        open_flags = {field.name for field in fields(self)} - self.given
        return self.with_values({name: value for name, value in defaults.items() if name in open_flags})

    def with_values(self, values: dict[str, Any]) -> Self:
        options = replace(self, **values)
        object.__setattr__(options, "given", self.given)
        return options

    def check(self) -> None:
        for name, (least, most) in _RANGES.items():
            require_range(flag(name), getattr(self, name), least, most)
        for name, values in (("betas", self.betas), ("lora_dropout", [self.lora_dropout])):
            if not all(0 <= value < 1 for value in values):
                raise InputError(f"{flag(name)} is {' '.join(map(str, values))}, and must be at least 0 and below 1.")
        for name in self.given & {"betas", "eps"} if self.optimizer == "sgd" else ():
            raise InputError(f"{flag(name)} is AdamW's, and --optimizer is sgd. Leave one out.")
        for name in self.given & {"final_lr", "decay_steps"} if self.decay == "none" else ():
            raise InputError(f"{flag(name)} has no effect with --decay none. Leave one out.")
        if self.new_phase and self.resume:
            raise InputError("--new-phase and --resume both name a checkpoint. Give one, or a bare --resume.")
        if self.resume == [] and self.out is None:
            raise InputError("--resume needs a folder to resume from. Give one after it, or give --out.")
        if not self.model:
            raise InputError("--model is missing. Give a model's folder, or its name on huggingface.co.")
        if not (self.data or self.dry_run):
            raise InputError("--data is missing. Give a file or folder of chats, completions or text.")
        if self.save_every and not self.out:
            raise InputError("--save-every needs --out. Give both, or neither.")
        self._check_data()

    def _check_data(self) -> None:
        if self.eval_every and not (self.eval_data or self.eval_fraction):
            raise InputError("--eval-every needs --eval-data or --eval-fraction. Give one, or leave it out.")
        for first, second in (("steps", "epochs"), ("eval_data", "eval_fraction")):
            if {first, second} <= self.given and getattr(self, first) and getattr(self, second):
                raise InputError(f"{flag(first)} and {flag(second)} do the same job. Give only one.")
        if self.epochs == 0:
            raise InputError("--epochs is 0, and must be more.")
        if self.mix and not (len(self.mix) == len(self.data) and all(1e-100 < each < 1e100 for each in self.mix)):
            weights = " ".join(f"{each:g}" for each in self.mix)
            raise InputError(f"--mix is {weights}. Give a positive weight for each of the {len(self.data)} in --data.")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
