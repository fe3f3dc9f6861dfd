"""`--report`: each step's record, sent to TensorBoard or Weights & Biases."""

import importlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from rankwise.errors import InputError
from rankwise.train.run.options import Options

Send = Callable[[int, dict[str, float]], None]
_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb"}


def require_installed(options: Options) -> None:
    if "tensorboard" in options.report and options.out is None:
        raise InputError("--report tensorboard writes to a folder in --out. Give --out too.")
    for name in options.report:
        try:
            importlib.import_module(_MODULES[name])
        except ImportError:
            raise InputError(f"--report {name} needs its package. Run: pip install 'rankwise[{name}]'") from None


@contextmanager
def reporting(
    options: Options, recipe: Mapping[str, Any], steps_done: int, is_first_rank: bool, failures: list[str]
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields the function that takes a step's record. A service that fails is dropped, and noted in `failures`."""
    senders: dict[str, Send] = {}

    @contextmanager
    def noting_failure(name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each client has its own types
            senders.pop(name, None)
            failures.append(f"Could not write --report {name}: {error}.")

    def report(record: Mapping[str, Any]) -> None:
        values = {
            key: float(value) for key, value in record.items() if isinstance(value, int | float) and key != "step"
        }
        for name, send in list(senders.items()):
            with noting_failure(name):
                send(record["step"], values)

    with ExitStack() as stack:
        for name in dict.fromkeys(options.report) if is_first_rank else ():
            with noting_failure(name):
                senders[name], close = _open(name, options, recipe, steps_done)
                stack.callback(noting_failure(name)(close))
        yield report


def _open(name: str, options: Options, recipe: Mapping[str, Any], steps_done: int) -> tuple[Send, Callable[[], None]]:
    """Each service keeps its files in a folder of its own name in --out."""
    module, out = importlib.import_module(_MODULES[name]), options.out
    if name == "wandb":
        run = module.init(dir=out, group=out and out.resolve().name, config={"model": options.model, **recipe})
        return lambda step, values: run.log(values, step=step), run.finish
    assert out
    # purge_step hides the steps that an earlier start took after its last checkpoint.
    writer = module.SummaryWriter(str(out / name), purge_step=steps_done + 1)

    def send(step: int, values: dict[str, float]) -> None:
        for key, value in values.items():
            writer.add_scalar(key, value, step)

    return send, writer.close
