"""`rankwise run`, on scripts that know nothing of rankwise."""

import ipaddress
import json
import multiprocessing
import signal
import subprocess
import sys

import pytest

from rankwise.cli import app
from rankwise.cli.run import with_delimiter
from rankwise.distributed.launch import resources

REPORT = """
import atexit, json, multiprocessing, os, sys, time
from datetime import timedelta
import psutil, torch, torch.distributed as dist
from torch.distributed import init_process_group
from torch.distributed.device_mesh import init_device_mesh
from beside import NUMBER

def total(group=None):
    value = torch.tensor([NUMBER + dist.get_rank()])
    dist.all_reduce(value, group=group)
    return [dist.get_backend(group), value.item()]

sums = [total()]  # with no init at all
for _ in range(2):
    init_process_group("gloo", timeout=timedelta(seconds=50))
    sums += [total(), total(dist.new_group(backend="gloo")), total(init_device_mesh("cpu", (1, 2)).get_group(1))]
    dist.monitored_barrier(timeout=timedelta(seconds=50))
    listening = [each.laddr.ip for each in psutil.Process().net_connections()]
    dist.destroy_process_group()

if not (child := os.fork()):
    sys.exit(3)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
assert sum(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")) == 6
assert sys.stdin.fileno() == 0

unclosed = open(f"{os.path.dirname(__file__)}/rank-{os.environ['RANK']}.json", "w")
found = dict(sums=sums, argv=sys.argv[1:], environ=dict(os.environ), listening=listening, name=__name__)
found["start_method"] = multiprocessing.get_start_method(allow_none=True)
atexit.register(lambda: (time.sleep(1.2 * int(os.environ["RANK"])), json.dump(found, unclosed), unclosed.flush()))
"""

FAILS = """
import os, sys, torch.distributed as dist

class OwnError(Exception):
    pass

if dist.get_rank() == 1:
    exec(sys.argv[1])
dist.barrier()
"""

INTERRUPTED = """
import os, signal, sys, time, torch.distributed as dist

try:
    dist.barrier()
    if dist.get_rank() == 0:
        os.kill(os.getppid(), signal.SIGINT)
    time.sleep(60)
finally:
    if dist.get_rank() == 0:
        time.sleep(1.5)
        open(sys.argv[1], "w").close()
"""


def check_reports(folder, arguments):
    for rank in range(2):
        found = json.loads((folder / f"rank-{rank}.json").read_text())
        assert found["sums"] == [["rankwise", 21]] * 7
        assert (found["argv"], found["name"], found["start_method"]) == (arguments, "__main__", None)
        wanted = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, GROUP_RANK=0, OMP_NUM_THREADS=1)
        assert {name: int(found["environ"][name]) for name in wanted} == wanted
        assert {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"} <= found["environ"].keys()
        yield found


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "report.py").write_text(REPORT)
    (tmp_path / "fails.py").write_text(FAILS)
    (tmp_path / "beside.py").write_text("NUMBER = 10")
    return tmp_path


@pytest.fixture
def forked_ranks(monkeypatch):
    """Spawned ranks would each import torch again."""
    resources.prepare_to_fork(kernels=True)
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method=None: context)


def test_every_group_of_a_script_is_ours(folder, monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "stale.invalid")
    monkeypatch.setenv("PMI_SIZE", "1")
    arguments = ["--help", "--ranks", "5", "--", "-m"]
    assert app.run(["run", "--ranks", "2", str(folder / "report.py"), *arguments]) == 0
    for found in check_reports(folder, arguments):
        assert found["environ"]["MASTER_ADDR"] == "127.0.0.1"
        assert "PMI_SIZE" not in found["environ"]
        assert found["listening"]
        assert all(ipaddress.ip_address(address).is_loopback for address in found["listening"])


def test_a_module_joins_the_ranks_of_torchrun(folder):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    subprocess.run([sys.executable, *torchrun, "-m", "rankwise", "run", "-m", "report", "x"], cwd=folder, check=True)
    assert len(list(check_reports(folder, ["x"]))) == 2


@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("raise OwnError('no data')", 1, "OwnError: no data"),
        ("sys.exit(7)", 7, "rank 1 exited with status 7."),
        ("os.kill(os.getpid(), 9)", 128 + signal.SIGKILL, "rank 1 was killed by SIGKILL."),
    ],
)
def test_the_first_failure_gives_the_status_and_the_only_message(folder, forked_ranks, capfd, code, status, message):
    assert app.run(["run", "--ranks=2", str(folder / "fails.py"), code]) == status
    error = capfd.readouterr().err
    assert error.count(message) == 1
    assert "DeadRankError" not in error
    assert "runpy" not in error


def test_ctrl_c_leaves_a_script_time_to_save(folder, forked_ranks):
    (folder / "interrupted.py").write_text(INTERRUPTED)
    assert app.run(["run", "--ranks=2", str(folder / "interrupted.py"), str(folder / "saved")]) == 128 + signal.SIGINT
    assert (folder / "saved").exists()


@pytest.mark.parametrize(("arguments", "message"), [([], "Name a script"), (["absent.py"], "absent.py does not exist")])
def test_a_missing_script_starts_no_rank(capsys, arguments, message):
    assert app.run(["run", "--ranks", "2", *arguments]) == app.BAD_INPUT
    assert message in capsys.readouterr().err


def test_our_flags_end_at_the_script():
    assert with_delimiter(["--timeout", "5", "-m", "a", "-m"]) == ["--timeout", "5", "-m", "--", "a", "-m"]
    assert with_delimiter(["--ranks=2", "--", "-odd.py"]) == ["--ranks=2", "--", "-odd.py"]
