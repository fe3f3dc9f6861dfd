"""What a launcher's environment variables say about this process. Imports no torch."""

import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from rankwise.errors import InputError

# SLURM numbers its own steps (batch script, interactive shell) from here up.
_SLURM_SPECIAL_STEPS = 0xFFFFFFF0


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
    return _from_torch_variables(environ) or _from_open_mpi(environ) or _from_slurm(environ)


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


def _from_slurm(environ: Mapping[str, str]) -> Job | None:
    rank, step = _number(environ, "SLURM_PROCID"), _number(environ, "SLURM_STEP_ID")
    world_size = _number(environ, "SLURM_STEP_NUM_TASKS") or _number(environ, "SLURM_NTASKS")
    # A batch script or an salloc shell has these variables too, but is a single process.
    outside_srun = environ.get("ENVIRONMENT") == "BATCH" if step is None else step >= _SLURM_SPECIAL_STEPS
    if rank is None or world_size is None or world_size == 1 or outside_srun:
        return None
    nodes = environ.get("SLURM_STEP_NODELIST") or environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST")
    address = environ.get("MASTER_ADDR") or (_first_host(nodes) if nodes else None)
    port = _port(environ, job_name=f"{environ.get('SLURM_JOB_ID')}.{step}")
    return Job("srun", rank, world_size, _number(environ, "SLURM_LOCALID"), address, port)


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
