"""`make gpu-check` and `make simulated-gpu-check`: runs every part, whatever the others do, and prints one summary.

It imports nothing outside the standard library, so that it can say what is missing.
"""

import argparse
import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
SECONDS = 470  # for all parts on a real GPU
_FOR_TESTS = ("accelerate", "hypothesis", "pytest", "pytest-timeout")


class Part(NamedTuple):
    name: str
    arguments: list[str]
    share: float  # of the time
    environment: dict[str, str] | None = None


def missing_packages():
    def is_installed(requirement):
        return any(metadata.distributions(name=re.match(r"[\w.-]+", requirement)[0]))

    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    return [requirement for requirement in (*wanted, *_FOR_TESTS) if not is_installed(requirement)]


def parts_of_tests():
    """Only files that have GPU tests are imported, since others need optional packages."""
    files = {str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py") if "mark.gpu" in path.read_text()}
    commands = {"tests/cuda/test_commands.py"}
    training = {"tests/cuda/test_steps.py", "tests/cuda/test_prediction.py", "tests/training/test_layouts.py"}
    return [
        Part(name, ["-m", "pytest", "-q", "--tb=short", "-m", "gpu", *sorted(chosen)], share)
        for name, chosen, share in [
            ("collectives and layers", files - commands - training, 2),
            ("layouts", training, 3),
            ("commands", commands, 3),
        ]
    ]


def run_part(part, seconds):
    process = subprocess.Popen([sys.executable, *part.arguments], cwd=ROOT, env=part.environment, process_group=0)
    try:
        return "FAILED" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "OUT OF TIME"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # and any rank that it left
        process.wait()


def run_parts(parts, seconds):
    """A part may use its share of the time that is left. Returns whether all passed."""
    began, lines = time.monotonic(), []
    for index, part in enumerate(parts):
        print(f"\n== {part.name}", flush=True)
        start, shares = time.monotonic(), sum(later.share for later in parts[index:])
        outcome = run_part(part, seconds and (seconds - (start - began)) * part.share / shares)
        lines.append((part.name, outcome, time.monotonic() - start))
    print("\nSummary")
    for name, outcome, taken in lines:
        print(f"  {name:<36}{outcome:<13}{taken:4.0f} s")
    return all(outcome == "passed" for _, outcome, _ in lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--simulated", action="store_true", help="on 1 and then 2 simulated devices, with no time limit"
    )
    simulated = parser.parse_args().simulated
    if missing := missing_packages():
        sys.exit(f"This check needs more packages:\n  {sys.executable} -m pip install {' '.join(map(repr, missing))}")
    if simulated:
        from tests.simulated_gpu import build

        if obstacle := build.obstacle():
            sys.exit(f"Cannot run: {obstacle}.")
        parts = [
            part._replace(name=f"{part.name}, {name}", environment=build.environment(gpus))
            for gpus, name in ((1, "1 device"), (2, "2 devices"))
            for part in parts_of_tests()
        ]
        return run_parts(parts, None)
    if subprocess.run([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]).returncode:
        sys.exit("gpu-check needs a CUDA device. Without one, use make simulated-gpu-check.")
    return run_parts([*parts_of_tests(), Part("speed targets", ["-m", "benchmarks.gpu"], 2)], SECONDS)


if __name__ == "__main__":
    sys.exit(0 if main() else 1)
