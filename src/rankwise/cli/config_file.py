"""`--config FILE`: a command's flags from a file. Those on the command line win."""

from pathlib import Path
from typing import Any

from cyclopts import App, ArgumentCollection, CycloptsError, config

from rankwise.errors import InputError

_READERS: dict[str, Any] = {".toml": config.Toml, ".yaml": config.Yaml, ".yml": config.Yaml, ".json": config.Json}
_MAX_BYTES = 1 << 20


def read_config_file(app: App, commands: tuple[str, ...], arguments: ArgumentCollection) -> None:
    """Cyclopts calls this once it has parsed the command line."""
    for name in [token.value for argument in arguments if "--config" in argument.names for token in argument.tokens]:
        path = Path(name)
        if (reader := _READERS.get(path.suffix.lower())) is None:
            raise InputError(f"--config {path} has no known ending. Use {', '.join(_READERS)}.")
        if not path.is_file() or path.stat().st_size > _MAX_BYTES:
            raise InputError(f"--config {path} is not a file of at most 1 MiB. Check the path.")
        try:
            flags = reader(path, encoding="utf-8-sig").config
        except CycloptsError as error:
            raise InputError(f"Cannot read --config {path}: {error}") from None
        if not isinstance(flags, dict) or any(isinstance(value, dict) for value in flags.values()):
            raise InputError(f"--config {path} must map flags' names to their values, with no sections.")
        given = {key: value for key, value in flags.items() if value is not None}
        if isinstance(given.get("resume"), bool) and given.pop("resume"):
            given["resume"] = []  # a bare --resume
        config.Dict(given, source=str(path), use_commands_as_keys=False)(app, commands, arguments)
