"""`rankwise run`: start an unmodified script on ranks whose process groups use our backend."""

import signal
import sys
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from rankwise.distributed import launch
from rankwise.errors import InputError

_FLAGS_WITH_VALUES = ("--ranks", "--timeout")


def run(
    *command: Annotated[str, Parameter(name="SCRIPT ARGS", allow_leading_hyphen=True)],
    ranks: int | None = None,
    module: Annotated[bool, Parameter(name=["--module", "-m"])] = False,
    optimize: bool = False,
    timeout: float = launch.DEFAULT_TIMEOUT.total_seconds(),
) -> int:
    """Run a Python script on several ranks, as torchrun would, with its process groups on the rankwise backend.

    For example: rankwise run --ranks 2 --optimize train.py --its-own-flag

    The exit status is the script's. After Ctrl-C it has 30 s to exit, and a second Ctrl-C ends it sooner.

    Args:
        command: The script and its own arguments. They come last.
        ranks: How many ranks to start on this host. If left out, one, or all that torchrun, srun or mpirun started.
        module: Run a module by name, as python -m does.
        optimize: Run each transformers model that the script loads on rankwise's CPU kernels.
        timeout: Seconds that a collective waits for a rank, unless the script gives its own.
    """
    if not command:
        raise InputError("Name a script to run, as in: rankwise run --ranks 2 train.py --its-own-flag")
    if not module and not Path(command[0]).exists():
        raise InputError(f"The script {command[0]} does not exist. Give its path, or add -m to run a module.")
    with launch.importing():
        from rankwise.distributed.launch.supervisor import RankExit
        from rankwise.script import Script

    try:
        launch.run(Script(command, module, optimize).run, ranks=ranks, timeout=timeout, is_script=True)
    except RankExit as error:
        print(f"rankwise: {error}", file=sys.stderr)
        return error.status if error.status > 0 else 128 + signal.Signals(-error.status)
    return 0


def with_delimiter(arguments: list[str]) -> list[str]:
    """Put `--` before the script, so that its own flags, even --help or --ranks, are never read as ours."""
    for position, argument in enumerate(arguments):
        if argument == "--":
            break
        if not argument.startswith("-") and not (position and arguments[position - 1] in _FLAGS_WITH_VALUES):
            return [*arguments[:position], "--", *arguments[position:]]
    return arguments
