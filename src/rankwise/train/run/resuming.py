"""What a save says about the run that made it, and what a resumed run keeps of that."""

from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

from rankwise._compat import tree_map_only
from rankwise.checkpoint.folder import latest_save, read_manifest, saves_in
from rankwise.checkpoint.values import decode
from rankwise.data.batches import Dataset
from rankwise.data.files import is_hub_name
from rankwise.distributed.launch import Job
from rankwise.distributed.roles import AXES
from rankwise.errors import InputError
from rankwise.hf.description import ModelIdentity, config_differences
from rankwise.hf.loading import absolute_name
from rankwise.schedules import KINDS
from rankwise.train.run.options import Options, flag
from rankwise.train.run.outputs import CHECKPOINTS, continues_in_place, is_replaced, is_stream

# Every flag but these is saved, and kept by a resumed run that does not give it.
_NOT_SAVED = ("overwrite", "verify", "dry_run", "preview", "config", "new_phase")
# How runs behaved before each of these was saved. Add a flag here if its default is something else.
_BEFORE_IT_WAS_SAVED: dict[str, Any] = {"decay_all": True, "lora": None, "packing": "stream", "eval_batches": 100}
# With any of these changed, a checkpoint's place in the data or its optimizer state would mean something else.
_STATE_FLAGS = ("optimizer", "lora", "lora_alpha", "lora_targets")
_MUST_MATCH = ("data", "packing", "mix", "eval_fraction", "seq", "seed", *_STATE_FLAGS)
# A new phase has its own length, schedule and files.
_OF_ONE_PHASE = ("steps", "epochs", "warmup", "decay_steps", "final_lr", "resume", "log", "trace")
_HELD_OUT = {"eval_data", "eval_fraction"}


def save_to_resume(options: Options) -> Path | None:
    """A bare --resume takes the newest save in --out, if there is one. So does a repeat of the command that made it."""
    save = _requested_save(options)
    if save is None or not is_replaced(save) or [save] == options.resume:
        return save
    if options.overwrite and not options.resume:
        return None
    raise InputError(
        f"{save} is of an earlier run. The run that began there with --overwrite saved nothing. To start that again, "
        f"repeat its command. To continue the earlier run, give --resume {save}."
    )


def _requested_save(options: Options) -> Path | None:
    in_out = saves_in(options.out / CHECKPOINTS) if options.out and options.resume is not None else []
    if not options.resume:
        return in_out[-1] if in_out else None
    folder = options.resume[0]
    may_be_repeat = in_out and not options.overwrite and not continues_in_place(options, folder)
    if may_be_repeat and SavedRun.read(in_out[-1]).flags.get("resume") == [folder.absolute()]:
        return in_out[-1]
    return newest_save(folder)


def newest_save(folder: Path) -> Path:
    """Of a run's --out, a folder of saves, or one save."""
    return latest_save(folder / CHECKPOINTS if (folder / CHECKPOINTS).is_dir() else folder)


def description_to_save(
    options: Options, job: Job | None, recipe: dict[str, Any], model: ModelIdentity
) -> dict[str, Any]:
    """With the number of `sequences` done, this is a save's `extra`."""
    flags = {field.name: getattr(options, field.name) for field in fields(options) if field.name not in _NOT_SAVED}
    flags["model"] = absolute_name(options.model)
    if options.schedule not in ("auto", *KINDS):
        flags["schedule"] = absolute_name(options.schedule)
    if options.chat_template:
        flags["chat_template"] = absolute_name(options.chat_template)
    hub_names = set(filter(is_hub_name, options.data + options.eval_data))
    flags["out"] = options.out and options.out.resolve()
    flags |= {name: None for name in ("log", "trace") if flags[name] and is_stream(flags[name])}
    return {
        "recipe": recipe,
        # Links are not resolved, since a data file's own name gives its format.
        "flags": tree_map_only(Path, lambda path: {"path": str(path if path in hub_names else path.absolute())}, flags),
        "model": asdict(model),
        "launcher_ranks": job and job.world_size,
    }


