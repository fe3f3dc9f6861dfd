import os
import shutil
from functools import partial

import pytest
import torch

from rankwise.cli.app import run
from rankwise.data.batches import Dataset, Source
from rankwise.distributed.launch import Job
from rankwise.train.run import loop
from rankwise.train.run.options import Options
from rankwise.train.run.resuming import SavedRun
from rankwise.train.trainer import Trainer
from tests.models import assert_same_weights, tiny_model
from tests.train.command import SGD, files_in, logged, one_process, save_model, sequences, train, weights
from tests.train.texts import TEXT

pytestmark = pytest.mark.usefixtures("folder")


@pytest.mark.parametrize("saves", ["", "--save-every 2"])
def test_the_same_command_works_after_a_kill_and_after_its_end(folder, monkeypatch, saves):
    def step(self, batch, step=Trainer.step):
        if self.steps == 1:
            os._exit(9)
        return step(self, batch)

    command = f"{SGD} --steps 3 --out out --log out/logs/steps {saves} --resume"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", step)
        assert train(command) == 1
    (folder / "out/.rankwise-lock").touch()  # as a killed launcher leaves it
    expected = one_process(folder, steps=3)[0].state_dict()
    for _ in range(2):
        assert train(command) == 0
        assert_same_weights(weights("out"), expected)
        assert [line["step"] for line in logged(folder / "out/logs/steps")] == [1, 2, 3]


def test_a_repeated_command_that_began_from_another_run_continues_its_own(folder, capfd):
    assert train(f"{SGD} --steps 1 --save-every 1 --out first") == 0
    assert train("--steps 2 --resume first --out second") == 0
    assert train("--steps 3 --resume first --out second") == 0
    assert "after step 2" in capfd.readouterr().out
    assert_same_weights(weights("second"), one_process(folder, steps=3)[0].state_dict())


def test_flags_that_are_not_given_keep_their_saved_values(folder, monkeypatch):
    recipe = "--seq 16 --batch 4 --lr 0.01 --warmup 1 --decay linear --weight-decay 0.5 --clip 0.1 --seed 3 --steps 4"
    assert train(f"{recipe} --dp 2 --zero 2 --microbatches 2 --save-every 2 --out out --log log") == 0
    straight, losses = weights("out"), [line["loss"] for line in logged(folder / "log")]
    shutil.rmtree("out/checkpoints/save-000002")
    monkeypatch.chdir("model")
    assert run(["train", "--out", "../out", "--resume"]) == 0
    assert_same_weights(weights("../out"), straight, tolerance=0)
    assert [line["loss"] for line in logged(folder / "log")] == losses

    # A flag counts as given even with its default value.
    assert run(["train", "--out", "../out", "--resume", "--steps", "5", "--lr", "1e-4"]) == 0
    assert logged(folder / "log")[-1]["lr"] == pytest.approx(1e-5)


def test_saved_flags_give_way_where_they_no_longer_make_sense(folder):
    flags = dict(dp=2, tp=2, pp=1, microbatches=4, lr=0.5, out=folder / "a", log=folder / "log", save_every=5)
    saved = SavedRun(folder, 1, 8, {}, flags, None, launcher_ranks=None)

    def completed(job=None, **given):
        options = saved.complete(Options(**given), job)
        return options.dp, options.tp, options.microbatches, options.log, options.save_every, options.lr

    assert completed(out=folder / "a") == (2, 2, 4, folder / "log", 5, 0.5)
    assert completed(out=folder / "b", dp=3) == (3, 1, 4, None, 5, 0.5)
    assert completed(Job("srun", 0, 3, 0, None, None), batch=6) == (None, 1, None, None, None, 0.5)


def as_released(recipe):
    kept = ("data", "seq", "batch", "steps", "warmup", "seed", "optimizer", "lr", "decay", "weight_decay", "clip")
    return {"recipe": {name: recipe[name] for name in (*kept, "precision")}}


def test_a_save_of_release_0_1_keeps_decaying_every_parameter(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "description_to_save", lambda options, job, recipe, model: as_released(recipe))
        patch.setattr(loop, "build_optimizer", lambda options, model, parameters: torch.optim.SGD(parameters))
        assert train(f"{SGD} --steps 1 --weight-decay 0.5 --save-every 1 --out out") == 0
    assert train("--steps 2 --save-every 1 --out out --resume") == 0
    assert train("--steps 3 --out out --resume") == 0
    model, _ = one_process(folder, 3, partial(torch.optim.SGD, lr=0.1, weight_decay=0.5))
    assert_same_weights(weights("out"), model.state_dict())


def test_another_batch_finishes_the_pass_over_the_data(folder, monkeypatch):
    def step(self, batch, step=Trainer.step):
        with (folder / "seen").open("a") as file:
            file.writelines(f"{row}\n" for row in batch["input_ids"].tolist())
        return step(self, batch)

    (folder / "data.txt").write_text(TEXT[:2000])
    data = sequences(folder / "data.txt")
    rows = [str(row) for row in data.shuffled(0, data.count, seed=0)["input_ids"].tolist()]
    assert data.count // 16 == 3
    assert train("--packing stream --seq 16 --batch 16 --save-every 2 --out out") == 0
    monkeypatch.setattr(Trainer, "step", step)
    assert train("--batch 4 --resume out/checkpoints/save-000001") == 0
    assert (folder / "seen").read_text().splitlines() == rows[32 : data.count // 4 * 4]


@pytest.mark.parametrize(("step", "steps", "wanted"), [(2, 6, 4), (2, 100, 100), (2, 2, 4), (9, 9, 9)])
def test_the_last_step_after_doubling_the_batch(folder, step, steps, wanted):
    data = Dataset((Source(None, range(48)),), 16, is_packed=False)
    saved = SavedRun(folder, step, 8 * step, {"batch": 8}, {"steps": steps}, None, None)
    assert saved.last_step(saved.complete(Options(batch=16), None), 16, data) == wanted
    assert saved.last_step(saved.complete(Options(batch=16, steps=steps), None), 16, data) == steps


def test_another_model_of_the_same_shapes_is_refused(folder, capfd):
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 0
    before = files_in(folder / "out")
    save_model("other", hidden_act="relu")
    assert train("--model other --steps 2 --out out --resume") == 2
    assert "hidden_act is silu, not relu" in capfd.readouterr().err

    model = tiny_model("llama", vocab_size=300)
    torch.nn.init.normal_(model.lm_head.weight)
    model.save_pretrained("other")
    assert train("--model other --steps 2 --out out --resume") == 2
    assert "other weights" in capfd.readouterr().err
    assert files_in(folder / "out") == before

    shutil.move("model", "moved")
    assert train("--model moved --steps 2 --out out --resume") == 0
    assert train("--model out --steps 3 --out out --resume") == 0
