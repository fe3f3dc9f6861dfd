"""One rank of `rankwise run`: it gives a user's script the environment that torchrun would, and runs it."""

import multiprocessing
import os
import runpy
import socket
import sys
import traceback
from dataclasses import dataclass
from itertools import dropwhile

import torch
import torch.distributed as dist

from rankwise.distributed.group import Group
from rankwise.distributed.launch import find_job, resources
from rankwise.distributed.launch.supervisor import RankExit
from rankwise.distributed.launch.takeover import take_over_process_groups

_MPI_WORLD_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")


class _CollectiveExit(RankExit, dist.DistError):
    """Likely to be another rank's fault, so the launcher prefers that rank's error."""


@dataclass(frozen=True)
class Script:
    command: tuple[str, ...]
    is_module: bool
    optimizes: bool

    def run(self) -> None:
        """Collective, inside the default group."""
        rank, pid = dist.get_rank(), os.getpid()
        _export_torchrun_variables()
        take_over_process_groups()
        multiprocessing.set_start_method(None, force=True)  # this rank was spawned, which is not the script's choice
        if self.optimizes:
            from rankwise.hf.on_load import optimize_on_load

            optimize_on_load()
        try:
            self._run_as_main()
        except SystemExit as error:
            if os.getpid() != pid:  # a child that the script forked, whose status is for the script to read
                raise
            if isinstance(error.code, int) and error.code:
                raise RankExit(f"rank {rank} exited with status {error.code}.", error.code % 256 or 1) from None
            if error.code:
                raise RankExit(f"rank {rank} exited: {error.code}") from None
        except Exception as error:
            if os.getpid() != pid:
                sys.exit(_script_traceback(error))
            # As text: the launcher could not unpickle an error whose class the script defines.
            kind = _CollectiveExit if isinstance(error, dist.DistError) else RankExit
            raise kind(f"rank {rank} failed.\n{_script_traceback(error)}") from None

    def _run_as_main(self) -> None:
        sys.argv, target = list(self.command), self.command[0]
        if self.is_module:
            sys.path[0] = os.getcwd()
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            sys.path[0] = os.path.dirname(os.path.realpath(target))
            runpy.run_path(target, run_name="__main__")


def _export_torchrun_variables() -> None:
    """Frameworks read these to tell that the ranks exist already. Those that torchrun has set are kept."""
    world = Group(dist.group.WORLD)
    job = None if multiprocessing.parent_process() else find_job()  # our own ranks may inherit stale variables
    hosts = world.all_gather_object(socket.gethostname())
    host, unique_hosts = hosts[world.rank], list(dict.fromkeys(hosts))
    resources.share_cores(hosts.count(host))
    variables = {
        "RANK": world.rank,
        "WORLD_SIZE": world.size,
        "ROLE_RANK": world.rank,
        "ROLE_WORLD_SIZE": world.size,
        "ROLE_NAME": "default",
        "LOCAL_RANK": hosts[: world.rank].count(host),
        "LOCAL_WORLD_SIZE": hosts.count(host),
        "GROUP_RANK": unique_hosts.index(host),
        "GROUP_WORLD_SIZE": len(unique_hosts),
        "MASTER_ADDR": (job and job.address) or "127.0.0.1",
        "MASTER_PORT": (job and job.port) or world.broadcast_object(_free_port()),
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
    }
    # Under srun or mpirun, a RANK or LOCAL_RANK was exported by the job script, and is the same on all ranks.
    keeps = job and os.environ.get("RANK") and os.environ.get("WORLD_SIZE")
    os.environ.update({name: str(value) for name, value in variables.items() if not (keeps and name in os.environ)})
    for name in _MPI_WORLD_SIZES:  # Accelerate prefers an outer launcher's, and with a size of 1 shares no gradient
        if os.environ.get(name) != str(world.size):
            os.environ.pop(name, None)
    os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
    if not torch.accelerator.device_count():
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # Accelerate would run each rank as a job of its own


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _script_traceback(error: Exception) -> str:
    """As Python would print it, without the frames that started the script."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = dropwhile(lambda frame: frame.filename in (__file__, "<frozen runpy>"), report.stack)
    return "".join(report.format()).rstrip()
