"""One rank's whole check: set up the groups and communicators, then run the workload on each."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

from rankwise.clock import RunningClock
from rankwise.diagnostics.check import environment
from rankwise.diagnostics.check.checker import BATCH_BYTES, Checker
from rankwise.diagnostics.check.ledger import Call, Ledger
from rankwise.diagnostics.check.settings import Settings
from rankwise.diagnostics.check.workloads import DEFAULT_STEPS, Workload
from rankwise.diagnostics.collectives import Case
from rankwise.diagnostics.communicators import Torch, make_communicator
from rankwise.diagnostics.control import Control
from rankwise.diagnostics.names import dtype_name, size_name
from rankwise.distributed import mesh
from rankwise.errors import InputError
from rankwise.layout import WORLD, Layout

_SET_UP_SECONDS = 120  # beyond the timeout: a library may compile kernels
_GLOO_TIMEOUT = timedelta(days=20)  # Gloo's would count a pause of the job, so hangs are left to the watchdog
_REPLAY_SECONDS = 10
_FOLLOW_UP_CALLS, _FOLLOW_UP_SECONDS = 1000, 10
_AMPLE_FAILURES = 100  # of a follow-up, after which more would say no more


class Session:
    """`run` is the worker thread's. The watchdog reads the attributes."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.device = torch.empty(0, device=settings.device).device
        self.ledger = Ledger(dist.get_world_size())
        self.hosts: list[str] = []
        self.environments: list[dict[str, str]] = []
        self.checkers: dict[str, Checker] = {}  # by node
        self.skipped: set[str] = set()
        self.checker: Checker | None = None
        self.latest: Call | None = None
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
            self.checker.check(calls, seconds / len(checkers), self._replayed)
            self._follow_up(node, self.checker)
        for checker in checkers.values():
            checker.communicator.close()

    def transports(self) -> dict[str, str]:
        typical = Case("all_reduce", torch.float32, (1,))
        return {node: checker.communicator.transport(typical) for node, checker in self.checkers.items()}

    def _beat(self) -> None:
        self.deadline = self.clock.now() + self.settings.timeout

    def _set_up(self) -> dict[str, Checker]:
        settings = self.settings
        if dist.get_backend() == "gloo":
            dist.distributed_c10d._set_pg_timeout(_GLOO_TIMEOUT)
        control = Control(settings.device, _GLOO_TIMEOUT)
        control.require_same(settings)
        self.hosts = control.hosts
        self.environments = control.gather(environment.describe(self.device, settings.communicator))
        groups = self._groups()
        largest = max(Workload(settings, dist.get_world_size(group)).largest() for group in groups.values())
        remedy = "Use smaller sizes, or fewer ranks on a host."
        control.require_memory(6 * largest + BATCH_BYTES, f"A call of {size_name(largest)}", remedy)
        make = partial(make_communicator, settings.communicator) if settings.communicator else Torch
        return {
            node: Checker(make(group, self.device), control, self.ledger, settings.seed, self._beat)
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

    def _calls(self, node: str, steps: Iterable[tuple[int, Iterable[Case]]], checker: Checker) -> Iterator[Call]:
        for step, cases in steps:
            runnable = (case for case in cases if self._note_support(case, checker))
            if (first := next(runnable, None)) is None:
                raise InputError(
                    f"{self.settings.communicator or self.settings.backend} can make none of this workload's calls. "
                    "Choose another --workload, --dtype or --data."
                )
            for case in itertools.chain([first], runnable):
                self.latest = Call(next(self._numbers), step, node, case)
                yield self.latest

    def _note_support(self, case: Case, checker: Checker) -> bool:
        if checker.communicator.supports(case):
            return True
        if case.collective not in checker.communicator.collectives:
            self.skipped.add(case.collective)
        elif case.dtype not in checker.communicator.dtypes:
            self.skipped.add(dtype_name(case.dtype))
        else:
            self.skipped.add(f"{case.collective} of {dtype_name(case.dtype)}")
        return False

    def _replayed(self) -> bool:
        return self.settings.replay is not None and bool(self.ledger.failures)

    def _is_settled(self) -> bool:
        return all(conclusion.settled for conclusion in self.ledger.blame.conclusions())

    def _follow_up(self, node: str, checker: Checker) -> None:
        """While the blame is unclear, make the failed calls again with new data, as one more step."""
        failed = [replace(failure.call.case, draw=0) for failure in self.ledger.failures if failure.call.node == node]
        if not failed or self._is_settled() or self.latest is None:
            return
        workload = Workload(self.settings, len(checker.group), first_draw=self.latest.case.draw + 8)
        again = itertools.chain.from_iterable(map(workload.with_data, itertools.cycle(dict.fromkeys(failed))))
        step = (self.latest.step + 1, itertools.islice(again, _FOLLOW_UP_CALLS))
        ample = self.ledger.failed_calls.total() + _AMPLE_FAILURES
        checker.check(
            self._calls(node, [step], checker),
            _FOLLOW_UP_SECONDS,
            enough=lambda: self.ledger.failed_calls.total() >= ample or self._is_settled(),
        )
