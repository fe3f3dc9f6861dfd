import os
import random
import re
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch.distributed as dist

from rankwise.checkpoint import folder as saves
from rankwise.checkpoint import snapshots
from rankwise.checkpoint.values import decode
from rankwise.errors import CheckpointError
from rankwise.parallel.pipeline.tuning import ScheduleTuner
from rankwise.train.run import saving, stragglers
from rankwise.train.run.stragglers import Load, StragglerDetector
from rankwise.train.trainer import Trainer
from tests.models import assert_same_weights
from tests.train import kills
from tests.train.command import SGD, logged, one_process, train, weights

pytestmark = pytest.mark.usefixtures("folder")


def before_step(monkeypatch, action):
    """`action(steps_done)` runs on the last rank."""

    def step(self, batch, step=Trainer.step):
        if dist.get_rank() == dist.get_world_size() - 1:
            action(self.steps)
        return step(self, batch)

    monkeypatch.setattr(Trainer, "step", step)


def is_first_time(name):
    was_there = Path(name).exists()
    Path(name).touch()
    return not was_there


def test_kills_at_random_moments_change_no_bit():
    kills.save_model_with_dropout()
    assert train(kills.command("--dp 2", "calm")) == 0
    hit = kills.train_with_kills("--dp 2 --save-every 2", "out", ["step", "save", "export"], random.Random(0))
    assert "step" in hit
    kills.assert_same_run("out", "calm")


def test_a_stall_before_the_first_save_repeats_the_schedule_that_auto_chose(folder, capfd, monkeypatch):
    def stall(steps):
        if steps == 2 and is_first_time("stalled"):
            os.kill(os.getpid(), signal.SIGSTOP)

    def best(self, costs, fallback, best=ScheduleTuner.best):
        return fallback if Path("stalled").exists() else best(self, costs, fallback)  # which has no W

    kills.save_model_with_dropout()
    before_step(monkeypatch, stall)
    monkeypatch.setattr(ScheduleTuner, "best", best)
    monkeypatch.setattr("rankwise.backend.watchdog.Watchdog.timeout", ShortAfterStall(), raising=False)
    assert train(f"{SGD} --steps 3 --pp 2 --save-every 3 --out out --log log") == 0
    assert "waiting for rank 1" in (error := capfd.readouterr().err) and "Restarting from the beginning" in error
    choice = decode(saves.read_manifest(folder / "out/checkpoints/save-000001")["progress"]["schedule"])
    assert "W" in {kind for row in choice["ranks"] for kind, *_ in row}
    assert [line["step"] for line in logged(folder / "log")] == [1, 2, 3]


class ShortAfterStall:
    """Stands for the timeout, which must not be short while ranks start on a busy machine."""

    def __get__(self, *_):
        return 0.3 if Path("stalled").exists() and os.getpid() in self.first_ranks else 60

    def __set__(self, *_):
        self.first_ranks = () if Path("stalled").exists() else (os.getpid(),)


def test_a_lone_rank_that_is_stopped_is_restarted(capfd, monkeypatch):
    before_step(monkeypatch, lambda steps: is_first_time("stopped") and os.kill(os.getpid(), signal.SIGSTOP))
    assert train(f"{SGD} --steps 1 --timeout 0.3") == 0
    assert "rank 0 has been stopped for 0.3 s" in capfd.readouterr().err


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize(
    ("fault", "flags", "attempts", "message"),
    [
        (die, "", 2, "no progress"),
        (die, "--max-restarts 0", 1, "rank 0 was killed by SIGKILL"),
        (lambda: open("missing"), "", 1, "missing"),  # noqa: SIM115
    ],
)
def test_what_a_restart_cannot_mend_ends_the_run(folder, capfd, monkeypatch, fault, flags, attempts, message):
    def fail(steps):
        if steps == 2:
            with open("attempts", "a") as file:
                file.write("x")
            fault()

    before_step(monkeypatch, fail)
    assert train(f"{SGD} --steps 3 --save-every 2 --out out {flags}") == 1
    assert message in capfd.readouterr().err
    assert len((folder / "attempts").read_text()) == attempts
    if fault is not die:  # The save that was under way is finished.
        assert len(saves.saves_in(folder / "out/checkpoints")) == 1


