"""A run that fails loses neither its own work nor an earlier run's."""

import pytest
import torch

from rankwise.checkpoint.background import PendingSave
from rankwise.errors import CheckpointError, InputError
from rankwise.train.run.outputs import locked
from rankwise.train.trainer import Trainer
from tests.models import assert_same_weights
from tests.train.command import SGD, files_in, logged, one_process, train, weights

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize(
    "flags",
    [
        "--steps 1 --lr 1e300",  # The last update makes the weights infinite,
        "--steps 1 --lr 1e30 --optimizer sgd --dp 2",  # or finite but useless.
        "--steps 4 --lr 1e30 --save-every 4",
    ],
)
def test_a_diverged_run_fails_and_writes_nothing(folder, capfd, flags):
    assert train(f"--seq 16 --out out {flags}") == 1
    assert "diverged" in capfd.readouterr().err
    assert not (folder / "out").exists()


def test_a_diverged_run_keeps_the_good_saves_and_the_model(folder):
    assert train(f"{SGD} --steps 2 --save-every 1 --out out") == 0
    before = files_in(folder / "out")
    assert train("--steps 50 --lr 1e30 --out out --resume") == 1
    assert files_in(folder / "out") == before


def test_a_run_that_ends_on_a_skipped_step_fails_but_keeps_its_good_weights(folder, monkeypatch):
    def step(self, batch, step=Trainer.step):
        factor = torch.nan if self.steps == 1 else 1
        with self.model.model.norm.register_forward_hook(lambda module, inputs, output: output * factor):
            return step(self, batch)

    monkeypatch.setattr(Trainer, "step", step)
    assert train(f"{SGD} --steps 2 --out out") == 1
    assert not (folder / "out/model.safetensors").exists()
    assert train("--out out --resume") == 0
    assert_same_weights(weights("out"), one_process(folder, steps=1)[0].state_dict())


def test_a_second_run_into_one_out_is_refused(folder, capfd, monkeypatch):
    def step(self, batch, step=Trainer.step):
        with pytest.raises(InputError, match="Another run"), locked(folder / "out"):
            pass
        return step(self, batch)

    with locked(folder / "out"):
        assert train(f"{SGD} --steps 1 --out out --overwrite") == 2
    assert "Another run is writing to --out" in capfd.readouterr().err
    monkeypatch.setattr(Trainer, "step", step)
    assert train(f"{SGD} --steps 1 --out out") == 0


def test_overwrite_removes_nothing_before_its_replacement_exists(folder, capfd, monkeypatch):
    flags = f"{SGD} --save-every 1 --out out --log out/log --overwrite"
    assert train(f"{flags} --steps 2") == 0
    before = files_in(folder / "out")
    capfd.readouterr()
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", lambda self, batch: torch.empty(1 << 60, dtype=torch.uint8))
        assert train(f"{flags} --steps 1") == 1
    (message,) = capfd.readouterr().err.splitlines()
    assert message.startswith("rankwise: Out of memory")
    assert files_in(folder / "out").items() >= before.items()
    assert train("--out out --resume") == 2
    assert "--resume out/checkpoints/save-000002" in capfd.readouterr().err
    assert train(f"{flags} --steps 1 --resume") == 0
    assert [save.name for save in (folder / "out/checkpoints").iterdir()] == ["save-000003"]
    assert len(logged(folder / "out/log")) == 1


def test_memory_that_runs_out_during_a_save_is_one_line_and_the_save_is_finished(folder, capfd, monkeypatch):
    def step(self, batch, step=Trainer.step):
        return torch.empty(1 << 60, dtype=torch.uint8) if self.steps else step(self, batch)

    def close(self, seconds, close=PendingSave.close):
        assert not (folder / "absent").exists()  # overwrites errno, as a wait may
        close(self, seconds)

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(PendingSave, "close", close)
    assert train(f"{SGD} --steps 2 --save-every 1 --out out") == 1
    assert capfd.readouterr().err.splitlines()[-1].startswith("rankwise: Out of memory")
    assert (folder / "out/checkpoints/save-000001").is_dir()


def test_the_model_is_written_though_the_log_and_the_trace_cannot_be(folder, capfd):
    (folder / "full").symlink_to("/dev/full")
    for flag in ("--log", "--trace"):
        assert train(f"{SGD} --steps 2 --dp 2 --out out{flag} {flag} full") == 1
        assert f"Could not write {flag}" in capfd.readouterr().err
        assert_same_weights(weights(f"out{flag}"), one_process(folder, steps=2)[0].state_dict())


def test_the_model_is_written_though_the_last_checkpoint_cannot_be(folder, monkeypatch):
    def save(*_):
        raise CheckpointError("The disk is full.")

    monkeypatch.setattr(Trainer, "save", save)
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 1
    assert_same_weights(weights("out"), one_process(folder, steps=1)[0].state_dict())
