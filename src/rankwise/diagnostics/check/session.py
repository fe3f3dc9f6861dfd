"""One rank's whole check: set up the groups and communicators, then run the workload on each."""

import itertools
import math
import os
import platform
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib import metadata

import torch
import torch.distributed as dist

from rankwise import _compat
from rankwise.clock import RunningClock
from rankwise.diagnostics.check.checker import BATCH_BYTES, Checker
from rankwise.diagnostics.check.history import History, NumberedCall
from rankwise.diagnostics.check.settings import CheckSettings
from rankwise.diagnostics.check.workloads import DEFAULT_STEPS, Workload
from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import Torch, make_communicator
from rankwise.diagnostics.control import Control
from rankwise.diagnostics.names import size_name
from rankwise.distributed import mesh
from rankwise.errors import InputError
from rankwise.layout import WORLD, Layout
from rankwise.tables import dtype_name

_SET_UP_SECONDS = 120  # beyond the timeout: a library may compile kernels
_GLOO_TIMEOUT = timedelta(days=20)  # Gloo's would count a pause of the job, so hangs are left to the hang monitor
_REPLAY_SECONDS = 10
_FOLLOW_UP_CALLS, _FOLLOW_UP_SECONDS = 1000, 10
_ENOUGH_FAILURES = 100  # of a follow-up, after which more would say no more
_PREFIXES = ("NCCL_", "GLOO_", "VLLM_HOST_IP", "TORCH_NCCL_", "RCCL_", "RANKWISE_")
_PACKAGES = {"deepspeed": "deepspeed", "mpi": "mpi4py", "vllm": "vllm", "pynccl": "vllm"}


