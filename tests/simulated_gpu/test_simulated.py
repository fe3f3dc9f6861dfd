"""The short part of `make simulated-gpu-check`, and the runner that it shares with `make gpu-check`."""

import subprocess
import sys

import pytest

from tests import gpu_check
from tests.simulated_gpu import build


@pytest.mark.skipif(build.obstacle() is not None, reason=str(build.obstacle()))
def test_training_steps_on_two_simulated_devices():
    chosen = "host_syncs or (two_ranks and (zero-3 or pp)) or (ep-zero3 and not tp)"
    tests = ["tests/cuda/test_steps.py", "tests/cuda/test_prediction.py", "-k", chosen]
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(command, cwd=gpu_check.ROOT, env=build.environment(2), capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


def test_every_part_runs_within_the_time_and_is_in_the_summary(capfd):
    scripts = {"fails": ("exit(1)", 9), "hangs": ("import time; time.sleep(99)", 0.1), "works": ("pass", 9)}
    parts = [gpu_check.Part(name, ["-S", "-c", script], share) for name, (script, share) in scripts.items()]
    assert not gpu_check.run_parts(parts, 20)
    summary = [line.rsplit(None, 2)[0].split(None, 1) for line in capfd.readouterr().out.splitlines()[-3:]]
    assert summary == [["fails", "FAILED"], ["hangs", "OUT OF TIME"], ["works", "passed"]]


def test_missing_packages_are_named(monkeypatch):
    monkeypatch.setattr(gpu_check, "_FOR_TESTS", ("pytest", "not-installed>=1"))
    assert gpu_check.missing_packages() == ["not-installed>=1"]
