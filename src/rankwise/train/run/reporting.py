"""Each step's record, written to --log and sent to the services in --report."""

import importlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from rankwise.errors import InputError
from rankwise.train.run.options import Options
from rankwise.train.run.outputs import is_regular_file, is_stream, try_lock

Record = Mapping[str, Any]
Send = Callable[[Record], None]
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
def noting_failure(what: str, failures: list[str]) -> Iterator[None]:
    """A log, a report or a trace is not worth the run, so its failure is told once the model is written."""
    try:
        yield
    except Exception as error:  # each service has its own types
        failures.append(f"Could not write {what}: {getattr(error, 'strerror', None) or error}.")


@contextmanager
def reporting(options: Options, recipe: Record, steps_done: int, logged: int, failures: list[str]) -> Iterator[Send]:
    """For rank 0. Yields the function that takes a step's record. A destination that fails is dropped.

    `logged` is the last step that ranks wrote before a restart.
    """
    senders: dict[str, Send] = {}

    def report(record: Record) -> None:
        for name in list(senders):
            send = senders.pop(name)
            with noting_failure(f"{name} from step {record['step']} on", failures):
                send(record)
                senders[name] = send

    with ExitStack() as stack:
        if options.log:
            log = stack.enter_context(closing(_StepLog(options.log, steps_done, logged)))
            senders[f"--log {options.log}"] = log.write
        for service in dict.fromkeys(options.report):
            with noting_failure(name := f"--report {service}", failures):
                senders[name], close = _open_service(service, options, recipe, steps_done)
                stack.callback(noting_failure(name, failures)(close))
        yield report


def _open_service(name: str, options: Options, recipe: Record, steps_done: int) -> tuple[Send, Callable[[], None]]:
    """Each keeps its files in a folder of its own name in --out."""
    module, out = importlib.import_module(_MODULES[name]), options.out
    if name == "wandb":
        run = module.init(dir=out, group=out and out.resolve().name, config={"model": options.model, **recipe})
        return lambda record: run.log(_numbers(record), step=record["step"]), run.finish
    assert out
    # purge_step hides the steps that an earlier start took after its last checkpoint.
    writer = module.SummaryWriter(str(out / name), purge_step=steps_done + 1)

    def send(record: Record) -> None:
        for key, value in _numbers(record).items():
            writer.add_scalar(key, value, record["step"])

    return send, writer.close


def _numbers(record: Record) -> dict[str, float]:
    return {key: float(value) for key, value in record.items() if isinstance(value, int | float) and key != "step"}


class _StepLog:
    """Exactly one JSON line a step, also after a resume that goes back behind the last line."""

    def __init__(self, path: Path, steps_done: int, logged: int) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._file = path.open("ab", buffering=0)
        if is_regular_file(path) and not try_lock(self._file):
            self._file.close()
            raise InputError(f"Another run is writing to --log {path}. Choose another path.")
        # Earlier lines go only when there is a step to replace them.
        self._bytes_kept = _bytes_up_to(path, steps_done) if is_regular_file(path) else None
        self._first_step = logged + 1 if is_stream(path) else 0  # a stream cannot take its lines back

    def write(self, record: Record) -> None:
        if record["step"] < self._first_step:
            return
        if self._bytes_kept is not None:
            self._file.truncate(self._bytes_kept)
            self._bytes_kept = None
        # JSON has no NaN.
        fields = {key: value for key, value in record.items() if value is not None}
        fields |= {key: None for key, value in fields.items() if isinstance(value, float) and not math.isfinite(value)}
        self._file.write(f"{json.dumps(fields)}\n".encode())

    def close(self) -> None:
        self._file.close()


def _bytes_up_to(path: Path, step: int) -> int:
    size = 0
    with path.open("rb") as file:
        for line in file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            size += len(line)
    return size