class Session:
    """`run` runs on the worker thread. The hang monitor reads the attributes."""

    def __init__(self, settings: CheckSettings) -> None:
        self.settings = settings
        self.device = torch.empty(0, device=settings.device).device
        self.history = History(dist.get_world_size())
        self.hosts: list[str] = []
        self.environments: list[dict[str, str]] = []
        self.checkers: dict[str, Checker] = {}  # by node
        self.skipped: set[str] = set()
        self.checker: Checker | None = None
        self.latest: NumberedCall | None = None
        self.clock = RunningClock()
        self.deadline = _SET_UP_SECONDS + settings.timeout
        self._numbers = itertools.count()
        by_time = settings.duration is not None and settings.steps is None
        self.steps = (
            None if by_time else settings.steps or DEFAULT_STEPS["replay" if settings.replay else settings.workload]
        )

    def run(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        self.checkers = checkers = self._set_up()
        seconds = self.settings.duration or (_REPLAY_SECONDS if self.settings.replay else math.inf)
        for node, self.checker in checkers.items():
            workload = Workload(self.settings, len(self.checker.group))
            steps = itertools.count() if self.steps is None else range(self.steps)
            calls = self._calls(node, ((step, workload.step(step)) for step in steps), self.checker)
            self.checker.check(calls, seconds / len(checkers), self._replay_has_failed)
            self._follow_up(node, self.checker)
        for checker in checkers.values():
            checker.communicator.close()

    def transports(self) -> dict[str, str]:
        typical = Case("all_reduce", torch.float32, (1,))
        return {node: checker.communicator.transport(typical) for node, checker in self.checkers.items()}

    def _reset_deadline(self) -> None:
        self.deadline = self.clock.now() + self.settings.timeout

    def _set_up(self) -> dict[str, Checker]:
        settings = self.settings
        if dist.get_backend() == "gloo":
            _compat.set_group_timeout(_GLOO_TIMEOUT)
        control = Control(settings, _GLOO_TIMEOUT)
        self.hosts = control.hosts
        self.environments = control.all_gather_object(_environment(self.device, settings.communicator))
        groups = self._groups()
        largest = max(Workload(settings, dist.get_world_size(group)).largest() for group in groups.values())
        remedy = "Use smaller sizes, or fewer ranks on a host."
        control.require_memory(6 * largest + BATCH_BYTES, f"A call of {size_name(largest)}", remedy)
        make = partial(make_communicator, settings.communicator) if settings.communicator else Torch
        return {
            node: Checker(make(group, self.device), control, self.history, settings.seed, self._reset_deadline)
            for node, group in groups.items()
        }

    def _groups(self) -> dict[str, dist.ProcessGroup]:
        """This rank's group at each node of the tree, less those with one member or with another node's members."""
        assert dist.group.WORLD is not None
        groups = {WORLD: dist.group.WORLD}
        if self.settings.layout:
            tree = mesh.init(Layout.parse(self.settings.layout), device=self.settings.device)
            for node in tree.layout.names:
                if tree.size(node) not in (1, tree.size()) and tree.group(node) not in groups.values():
                    groups[node] = tree.group(node)
        if not (replay := self.settings.replay):
            return groups
        if replay.group not in groups or max(replay.case.root, replay.case.peer) >= groups[replay.group].size():
            raise InputError(
                f"--replay {replay} does not fit these ranks. Use the --ranks and --layout of the first run."
            )
        return {replay.group: groups[replay.group]}

    def _calls(
        self, node: str, steps: Iterable[tuple[int, Iterable[Case]]], checker: Checker
    ) -> Iterator[NumberedCall]:
        for step, cases in steps:
            runnable = (case for case in cases if self._is_supported(case, checker))
            if (first := next(runnable, None)) is None:
                raise InputError(
                    f"{self.settings.communicator or self.settings.backend} can make none of this workload's calls. "
                    "Choose another --workload, --dtype or --data."
                )
            for case in itertools.chain([first], runnable):
                self.latest = NumberedCall(next(self._numbers), step, node, case)
                yield self.latest

    def _is_supported(self, case: Case, checker: Checker) -> bool:
        """If not, record what was skipped."""
        if checker.communicator.supports(case):
            return True
        if case.collective not in checker.communicator.collectives:
            self.skipped.add(case.collective)
        elif case.dtype not in checker.communicator.dtypes:
            self.skipped.add(dtype_name(case.dtype))
        else:
            self.skipped.add(f"{case.collective} of {dtype_name(case.dtype)}")
        return False

    def _replay_has_failed(self) -> bool:
        return self.settings.replay is not None and bool(self.history.failures)

    def _is_conclusive(self) -> bool:
        return all(conclusion.conclusive for conclusion in self.history.blame.conclusions())

    def _follow_up(self, node: str, checker: Checker) -> None:
        """While the blame is unclear, make the failed calls again with new data, as one more step."""
        failed = [replace(failure.call.case, draw=0) for failure in self.history.failures if failure.call.node == node]
        if not failed or self._is_conclusive() or self.latest is None:
            return
        workload = Workload(self.settings, len(checker.group), first_draw=self.latest.case.draw + 8)
        again = itertools.chain.from_iterable(map(workload.with_data, itertools.cycle(dict.fromkeys(failed))))
        step = (self.latest.step + 1, itertools.islice(again, _FOLLOW_UP_CALLS))
        limit = self.history.failed_calls.total() + _ENOUGH_FAILURES
        checker.check(
            self._calls(node, [step], checker),
            _FOLLOW_UP_SECONDS,
            enough=lambda: self.history.failed_calls.total() >= limit or self._is_conclusive(),
        )


def _environment(device: torch.device, communicator: str | None) -> dict[str, str]:
    """Versions and variables that bear on collectives. One that differs between ranks is often the cause."""
    facts = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in filter(None, ("rankwise", _PACKAGES.get(communicator or ""))):
        with suppress(metadata.PackageNotFoundError):  # when run from a source tree
            facts[package] = metadata.version(package)
    if device.type == "cuda":
        facts["cuda"] = str(torch.version.cuda or torch.version.hip)
        facts["gpu"] = torch.cuda.get_device_name(device)
        if torch.distributed.is_nccl_available():
            facts["nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return facts | {name: value for name, value in sorted(os.environ.items()) if name.startswith(_PREFIXES)}
