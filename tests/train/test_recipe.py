"""LoRA, the schedule's and the optimizer's flags, a new phase, --config and --report."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rankwise.cli.app import run
from rankwise.hf.lora import open_for_inference
from rankwise.shards import Shard
from rankwise.train.run import model as run_model
from rankwise.train.run.options import Options
from rankwise.train.run.setup import prepare
from tests.models import assert_same_weights
from tests.train.command import logged, save_model, train, weights

SMALL = "--batch 4 --seq 16"


def with_adapter(path):
    return peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained("model"), path)


def manifest(out):
    return json.loads(max(Path(out).glob("checkpoints/save-*/manifest.json")).read_text())


def test_lora_resumes_at_another_layout_merges_and_generates(folder, capfd):
    flags = f"{SMALL} --lora 4 --optimizer sgd --lr 1 --decay none --warmup 0 --precision fp32"
    assert train(f"{flags} --steps 4 --out whole") == 0
    assert train(f"{flags} --steps 2 --save-every 2 --out part") == 0
    assert not [name for name in manifest("part")["tensors"] if name.endswith("weight") and "lora_" not in name]
    assert train("--resume part --steps 4 --tp 2 --merge --out merged") == 0
    wanted = with_adapter("whole").merge_and_unload()
    assert_same_weights(weights("merged"), wanted.state_dict())
    assert not torch.equal(
        wanted.model.layers[0].mlp.up_proj.weight, weights("model")["model.layers.0.mlp.up_proj.weight"]
    )

    assert train(f"{SMALL} --model whole --steps 1 --lr 0 --out again") == 0
    assert_same_weights(with_adapter("again").state_dict(), with_adapter("whole").state_dict(), 0)
    replies = []
    for name in ("whole", "merged", "model"):
        capfd.readouterr()
        assert run(["generate", "--model", name, "--prompt", "The", "--max-new-tokens", "12", "--device", "cpu"]) == 0
        replies.append(capfd.readouterr().out)
    assert replies[0] == replies[1] != replies[2]

    for flags, message in [
        ("--resume part --lora 8", "saved with --lora 4"),
        ("--model whole --lora 8", "has --lora 4"),
        ("--lora 4 --lora-targets query", "Choose from embed_tokens, q_proj"),
        ("--merge", "needs an adapter"),
    ]:
        assert train(f"{SMALL} {flags}") == 2 and message in capfd.readouterr().err
    save_model("model", seed=1)
    assert train("--resume part --steps 4") == 1 and "refers to the base model" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("family", "config", "is_read_in_parts"),
    [
        ("gpt2", {"target_modules": "all-linear"}, True),
        ("llama", {"target_modules": "all-linear", "use_dora": True}, True),
        ("llama", {"target_modules": ["q_proj", "lm_head"]}, False),
    ],
)
def test_generate_merges_an_adapter_as_it_reads_the_base(folder, family, config, is_read_in_parts):
    save_model("base", family, layers=1)
    tuned = peft.get_peft_model(AutoModelForCausalLM.from_pretrained("base"), peft.LoraConfig(r=2, **config))
    for weight in (weight for weight in tuned.parameters() if weight.requires_grad):
        weight.data.normal_(std=0.1)
    tuned.save_pretrained("tuned", save_embedding_layers=False)
    model, files = open_for_inference("tuned")
    assert all(weight.is_meta for weight in model.parameters()) == is_read_in_parts
    for name, weight in model.named_parameters() if files else ():
        files.materialize(name, weight, Shard.whole(weight.shape), torch.device("cpu"))
    ids = torch.arange(8)[None]
    torch.testing.assert_close(model.eval()(ids).logits, tuned.eval()(ids).logits)


def test_a_dry_run_counts_a_frozen_base_in_the_dtype_that_the_run_gives_it(folder):
    AutoModelForCausalLM.from_pretrained("model", dtype=torch.bfloat16).save_pretrained("narrow")
    for name, precision in (("narrow", "bf16"), ("narrow", "fp32"), ("model", "bf16")):
        options = Options(model=name, lora=2, lora_alpha=4, precision=precision)
        models = run_model.build_trained_model(options), run_model.open_trained_model(options)[0]
        planned, opened = ([weight.dtype for weight in model.parameters()] for model in models)
        assert planned == opened
        assert (torch.bfloat16 in planned) == ((name, precision) == ("narrow", "bf16"))


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, (512, 4)),
        ({"dp": 3}, (512, 6)),
        ({"dp": 2, "pp": 2}, (512, 4)),
        ({"seq": 2048}, (2048, 4)),
        ({"batch": 8}, (2048, 8)),
        ({"steps": 1}, (2048, 8)),
    ],
)
def test_little_data_gets_smaller_steps_by_default(folder, flags, wanted):
    save_model("long", max_position_embeddings=4096, layers=2)
    Path("rows.jsonl").write_text("".join(json.dumps({"input_ids": [5] * size}) + "\n" for size in [300, 100] * 100))
    setup = prepare(Options(model="long", data=[Path("rows.jsonl")], device="cpu", **flags), None, None, print)
    assert (setup.recipe["seq"], setup.recipe["batch"]) == wanted


def test_a_new_phase_keeps_the_optimizers_state_and_has_its_own_schedule(folder):
    shutil.copy("held.txt", "second.txt")
    assert train(f"{SMALL} --steps 3 --betas 0.8 0.9 --eps 1e-6 --save-every 3 --out first") == 0
    schedule = "--steps 6 --lr 0.01 --warmup 2 --decay wsd --decay-steps 2 --final-lr 0"
    assert train(f"--new-phase first --data second.txt {schedule} --log log --out second") == 0
    assert [line["lr"] for line in logged(folder / "log")] == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.005, 0])
    saved = manifest("second")
    assert saved["progress"]["steps"] == 6
    assert {state["step"]["value"]["tensor"] for state in saved["optimizer_state"].values()} == {9}
    options = saved["optimizer_settings"][0]["groups"][0]["options"]
    assert (options["betas"], options["eps"]) == ({"tuple": [0.8, 0.9]}, 1e-6)
    assert train(f"{SMALL} --new-phase first --steps 1 --lr 0 --out same") == 0
    assert_same_weights(weights("same"), weights("first"), 0)


def test_precision_auto_is_saved_as_what_it_came_to(folder, monkeypatch, capfd):
    for has_bf16, flags in ((True, "--precision auto --steps 1"), (False, "--resume --steps 2")):
        monkeypatch.setattr(run_model, "has_bf16", lambda _, answer=has_bf16: answer)
        assert train(f"{SMALL} {flags} --save-every 1 --out run") == 0
        assert ", bf16" in capfd.readouterr().out


class Service:
    """Stands in for wandb and for TensorBoard's writer. Rank 0 is another process, so calls are noted in a file."""

    def __init__(self, failing=None):
        self._failing = failing

    def __getattr__(self, name):
        def call(*args, **kwargs):
            if name == self._failing:
                raise RuntimeError("gone")
            with open("calls", "a") as file:
                print(json.dumps([name, args, kwargs], default=str), file=file)
            return self

        if name not in ("init", "log", "finish", "SummaryWriter", "add_scalar", "close"):
            raise AttributeError(name)
        return call


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.toml",
            "resume = true\nsteps = 2\nfinal-lr = 0.001\nlr = 5\n"
            'betas = [0.5, 0.6]\nreport = ["wandb", "tensorboard"]\n',
        ),
        (
            "a.yaml",
            "\ufeffsteps: 2\r\n\r\nfinal_lr: 1e-3\r\nlr: 5\r\nbetas: [0.5, 0.6]\r\nreport: [wandb, tensorboard]",
        ),
    ],
)
def test_flags_come_from_a_file_and_steps_are_reported(folder, monkeypatch, name, text):
    monkeypatch.setitem(sys.modules, "wandb", Service())
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", Service())
    Path(name).write_text(text, newline="")
    assert train(f"{SMALL} --config {name} --lr 0.01 --out run --log log") == 0
    lines = logged(folder / "log")
    assert [line["lr"] for line in lines] == pytest.approx([0.01, 0.001])
    calls = logged(folder / "calls")
    assert calls[0][2]["config"]["betas"] == [0.5, 0.6] and calls[1][:2] == ["SummaryWriter", ["run/tensorboard"]]
    sent = [(kwargs["step"], args[0]["loss"]) for name, args, kwargs in calls if name == "log"]
    assert sent == [(line["step"], line["loss"]) for line in lines]
    assert ["add_scalar", ["loss", lines[1]["loss"], 2], {}] in calls
    assert [call[0] for call in calls[-2:]] == ["close", "finish"]


def test_a_bad_config_or_report_is_named_and_a_failing_report_costs_no_model(folder, monkeypatch, capfd):
    for text, message in [("stepz = 1", "stepz"), ("steps = ", "Cannot read"), ("[train]\nsteps = 1", "no sections")]:
        Path("a.toml").write_text(text)
        assert train("--config a.toml") == 2 and message in capfd.readouterr().err
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert train("--report wandb") == 2 and "rankwise[wandb]" in capfd.readouterr().err
    monkeypatch.setitem(sys.modules, "wandb", Service(failing="log"))
    assert train(f"{SMALL} --steps 2 --report wandb --out run") == 1
    assert capfd.readouterr().err.count("gone") == 1 and weights("run")
