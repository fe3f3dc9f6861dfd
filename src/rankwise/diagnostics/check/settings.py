"""What to check, and the command that replays one call."""

import re
import shlex
from dataclasses import MISSING, dataclass, fields
from typing import Any

import torch

from rankwise.diagnostics.collectives import COLLECTIVES, Case
from rankwise.diagnostics.names import DTYPES, OPS
from rankwise.errors import InputError, require_range
from rankwise.layout import WORLD
from rankwise.tables import dtype_name


@dataclass(frozen=True)
class Decode:
    """The figures of a tensor-parallel decode step."""

    hidden: int = 4096
    vocab: int = 154_880
    all_reduces: int = 90
    tokens: tuple[int, ...] = (1, 2, 4, 8, 16, 64)
    prefill: int = 2304
    prefill_every: int = 12


@dataclass(frozen=True)
class Replay:
    group: str
    case: Case

    def __str__(self) -> str:
        case = self.case
        words = [case.collective, dtype_name(case.dtype), "x".join(map(str, case.shape))]
        changed = (field.name for field in fields(case) if field.default not in (MISSING, getattr(case, field.name)))
        words += [f"{name}={getattr(case, name)}" for name in changed]
        return ",".join(words + [f"group={self.group}"] * (self.group != WORLD))

    @classmethod
    def parse(cls, text: str) -> "Replay":
        try:
            collective, dtype, shape, *pairs = text.split(",")
            options = dict(pair.split("=") for pair in pairs)
            group = options.pop("group", WORLD)
            values: dict[str, Any] = {name: _read_option(getattr(Case, name), word) for name, word in options.items()}
            case = Case(collective, DTYPES[dtype], tuple(map(int, shape.split("x"))), **values)
            valid = _is_valid(case)
        except (ValueError, KeyError, AttributeError, TypeError):
            valid = False
        if not valid:
            raise InputError(f"--replay {text!r} describes no call. Copy the whole command from a failure's report.")
        return cls(group, case)


def _read_option(default: Any, word: str) -> Any:
    return {"True": True, "False": False}[word] if isinstance(default, bool) else type(default)(word)


def _is_valid(case: Case) -> bool:
    kinds = ("int", "float") if case.dtype.is_floating_point else ("int",)
    known = case.collective in COLLECTIVES and case.op in OPS and case.kind in kinds
    counts = min(case.shape) > 0 and min(case.draw, case.root, case.peer) >= 0 and 0 <= case.misalign < 4096
    joins = case.dim == 0 or (case.collective == "all_gather" and -len(case.shape) <= case.dim < len(case.shape))
    ends = case.collective != "send" or case.root != case.peer
    return known and counts and joins and ends and (case.collective == "all_gather" or not case.in_place)


@dataclass(frozen=True)
class CheckSettings:
    backend: str
    device: str = "cpu"
    communicator: str | None = None
    layout: str | None = None  # as `Layout.spec` gives it
    workload: str = "sweep"
    steps: int | None = None
    duration: float | None = None
    data: str = "both"
    dtypes: tuple[torch.dtype, ...] | None = None
    max_size: int = 16 << 20
    decode: Decode = Decode()
    seed: int = 0
    timeout: float = 30
    replay: Replay | None = None

    @property
    def backend_timeout(self) -> float:
        """Longer than the hang monitor waits, so that it sees each rank still inside the call that hangs."""
        return min(1e8, max(300, 5 * self.timeout))

    def replay_command(self, replay: Replay, hosts: list[str]) -> str:
        """Across hosts the user's own launcher must start it, so --ranks is left out."""
        flags = {
            "ranks": len(hosts) if len(set(hosts)) == 1 else None,
            "backend": self.backend,
            "device": self.device,
            "communicator": self.communicator,
            "layout": self.layout,
            "timeout": None if self.timeout == CheckSettings.timeout else self.timeout,
            "seed": self.seed,
            "replay": replay,
        }
        words = [word for name, value in flags.items() if value is not None for word in (f"--{name}", str(value))]
        return shlex.join(["rankwise", "check", *words])


def read_decode(
    workload: str, model: str | None, tokens: str | None, flags: dict[str, int | None]
) -> tuple[Decode, tuple[torch.dtype] | None]:
    """The decode figures, from flags, or else from the model, or else by default; and the model's dtype."""
    given: dict[str, Any] = {name: value for name, value in flags.items() if value is not None}
    if workload != "decode" and (given or model or tokens):
        flag = next(iter(given), "model" if model else "tokens").replace("_", "-")
        raise InputError(f"--{flag} belongs to the decode workload, but this is {workload}. Add --workload decode.")
    for name, value in given.items():
        require_range(f"--{name.replace('_', '-')}", value, 0 if name == "prefill" else 1)
    if tokens is not None:
        if not re.fullmatch(r"[1-9]\d{0,8}(, ?[1-9]\d{0,8})*", tokens):
            raise InputError(f"--tokens {tokens!r} must be whole numbers above 0, joined by commas, such as 1,8,64.")
        given["tokens"] = tuple(map(int, tokens.split(",")))
    figures, dtypes = _model_figures(model) if model else ({}, None)
    return Decode(**figures | given), dtypes


def _model_figures(name: str) -> tuple[dict[str, Any], tuple[torch.dtype] | None]:
    from rankwise.hf.models import read_sizes  # Without --model, no model library is loaded.

    try:
        hidden, vocab, blocks, dtype = read_sizes(name)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(
            f"--model {name} has no readable config of a language model: {reason} "
            "Give a folder with a config.json, a name on the Hub, or --hidden, --vocab and --all-reduces."
        ) from error
    figures = {"hidden": hidden, "vocab": vocab, "all_reduces": 2 * blocks}
    return figures, (dtype,) if dtype and dtype in DTYPES.values() else None
