"""The `rankwise` command. Only the chosen command's module is imported, and errors become one message."""

import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Sequence
from typing import Any

from cyclopts import App, CycloptsError, Parameter, Token, UnusedCliTokensError, convert

from rankwise.cli.config_file import read_config_file
from rankwise.errors import InputError, RankwiseError
from rankwise.out_of_memory import explaining_out_of_memory

_COMMANDS = {
    "train": "Train a transformers causal language model on any mix of parallelisms.",
    "generate": "Generate text with a model or an adapter, on one rank or several.",
    "export": "Turn a checkpoint into a model folder.",
    "run": "Run your own script on several ranks, over the rankwise backend.",
    "check": "Verify a cluster's collectives, and name any rank or link at fault.",
    "bench": "Time collectives, and compare backends.",
    "layout": "Show where each rank of a layout sits, and which groups cross hosts.",
    "schedule": "Draw, compare and search pipeline schedules.",
}
FAILED, BAD_INPUT = 1, 2
_FIRST_RANK_HEAD_START_SECONDS = 5


def main() -> None:
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.exit(run(sys.argv[1:]))


def run(arguments: Sequence[str]) -> int:
    """Run one command, and return its exit status."""
    if arguments and arguments[0] == "run":
        from rankwise.cli.run import with_delimiter

        arguments = ["run", *with_delimiter(list(arguments[1:]))]
    try:
        with explaining_out_of_memory():
            status = _app(chosen=arguments[:1])(arguments)
        sys.stdout.flush()
    except UnusedCliTokensError as error:
        stray = shlex.join(error.unused_tokens or ())
        return _report(f"{stray}: a value needs its flag before it. See rankwise {arguments[0]} --help.", BAD_INPUT)
    except (CycloptsError, InputError) as error:
        return _report(str(error), BAD_INPUT)
    except KeyboardInterrupt:
        return _report("Interrupted.", 128 + signal.SIGINT)
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except _expected_failures() as error:
        return _report(str(error), FAILED)
    return status if isinstance(status, int) else 0


def _app(chosen: Sequence[str]) -> App:
    app = App(
        name="rankwise",
        help="Run one PyTorch model on many processes. For a command's flags, run: rankwise COMMAND --help",
        help_format="plaintext",
        default_parameter=Parameter(negative=(), converter=_converted, show_default=_default_text),
        config=read_config_file,
        result_action="return_value",
        print_error=False,
        exit_on_error=False,
        suppress_keyboard_interrupt=False,
    )
    for position, (name, summary) in enumerate(_COMMANDS.items()):
        # A summary saves importing the command for the list, but would replace the docstring in its own --help.
        app.command(
            f"rankwise.cli.{name}:{name}", name=name, help=None if name in chosen else summary, sort_key=position
        )
    return app


def _converted(hint: Any, tokens: Sequence[Token]) -> Any:
    """Cyclopts would round 1.5 ranks to 2."""
    value = convert(hint, tokens)
    if type(value) is int and re.search(r"\.|e-", tokens[0].value) and float(tokens[0].value) != value:
        raise ValueError(f"{tokens[0].value} is not a whole number.")
    return value


def _default_text(default: object) -> str | None:
    """That a switch is off, or an option not given, goes without saying."""
    return None if default is None or default is False or default in ((), [], "") else str(default)


def _expected_failures() -> tuple[type[Exception], ...]:
    """Errors whose text is enough. Any other is a bug, and keeps its traceback."""
    distributed = sys.modules.get("torch.distributed")
    return (RankwiseError, OSError, *([distributed.DistError] if distributed else []))


def _report(message: str, status: int) -> int:
    local_rank = "LOCAL_RANK" if "TORCHELASTIC_RUN_ID" in os.environ else "OMPI_COMM_WORLD_LOCAL_RANK"
    if os.environ.get(local_rank, "0") != "0":
        # Where every rank has this error, torchrun and mpirun end the others once the first has shown it.
        time.sleep(_FIRST_RANK_HEAD_START_SECONDS)
    if sys.stderr.isatty():
        sys.stderr.write("\x1b[?25h")  # A killed rank's progress bar leaves the cursor hidden.
    print(f"rankwise: {message}", file=sys.stderr, flush=True)
    return status