@dataclass(frozen=True)
class SavedRun:
    """Release 0.1.0 saved only `sequences` and `recipe`."""

    path: Path
    step: int
    sequences: int
    recipe: dict[str, Any]
    flags: dict[str, Any]
    model: ModelIdentity | None
    launcher_ranks: int | None
    layout: str = ""

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = read_manifest(path)
        progress = manifest["progress"]
        extra = decode(progress["extra"])
        if not (isinstance(extra, dict) and {"sequences", "recipe"} <= extra.keys()):
            raise InputError(f"{path} was not saved by `rankwise train`. Export it, and give that as --model.")
        flags = _BEFORE_IT_WAS_SAVED | {name: _decoded(value) for name, value in extra.get("flags", {}).items()}
        # The recipe has the numbers that defaults came to, and for the data only a checksum.
        flags |= {name: value for name, value in extra["recipe"].items() if name != "data"}
        model = ModelIdentity(**extra["model"]) if "model" in extra else None
        ranks = extra.get("launcher_ranks")
        return cls(
            path, progress["steps"], extra["sequences"], extra["recipe"], flags, model, ranks, manifest["layout"]
        )

    def complete(self, options: Options, job: Job | None) -> Options:
        """`options`, with this run's value for each flag that was not given and still makes sense."""
        dropped = {"out"}
        is_other_layout = any(getattr(options, axis) != self.flags.get(axis) for axis in options.given & {*AXES})
        if is_other_layout or (job and job.world_size) != self.launcher_ranks:
            dropped |= {*AXES, "schedule"}
        if options.given & {"steps", "epochs"}:
            dropped |= {"steps", "epochs"}
        if options.out is None:
            dropped |= {"save_every"}
        if options.out is None or options.out.resolve() != self.flags.get("out"):
            dropped |= {"log", "trace"}  # They are still the other run's.
        if options.batch and options.batch % (self.flags.get("microbatches") or 1):
            dropped |= {"microbatches"}
        return options.with_defaults({name: value for name, value in self.flags.items() if name not in dropped})

    def begin_phase(self, options: Options, job: Job | None) -> Options:
        """As `complete`, for a --new-phase. It names this very save, since the folder may get a newer one."""
        dropped = {*_OF_ONE_PHASE, *(("mix", "text_field") if "data" in options.given else ())}
        dropped |= _HELD_OUT if options.given & _HELD_OUT else set()
        flags = {name: value for name, value in self.flags.items() if name not in dropped}
        return replace(self, flags=flags).complete(options, job).with_values({"new_phase": self.path})

    def require_same_state(self, options: Options, model: ModelIdentity) -> None:
        """That a new phase can take this run's weights and optimizer state."""
        self.require_same_model(options, model)
        self.changes({name: getattr(options, name) for name in _STATE_FLAGS})

    def last_step(self, options: Options, batch: int, data: Dataset) -> int:
        """Of the resumed run. With another batch, the same epochs take other steps."""

        def end_of_epochs(size: int) -> int:
            return self.step + data.steps_until(self.sequences, size, options.epochs or 1)

        if options.steps is None:
            return end_of_epochs(batch)
        is_recounted = "steps" not in options.given and batch != self.recipe["batch"]
        if is_recounted and options.steps in (self.step, end_of_epochs(self.recipe["batch"])):
            return end_of_epochs(batch)
        if self.step > options.steps:
            raise InputError(f"{self.path} is at step {self.step}, past --steps {options.steps}. Raise it.")
        return options.steps

    def changes(self, recipe: dict[str, Any]) -> list[str]:
        """How `recipe` differs from this run's. A change that would make the save meaningless is refused."""
        before = self.flags | self.recipe
        changed = [name for name, value in recipe.items() if before.get(name, value) != value]
        for name in (name for name in changed if name in _MUST_MATCH):
            raise InputError(
                f"{self.path} was saved with {flag(name)} {before[name]}, and this run has {recipe[name]}. "
                "Resume with the same, or start a new run with an exported model as --model."
            )
        return [f"{flag(name)} was {before[name]}" for name in changed]

    def require_same_model(self, options: Options, model: ModelIdentity) -> None:
        if self.model is None:
            return
        differences = config_differences(self.model.config, model.config)
        reasons = [f"whose {key} is {was}, not {now}" for key, was, now in differences]
        # The run's own export has other weights, and so may its starting model by now. The save replaces them.
        allowed = (self.flags["model"], str(self.flags["out"]), str(self.path.resolve().parent.parent))
        if model.weights != self.model.weights and absolute_name(options.model) not in allowed:
            reasons.append("which has other weights")
        if reasons:
            raise InputError(
                f"--model {options.model} is not the model of {self.path}. That run began with {self.flags['model']}, "
                f"{reasons[0]}. Resume with that model, or start a new run in another --out."
            )


def _decoded(value: Any) -> Any:
    if isinstance(value, list):
        return [_decoded(item) for item in value]
    return Path(value["path"]) if isinstance(value, dict) else value
