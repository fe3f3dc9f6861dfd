import json
import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification

import rankwise as rw
from rankwise.cli.app import run
from tests.models import assert_same_weights
from tests.train.command import SGD, files_in, save_model, train, weights
from tests.training.test_formats import FORMATS

pytestmark = pytest.mark.usefixtures("folder")


def export(words):
    return run(["export", *words.split()])


def test_a_save_gives_the_folder_that_its_run_exported(folder, capfd):
    save_model("model", "gpt2")
    assert train(f"{SGD} --steps 2 --save-every 1 --tp 2 --out out") == 0
    assert export("out --out last") == 0
    assert_same_weights(weights("last"), weights("out"), tolerance=0)
    assert (folder / "last/tokenizer.json").read_bytes() == (folder / "out/tokenizer.json").read_bytes()

    before = files_in(folder / "last")
    assert export("out/checkpoints/save-000001 --out last") == 2
    save_model("other", "llama")
    assert export("out --out last --overwrite --model other") != 0
    assert export("model --out last --overwrite") == 2
    assert files_in(folder / "last") == before

    shutil.rmtree("model")
    assert export("out/checkpoints/save-000001 --out last --overwrite --dtype bf16") == 0
    assert "step 1 to last. There is no tokenizer" in capfd.readouterr().out
    assert {tensor.dtype for tensor in weights("last").values()} == {torch.bfloat16}

    damaged = folder / "out/checkpoints/save-000002/rank-00001.safetensors"
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"!")
    assert export("out --out new") == 1
    assert "rank-00001.safetensors is damaged" in capfd.readouterr().err
    assert not (folder / "new").exists()


def test_an_adapter_is_exported_alone_or_merged(folder, capfd):
    assert train(f"{SGD} --steps 2 --lora 2 --save-every 2 --out out") == 0
    assert train("--resume out --out merged-run --merge") == 0
    assert export("out --out adapter") == export("out --out merged --merge") == 0
    assert_same_weights(*(load_file(f"{name}/adapter_model.safetensors") for name in ("adapter", "out")), tolerance=0)
    assert_same_weights(weights("merged"), weights("merged-run"), tolerance=0)
    shutil.copy("merged/model.safetensors", "model")
    assert export("out --out wrong --merge") == 1
    assert "refers to the base model" in capfd.readouterr().err


def save_and_export_from_python(folder, has_adapter):
    model = AutoModelForSequenceClassification.from_pretrained(folder / "model", num_labels=3, pad_token_id=0)
    if has_adapter:
        from peft import LoraConfig, get_peft_model

        config = LoraConfig(task_type="SEQ_CLS", r=2, lora_alpha=5, target_modules=["q_proj"], init_lora_weights=False)
        model = get_peft_model(model, config)
    trainer = rw.parallelize(model, rw.init(rw.Layout(dp=2), device="cpu"), torch.optim.SGD, zero=3)
    trainer.save(folder / "saves")
    trainer.export(folder / "wanted")


@pytest.mark.parametrize("has_adapter", [False, True])
def test_a_save_from_python_needs_nothing_else(ranks, folder, has_adapter):
    ranks.run(2, save_and_export_from_python, folder, has_adapter)
    assert export("saves --out got") == 0
    prefix = "adapter_" * has_adapter
    assert_same_weights(*(load_file(f"{name}/{prefix}model.safetensors") for name in ("got", "wanted")), tolerance=0)
    got, wanted = (json.loads((folder / name / f"{prefix}config.json").read_text()) for name in ("got", "wanted"))
    assert got == wanted and (folder / "got/tokenizer.json").exists()


def test_a_version_1_save_of_any_module_gives_its_weights():
    save = FORMATS / "version-1/save-000001"
    assert export(f"{save} --out plain") == 0
    parts = [load_file(file) for file in sorted(save.glob("rank-*"))]
    exported = load_file("plain/model.safetensors")
    assert exported.keys() == {"0.weight", "0.bias", "2.bias"}
    for name, tensor in exported.items():
        boxes = [part[key].flatten() for part in parts for key in sorted(part) if key.startswith(f"model/{name}#")]
        assert torch.equal(tensor.flatten(), torch.cat(boxes))