def test_automatic_saves_are_used_and_then_removed(folder, capfd, monkeypatch):
    def act(steps):
        if saves.saves_in(folder / "out/checkpoints") and is_first_time("killed"):
            die()

    def write(*args, write=saves.write_staged):
        if is_first_time("full"):
            raise CheckpointError("The disk is full.")
        return write(*args)

    def release(self, commit, release=saving.Saves.release):
        release(self, commit)
        while self.is_writing:  # or a slow disk could outlast the run
            time.sleep(0.001)

    before_step(monkeypatch, act)
    monkeypatch.setattr(saving.Saves, "release", release)
    monkeypatch.setattr(saving, "AUTOMATIC_SECONDS", 0)
    monkeypatch.setattr(saves, "write_staged", write)
    assert train(f"{SGD} --steps 8 --warmup 0 --out out") == 0
    said = capfd.readouterr()
    assert "Restarting from the save of step" in said.err and "An automatic save failed" in said.out
    assert not (folder / "out/checkpoints").exists()
    assert_same_weights(weights("out"), one_process(folder, steps=8)[0].state_dict())


@pytest.mark.parametrize(
    ("free", "places"),
    [
        (1 << 40, ["the beginning", "the snapshot of step 2", "the snapshot of step 3"]),
        (1000, ["the beginning", "the beginning", "the beginning"]),
    ],
)
def test_after_a_failure_restarts_are_from_memory_if_there_is_room(folder, capfd, monkeypatch, free, places):
    def write_header(self, memory, write=snapshots.FileLayout.write_header):
        if Path("killed at 3").exists() and is_first_time("torn"):  # in the snapshot of step 4
            memory.fill_(255)
            die()
        write(self, memory)

    def act(steps):
        if steps in (1, 2) and is_first_time(f"killed at {steps}"):
            die()
        if steps == 3 and is_first_time("killed at 3") and free == 1000:
            die()

    before_step(monkeypatch, act)
    monkeypatch.setattr(saving.Failures, "interval", lambda *_: 0)
    monkeypatch.setattr(snapshots, "available_memory", lambda: free)
    monkeypatch.setattr(snapshots.FileLayout, "write_header", write_header)
    assert train(f"{SGD} --steps 5 --warmup 0 --log log") == 0
    assert re.findall(r"Restarting from (.*) \(", capfd.readouterr().err) == places
    expected = [loss for loss, _ in one_process(folder, steps=5)[1]]
    assert [line["loss"] for line in logged(folder / "log")] == pytest.approx(expected, rel=1e-5)


def test_a_restart_from_a_snapshot_passes_over_no_save(folder, capfd, monkeypatch):
    def begin(self, extra, begin=saving.Saves.begin):
        if is_first_time("before the save"):
            die()
        begin(self, extra)

    before_step(monkeypatch, lambda _: is_first_time("killed") and die())
    monkeypatch.setattr(saving.Failures, "interval", lambda *_: 0)
    monkeypatch.setattr(saving.Saves, "begin", begin)
    assert train(f"{SGD} --steps 4 --save-every 2 --out out") == 0
    assert "the snapshot of step 2" in capfd.readouterr().err
    assert [saves.read_manifest(save)["progress"]["steps"] for save in saves.saves_in(folder / "out/checkpoints")] == [
        2,
        4,
    ]


def test_a_restart_from_a_snapshot_does_not_put_off_the_automatic_save(folder, capfd, monkeypatch):
    clock = [0.0]

    def act(steps):
        if steps in (0, 2) and is_first_time(f"killed at {steps}"):
            die()
        clock[0] += 0.4 * saving.AUTOMATIC_SECONDS

    before_step(monkeypatch, act)
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    monkeypatch.setattr(saving.Failures, "interval", lambda *_: 0)
    monkeypatch.setattr(saving.Saves, "begin", lambda self, _: Path(f"saved at {self._trainer.steps}").touch())
    assert train(f"{SGD} --steps 4 --out out") == 0
    assert "the snapshot of step 2" in capfd.readouterr().err
    assert [path.name for path in folder.glob("saved at *")] == ["saved at 3"]


