"""Each framework's script under `rankwise run`, against the same script under torchrun on Gloo."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.models import assert_same_weights
from tests.train.command import save_model

SCRIPTS = Path(__file__).with_name("scripts")
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
RANKWISE = ["-m", "rankwise", "run", "--ranks=2", "--optimize"]
NEEDS = dict(trainer="accelerate", sft="trl", dpo="trl", accelerate="accelerate", lightning="lightning")


@pytest.mark.frameworks
@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", NEEDS)
def test_a_script_gives_the_losses_that_it_does_on_gloo(name, tmp_path):
    pytest.importorskip(NEEDS[name])
    save_model(tmp_path / "model")
    reports = {}
    for out, launcher in (("gloo", TORCHRUN), ("ours", RANKWISE)):
        subprocess.run([sys.executable, *launcher, SCRIPTS / f"with_{name}.py", "model", out], cwd=tmp_path, check=True)
        reports[out] = json.loads((tmp_path / out / "report.json").read_text())
    gloo, ours = reports.values()
    assert (gloo["backend"], gloo["optimized"], ours["backend"], ours["optimized"]) == ("gloo", False, "rankwise", True)
    assert len(set(gloo["losses"])) == 3
    assert ours["losses"] == pytest.approx(gloo["losses"], abs=2e-4)  # Trainer's log has four decimals
    for saved in (tmp_path / "gloo").glob("*.safetensors"):
        assert_same_weights(load_file(tmp_path / "ours" / saved.name), load_file(saved))
