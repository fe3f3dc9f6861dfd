"""`--report`: each step's record, sent to TensorBoard or Weights & Biases."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rankwise.errors import InputError
from rankwise.train.run.options import Options

_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def require_installed(options: Options) -> None:
    if "tensorboard" in options.report and options.out is None:
        raise InputError("--report tensorboard writes to a folder in --out. Give --out too.")
    for name in options.report:
        try:
            importlib.import_module(_MODULES[name])
        except ImportError:
            raise InputError(f"--report {name} needs its package. Run: pip install 'rankwise[{name}]'") from None


class Reporter:
    """Rank 0's. Each service keeps its files in a folder of its own name in `out`."""

    def __init__(self, name: str, out: Path | None, settings: Mapping[str, Any], steps_done: int) -> None:
        module = importlib.import_module(_MODULES[name])
        self._is_wandb = name == "wandb"
        if self._is_wandb:
            self._run = module.init(dir=out, group=out and out.resolve().name, config=dict(settings))
        else:
            assert out
            # Hides the steps that an earlier start took after its last checkpoint.
            self._run = module.SummaryWriter(str(out / name), purge_step=steps_done + 1)

    def write(self, record: Mapping[str, Any]) -> None:
        values = {name: float(value) for name, value in record.items() if value is not None and name != "step"}
        if self._is_wandb:
            self._run.log(values, step=record["step"])
        else:
            for name, value in values.items():
                self._run.add_scalar(name, value, record["step"])

    def close(self) -> None:
        if self._is_wandb:
            self._run.finish()
        else:
            self._run.close()
