"""What a launcher's environment variables say about this process. Imports no torch."""

import os
import re
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from rankwise.errors import InputError
from rankwise.private_folders import private_temporary_folder

# SLURM numbers its own steps (batch script, interactive shell) from here up.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0
_PMI_JOB_NAMES = ("PMI_JOBID", "I_MPI_HYDRA_UUID", "SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID")


@dataclass(frozen=True)
class Job:
    """This process's place among those that a launcher started.

    The ranks meet at `store_file` if there is one, and otherwise at rank 0's `address` and `port`.
    """

    launcher: str
    rank: int
    world_size: int
    local_rank: int | None
    address: str | None
    port: int | None
    store_file: str | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.world_size:
            raise InputError(
                f"{self.launcher} gives rank {self.rank} in a world of {self.world_size}. "
                "A rank must be from 0 to one less than the world size."
            )
        if self.port is not None and not 0 < self.port < 1 << 16:
            raise InputError(f"MASTER_PORT is {self.port}, and must be from 1 to 65535.")


def find_job(environ: Mapping[str, str] = os.environ) -> Job | None:
    """The innermost launcher wins: srun may start torchrun or mpirun, whose ranks inherit its variables."""
    return _from_torch_variables(environ) or _from_open_mpi(environ) or _from_pmi(environ) or _from_slurm(environ)


def _from_torch_variables(environ: Mapping[str, str]) -> Job | None:
    rank, world_size = _number(environ, "RANK"), _number(environ, "WORLD_SIZE")
    if rank is None or world_size is None:
        return None
    launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in environ else "the environment (RANK and WORLD_SIZE)"
    address, port = environ.get("MASTER_ADDR"), _number(environ, "MASTER_PORT")
    return Job(launcher, rank, world_size, _number(environ, "LOCAL_RANK"), address, port)


def _from_open_mpi(environ: Mapping[str, str]) -> Job | None:
    rank, world_size = _number(environ, "OMPI_COMM_WORLD_RANK"), _number(environ, "OMPI_COMM_WORLD_SIZE")
    if rank is None or world_size is None or world_size == 1:
        return None
    one_host = _number(environ, "OMPI_COMM_WORLD_LOCAL_SIZE") == world_size
    address = environ.get("MASTER_ADDR") or ("127.0.0.1" if one_host else None)
    port = _port(environ, job_name=environ.get("PMIX_NAMESPACE", ""))
    # mpirun's session folder is private, and goes when the job does.
    session = environ.get("PMIX_SERVER_TMPDIR") if one_host else None
    store_file = os.path.join(session, f"rankwise-{port}") if session else None
    return Job("mpirun", rank, world_size, _number(environ, "OMPI_COMM_WORLD_LOCAL_RANK"), address, port, store_file)


def _from_pmi(environ: Mapping[str, str]) -> Job | None:
    """The mpiexec of MPICH, Intel MPI and their relatives."""
    rank, world_size = _number(environ, "PMI_RANK"), _number(environ, "PMI_SIZE")
    local_size = _number(environ, "MPI_LOCALNRANKS") or _number(environ, "PMI_LOCAL_SIZE")
    # srun sets PMI's variables too, but not those of mpiexec.
    as_in_slurm = rank == _number(environ, "SLURM_PROCID") and world_size in (None, _slurm_tasks(environ))
    from_srun = rank is not None and as_in_slurm and "MPI_LOCALNRANKS" not in environ
    if from_srun or world_size == 1 or (rank is None and not environ.get("PMI_ID")):
        return None
    if rank is None or world_size is None:
        raise InputError(
            "An MPI launcher started this process, but did not set both PMI_RANK and PMI_SIZE. "
            "Set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT on every rank."
        )
    local_rank = _number(environ, "MPI_LOCALRANKID" if "MPI_LOCALRANKID" in environ else "PMI_LOCAL_RANK")
    address, store_file = environ.get("MASTER_ADDR"), None
    port = _port(environ, job_name=" ".join(environ.get(name, "") for name in _PMI_JOB_NAMES))
    if not address and local_size == world_size and (folder := private_temporary_folder()):
        launcher = _pmi_launcher()
        store_file = str(folder / f"store-{launcher.pid}-{launcher.create_time():.0f}")
    return Job("mpiexec", rank, world_size, local_rank, address, port, store_file)


def _pmi_launcher() -> psutil.Process:
    """mpiexec names no job, so this process stands for it: the nearest ancestor that is not a rank's wrapper script."""
    ancestors = psutil.Process().parents()
    for ancestor in ancestors:
        try:
            variables = ancestor.environ()
        except psutil.Error:
            return ancestor
        if any(variables.get(name) != os.environ.get(name) for name in ("PMI_RANK", "PMI_SIZE", "PMI_FD")):
            return ancestor
    return ancestors[-1]


def _from_slurm(environ: Mapping[str, str]) -> Job | None:
    rank, step = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_ID")
    world_size = _slurm_tasks(environ)
    # A batch script or an salloc shell has these variables too, but is a single process.
    outside_srun = environ.get("ENVIRONMENT") == "BATCH" if step is None else step >= _SLURM_SPECIAL_STEPS
    if rank is None or world_size is None or world_size == 1 or outside_srun:
        return None
    if rank == 0 and "SLURM_PTY_PORT" in environ and not _is_task_command(_number(environ, "SLURM_TASK_PID")):
        return None  # typed into the shell of `srun --pty bash`, whose other tasks do not run it
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    address = environ.get("MASTER_ADDR") or (_first_host(nodes) if nodes else None)
    port = _port(environ, job_name=f"{environ.get('SLURM_JOB_ID')}.{step}")
    return Job("srun", rank, world_size, _number(environ, "SLURM_LOCALID"), address, port)


def _slurm_tasks(environ: Mapping[str, str]) -> int | None:
    return _number(environ, "SLURM_STEP_NUM_TASKS") or _number(environ, "SLURM_NTASKS")


def _is_task_command(task: int | None) -> bool:
    """Whether this process is srun's task, or descends from it with no interactive shell or interpreter between."""
    with suppress(psutil.Error):
        for process in (psutil.Process(), *psutil.Process().parents()):
            arguments = process.cmdline()[1:]
            if all(argument.startswith("-") for argument in arguments) or arguments[-1] == "-i":
                return False
            if process.pid == task:
                return True
    return False


def _first_host(nodes: str) -> str:
    """`gpu[07-09,12],cpu3` begins with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def _port(environ: Mapping[str, str], job_name: str) -> int:
    """Without MASTER_PORT, one that all ranks derive alike and other jobs are unlikely to, below the ephemeral ones."""
    return _number(environ, "MASTER_PORT") or 20000 + zlib.crc32(job_name.encode()) % 10000


def _number(environ: Mapping[str, str], name: str) -> int | None:
    if not environ.get(name):
        return None
    try:
        return int(environ[name])
    except ValueError:
        raise InputError(f"{name} is {environ[name]!r}, and must be a whole number.") from None
