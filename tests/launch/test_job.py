import os
import socket
import subprocess
import sys
import tempfile
from functools import partial

import pytest
import torch
import torch.distributed as dist

import rankwise as rw
from rankwise.distributed.launch import find_job

SRUN = {
    "SLURM_PROCID": "5",
    "SLURM_NTASKS": "8",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "ENVIRONMENT": "BATCH",
    "SLURM_STEP_NODELIST": "gpu[07-09,12],cpu3",
}


def test_srun_ranks_meet_on_the_first_host():
    job, first = find_job(SRUN), find_job(SRUN | {"SLURM_PROCID": "0"})
    assert (job.rank, job.world_size, job.local_rank, job.address) == (5, 8, 1, "gpu07")
    assert job.port == first.port != find_job(SRUN | {"SLURM_STEP_ID": "1"}).port


@pytest.mark.parametrize("change", [{"SLURM_STEP_ID": ""}, {"SLURM_STEP_ID": "4294967290"}])
def test_a_batch_script_or_salloc_shell_is_not_a_rank(change):
    assert find_job(SRUN | change) is None


PTY = SRUN | {"SLURM_PROCID": "0", "SLURM_PTY_PORT": "40000", "PMI_RANK": "0", "PMI_SIZE": "8"}
PRINT_JOB = f"{sys.executable} -c 'from rankwise.distributed.launch import find_job; print(find_job())'"


def test_a_command_typed_into_sruns_shell_runs_alone_and_one_that_srun_starts_does_not():
    script = f"export SLURM_TASK_PID=$$; {PRINT_JOB}; true"
    start = partial(subprocess.check_output, env=os.environ | PTY, text=True)
    assert start(["sh"], input=script) == "None\n"
    assert "launcher='srun', rank=0, world_size=8" in start(["sh", "-c", script])
    assert find_job(PTY) is None


def test_pmi_belongs_to_srun_unless_mpiexec_set_it():
    assert find_job(SRUN | {"PMI_RANK": "5", "PMI_SIZE": "8"}).launcher == "srun"
    job = find_job(SRUN | {"PMI_RANK": "3", "PMI_SIZE": "16", "MPI_LOCALNRANKS": "2", "MPI_LOCALRANKID": "1"})
    assert (job.launcher, job.rank, job.world_size, job.local_rank, job.store_file) == ("mpiexec", 3, 16, 1, None)
    with pytest.raises(rw.InputError, match="PMI_SIZE"):
        find_job({"PMI_RANK": "1"})


def test_mpiexec_ranks_meet_with_their_own_job_only_even_through_a_wrapper():
    script = f'export PMI_SIZE=2 MPI_LOCALNRANKS=2; PMI_RANK=0 {PRINT_JOB}; PMI_RANK=1 sh -c "{PRINT_JOB}; true"; true'
    jobs = [subprocess.check_output(["sh", "-c", script], text=True).splitlines() for _ in range(2)]
    first, second = ({line.partition("store_file=")[2] for line in job} for job in jobs)
    assert len(first) == len(second) == 1 and first != second


def test_the_innermost_launcher_wins():
    job = find_job(SRUN | {"RANK": "1", "WORLD_SIZE": "2", "TORCHELASTIC_RUN_ID": "x"})
    assert (job.launcher, job.rank, job.world_size) == ("torchrun", 1, 2)


@pytest.mark.parametrize("change", [{"RANK": "two"}, {"RANK": "2"}, {"MASTER_PORT": "70000"}])
def test_bad_variables_are_named(change):
    with pytest.raises(rw.InputError, match=next(iter(change))):
        find_job({"RANK": "0", "WORLD_SIZE": "2"} | change)


def join_by_variables(rank, world, _init_method, rank_name, size_name, variables):
    os.environ.update(variables, **{rank_name: str(rank), size_name: str(world)})
    tempfile.tempdir = None  # so that TMPDIR is read again
    mesh = rw.init(rw.Layout(dp=-1), device="cpu", timeout=60)
    total = torch.tensor([rank + 1])
    dist.all_reduce(total, group=mesh.group("dp"))
    return total.item()


@pytest.mark.parametrize("names", [("RANK", "WORLD_SIZE"), ("SLURM_PROCID", "SLURM_NTASKS"), ("PMI_RANK", "PMI_SIZE")])
def test_init_joins_at_the_master_address(ranks, names):
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    assert ranks.run(2, join_by_variables, *names, variables, backend=None, fresh=True) == [3, 3]


def test_init_joins_mpirun_on_one_host_without_an_address(ranks, tmp_path):
    variables = {"OMPI_COMM_WORLD_LOCAL_SIZE": "2", "PMIX_SERVER_TMPDIR": str(tmp_path)}
    names = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
    assert ranks.run(2, join_by_variables, *names, variables, backend=None, fresh=True) == [3, 3]


def test_init_joins_mpiexec_on_one_host_without_an_address(ranks, tmp_path):
    variables = {"MPI_LOCALNRANKS": "2", "TMPDIR": str(tmp_path)}
    assert ranks.run(2, join_by_variables, "PMI_RANK", "PMI_SIZE", variables, backend=None, fresh=True) == [3, 3]


def test_a_missing_address_is_explained(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(rw.InputError, match="Set MASTER_ADDR"):
        rw.init(rw.Layout(dp=2))
