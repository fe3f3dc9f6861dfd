"""`rankwise export`"""

from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter

from rankwise.distributed import launch
from rankwise.errors import InputError
from rankwise.train.run.outputs import LOCK_FILE, locked, require_writable


def export(
    checkpoint: Path,
    /,
    *,
    out: Path,
    model: str | None = None,
    dtype: Annotated[Literal["fp32", "bf16", "fp16"] | None, Parameter(name=("--dtype", "--export-dtype"))] = None,
    merge: bool | None = None,
    overwrite: bool = False,
) -> None:
    """Turn a checkpoint into a model folder, in one process.

    For example: rankwise export tuned --merge --out merged

    Args:
        checkpoint: The folder of one save. Given a checkpoint folder or a run's --out, the newest save is used.
        out: A new or empty folder for the model and its tokenizer.
        model: The folder or name that gives the config and the tokenizer. By default, the run's own --model.
        dtype: The dtype of the weights. By default the run's --export-dtype, or else the saved dtype.
        merge: Merge an adapter into its base model. This is the default if the run had --merge.
        overwrite: Replace the model in --out.
    """
    require_writable("out", out)
    with launch.importing():
        from rankwise.train.run.exporting import export_save
        from rankwise.train.run.resuming import newest_save

    save = newest_save(checkpoint)
    with locked(out):
        # A run that has not finished has only its checkpoints and logs there.
        is_unfinished_run = out.resolve() == save.resolve().parent.parent and not any(out.glob("*.safetensors"))
        if not (overwrite or is_unfinished_run) and any(entry.name != LOCK_FILE for entry in out.iterdir()):
            raise InputError(f"--out {out} is not empty. Choose another path, or add --overwrite.")
        print(export_save(save, out, model, dtype, merge))
