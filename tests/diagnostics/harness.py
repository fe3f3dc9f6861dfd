"""Runs the checker inside the pool's ranks, or as a user would from a shell."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryFile
from unittest.mock import patch

import torch.distributed as dist

from rankwise.cli import app
from rankwise.diagnostics.check.command import run
from rankwise.diagnostics.check.settings import CheckSettings, Decode

ROOT = Path(__file__).parents[2]
FAULTY = "tests.diagnostics.faults:factory"
SMALL_DECODE = {
    "workload": "decode",
    "steps": 8,
    "decode": Decode(hidden=128, vocab=1200, all_reduces=3, tokens=(1, 2, 4, 8), prefill=0),
}
SMALL_FLAGS = ["--workload", "decode", "--hidden", "128", "--vocab", "1200", "--all-reduces", "3", "--prefill", "0"]


def check(settings, faults=()):
    """One rank's report."""
    with patch.dict(os.environ, FAULTS=json.dumps(faults)):
        return run(CheckSettings(dist.get_backend(), **settings), deliver=lambda report: None)


def check_faulty(ranks, world, *faults, fresh=False, **settings):
    settings = SMALL_DECODE | {"communicator": FAULTY} | settings
    return ranks.run(world, check, settings, faults, fresh=fresh)[0]


def command(*arguments, **variables):
    """Run `python -m rankwise`. Return its exit status, stdout and stderr."""
    words = [sys.executable, "-m", "rankwise", *map(str, arguments)]
    done = subprocess.run(words, cwd=ROOT, env=os.environ | variables, text=True, capture_output=True, timeout=170)
    return done.returncode, done.stdout, done.stderr


def command_in_pool(rank, world, init_method, arguments, variables):
    """The same in a fresh process of the pool, which has its imports behind it. `variables` is by rank."""
    os.environ.update(variables[rank])
    with TemporaryFile("w+") as sys.stdout, TemporaryFile("w+") as sys.stderr:
        status = app.run(list(map(str, arguments)))
        for stream in (sys.stdout, sys.stderr):
            stream.seek(0)
        return status, sys.stdout.read(), sys.stderr.read()