def test_a_run_that_overwrites_and_gives_up_is_not_taken_for_the_earlier_one(folder, capfd, monkeypatch):
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 0
    with monkeypatch.context() as patch:
        before_step(patch, lambda steps: die())
        assert train(f"{SGD} --steps 3 --out out --overwrite --max-restarts 1") == 1
    assert "Add --resume" not in capfd.readouterr().err
    assert train("--out out --resume out") == 2
    assert train("--out out --steps 2 --resume out/checkpoints/save-000001") == 0
    assert len(saves.saves_in(folder / "out/checkpoints")) == 2
    assert_same_weights(weights("out"), one_process(folder, steps=2)[0].state_dict())


def test_a_run_that_gives_up_leaves_its_snapshot_as_a_save(folder, capfd, monkeypatch):
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 0  # Its save must not outlive its replacement's.
    before_step(monkeypatch, lambda steps: steps in (0, 2) and is_first_time(f"killed at {steps}") and die())
    monkeypatch.setattr(saving.Failures, "interval", lambda *_: 0)
    assert train(f"{SGD} --steps 3 --warmup 0 --out out --overwrite --max-restarts 1") == 1
    assert "Add --resume" in capfd.readouterr().err
    assert train("--out out --resume") == 0
    assert "after step 2" in capfd.readouterr().out and not (folder / "out/checkpoints").exists()
    assert_same_weights(weights("out"), one_process(folder, steps=3)[0].state_dict())


def test_the_slow_rank_is_named_and_saves_are_kept(folder, capfd, monkeypatch):
    def slow(self, batch, step=Trainer.step):
        began = time.perf_counter()
        result = step(self, batch)
        time.sleep(dist.get_rank() * (0.01 + time.perf_counter() - began))  # in proportion, however busy the machine
        return result

    monkeypatch.setattr(Trainer, "step", slow)
    monkeypatch.setattr(stragglers, "_WINDOW_SECONDS", 0)
    monkeypatch.setattr(stragglers, "_WINDOWS", 2)
    assert train(f"{SGD} --steps 10 --dp 2 --zero 0 --log log --out out --save-every 2 --keep-saves 3") == 0
    assert capfd.readouterr().out.count(f"Straggler: rank 1 on host {os.uname().nodename}") == 1
    first, *_, last = logged(folder / "log")
    assert "straggler" not in first and (last["straggler"], last["straggler_host"]) == (1, os.uname().nodename)
    assert [save.name[-1] for save in saves.saves_in(folder / "out/checkpoints")] == ["3", "4", "5"]


@pytest.mark.parametrize(
    ("stages", "windows", "named"),
    [
        ((0, 0, 0), [(0.8, 0.8, 0.95)] * 4, 2),
        ((0, 0, 0), [(0.9, 0.9, 0.98)] * 8, None),
        ((0, 0, 0), [(0.5, 0.5, 1.0), (0.9, 0.9, 0.9)] * 4, None),  # pauses
        ((0, 0, 0), [(0.8, 0.8, 0.95)] * 4 + [(0.9, 0.9, 0.9)] * 4, None),  # it recovered
        ((0, 0, 1, 1), [(0.5, 0.5, 0.9, 0.9)] * 8, None),  # uneven stages
        ((0, 0, 1, 1), [(0.5, 0.5, 0.9, 0.6)] * 4, 2),
        ((0, 1), [(0.5, 0.9)] * 8, None),
        ((0, 1), [(0.9, 0.5)] * 4 + [(0.5, 0.9)] * 4, 1),
    ],
)
def test_only_a_lasting_delay_that_the_layout_does_not_explain_is_named(stages, windows, named):
    detector = StragglerDetector([Load(stage, 1, "", True) for stage in stages])
    for window in windows:
        detector.judge([Load(stage, 1, "", True, busy, busy) for stage, busy in zip(stages, window, strict=True)], 1.0)
    assert (detector.straggler and detector.straggler.rank) == named
