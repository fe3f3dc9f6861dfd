"""An export equals what plain transformers and PEFT save, and replaces an earlier model all at once."""

import errno
import itertools
import json
import os
import shutil
from functools import partial

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM

import rankwise as rw
from benchmarks import architectures, tiny_configs
from rankwise.checkpoint import publishing
from rankwise.cli.app import run
from rankwise.generate import load_shard
from rankwise.hf import model_files
from rankwise.hf.loading import open_model
from rankwise.hf.tokenizer import open_processor
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process
from tests.train.texts import TEXT, small_tokenizer

SGD = partial(torch.optim.SGD, lr=0.1)
BATCHES = batches(1, size=4)
IDS = BATCHES[0]["input_ids"]


def trained(model, layout, **settings):
    mesh = rw.init(rw.Layout(**{"dp": 1} | layout), device="cpu")
    trainer = rw.parallelize(model, mesh, SGD, microbatches=2, **settings)
    trainer.step(share(BATCHES[0], mesh.rank("dp"), mesh.size("dp")))
    return trainer


def stored(folder):
    return {key: value for file in folder.glob("*.safetensors") for key, value in load_file(file).items()}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and ".unfinished" not in str(file))
    return {str(file.relative_to(folder)): file.read_bytes() for file in files}


def tokenizer(template=None):
    words = Tokenizer(models.WordLevel({"a": 0, "b": 1}, "a"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)


def export_folder(folder, layout, zero):
    model, weights = open_model(folder / "in")
    processor = open_processor(folder / "in", tokenizer())
    trainer = trained(model, layout, zero=zero, weights=weights)
    if dist.get_rank() == 0:
        shutil.rmtree(folder / "in")
    trainer.export(folder / "bf16", dtype="bf16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(model_files, "_FILE_BYTES", (1, 60_000))
        trainer.export(folder / "fp32", tokenizer=processor)


def multimodal(architecture):
    config = tiny_configs.tiny_config(transformers.CONFIG_MAPPING[architecture])
    if architecture == "qwen3_5":
        config.vision_config.update({"out_hidden_size": 64, "num_position_embeddings": 16, "patch_size": 2})
    return transformers.AutoModelForImageTextToText.from_config(config)


@pytest.mark.parametrize(
    ("architecture", "layout", "zero"),
    [
        ("mixtral", dict(tp=2), 0),
        ("deepseek_v3", dict(dp=2), 3),
        ("gpt_neox", dict(pp=2), 0),
        ("gemma3", dict(dp=2), 1),
        ("qwen3_5", dict(pp=2), 0),
    ],
)
def test_the_files_are_those_of_save_pretrained(ranks, tmp_path, architecture, layout, zero):
    model = multimodal(architecture) if architecture in ("gemma3", "qwen3_5") else tiny_configs.tiny_model(architecture)
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "in" / "preprocessor_config.json").write_text('{"size": 8}')
    ranks.run(2, export_folder, tmp_path, layout, zero)

    train_in_one_process(model, BATCHES, SGD)
    model.save_pretrained(tmp_path / "plain")
    assert_same_weights(stored(tmp_path / "fp32"), stored(tmp_path / "plain"))
    assert len(list((tmp_path / "fp32").glob("*.safetensors"))) > 3
    assert (tmp_path / "fp32" / "preprocessor_config.json").read_text() == '{"size": 8}'
    type(model).from_pretrained(tmp_path / "fp32", dtype=torch.bfloat16).save_pretrained(tmp_path / "plain-bf16")
    assert_same_weights(stored(tmp_path / "bf16"), stored(tmp_path / "plain-bf16"), tolerance=0)
    for name, dtype in (("fp32", torch.float32), ("bf16", torch.bfloat16)):
        assert json.loads((tmp_path / name / "config.json").read_text())["architectures"] == [type(model).__name__]
        assert type(model).from_pretrained(tmp_path / name).get_input_embeddings().weight.dtype == dtype


def test_train_exports_a_multimodal_model_whole(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = multimodal("qwen3_5")
    model.resize_token_embeddings(300, mean_resizing=False)
    model.bfloat16().save_pretrained("in")
    small_tokenizer().save_pretrained("in")
    write(tmp_path, {"in/video_preprocessor_config.json": b"{}", "data.txt": TEXT[:2000].encode()})
    before = contents(tmp_path / "in")
    flags = "--model in --data data.txt --out out --device cpu --dp 1 --steps 1 --batch 2 --seq 8 --export-dtype bf16"
    assert run(["train", *flags.split()]) == 0
    assert contents(tmp_path / "out").keys() >= before.keys()
    got, source = stored(tmp_path / "out"), stored(tmp_path / "in")
    assert got.keys() == source.keys()
    tower = [key for key in source if ".visual." in key]
    assert tower
    assert_same_weights({key: got[key] for key in tower}, {key: source[key] for key in tower}, tolerance=0)
    assert not got["lm_head.weight"].equal(source["lm_head.weight"])


def base_for(case):
    model = tiny_model(layers=2, tied=False)
    if case == "resized":
        model.resize_token_embeddings(64, mean_resizing=False)
    return model


def adapted(case):
    model = base_for(case)
    config = peft.LoraConfig(
        r=2,
        target_modules=["q_proj", "embed_tokens"] if case == "embedding" else ["q_proj"],
        modules_to_save=["lm_head", "input_layernorm"] if case == "modules_to_save" else None,
        init_lora_weights=False,
    )
    if case == "add_adapter":
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    for name, parameter in model.named_parameters():
        if case == "frozen_a" and "lora_A" in name:
            parameter.requires_grad_(False)
        if case in ("norms", "add_adapter") and "norm" in name:
            parameter.requires_grad_(True)
    return model


def export_adapter(case, layout, zero, out):
    trained(adapted(case), layout, zero=zero).export(out)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    ("case", "layout", "zero"),
    [
        ("frozen_a", dict(tp=2), 0),
        ("resized", dict(tp=2), 0),
        ("norms", dict(pp=2), 0),
        ("embedding", dict(dp=2), 3),
        ("modules_to_save", dict(dp=2), 3),
        ("modules_to_save", dict(pp=2), 0),
        ("add_adapter", dict(dp=2), 3),
    ],
)
def test_a_reloaded_adapter_gives_the_trained_logits(ranks, tmp_path, case, layout, zero):
    ranks.run(2, export_adapter, case, layout, zero, tmp_path / "out")
    reference = adapted(case)
    train_in_one_process(reference, BATCHES, SGD)
    reference.save_pretrained(tmp_path / "plain")
    assert stored(tmp_path / "out").keys() >= stored(tmp_path / "plain").keys()
    if case not in ("resized", "norms", "add_adapter"):
        assert_same_weights(stored(tmp_path / "out"), stored(tmp_path / "plain"))
    base = tiny_model(layers=2, tied=False)
    torch.manual_seed(7)  # other new rows, and another lora_A
    base.resize_token_embeddings(reference.config.vocab_size, mean_resizing=False)
    reloaded = peft.PeftModel.from_pretrained(base, tmp_path / "out")
    torch.testing.assert_close(reloaded(IDS).logits, reference(IDS).logits, atol=1e-4, rtol=0)


def replace_models(out):
    def names():
        return set(contents(out)) - {"checkpoints/save", "README.md"}

    full, lora = trained(tiny_model(), dict(dp=1)), trained(adapted("plain"), dict(dp=1))
    full.export(out, tokenizer=tokenizer("old template"))
    lora.export(out)
    tokenizer_files = {"tokenizer.json", "tokenizer_config.json"}
    assert names() == {"adapter_config.json", "adapter_model.safetensors", "chat_template.jinja", *tokenizer_files}
    base_for("plain").save_pretrained(out)
    lora.export(out)
    assert "model.safetensors" in names(), "the adapter's own base model stays"
    full.export(out, tokenizer=tokenizer())
    assert names() == {"config.json", "generation_config.json", "model.safetensors", *tokenizer_files}


def test_an_export_leaves_only_the_new_model_and_the_users_files(ranks, tmp_path):
    (tmp_path / "checkpoints").mkdir()
    for name in ("checkpoints/save", "README.md"):
        (tmp_path / name).write_text("mine")
    ranks.run(1, replace_models, tmp_path)
    assert (tmp_path / "checkpoints/save").read_text() == (tmp_path / "README.md").read_text() == "mine"


class FullDisk:
    def save_pretrained(self, folder):
        (folder / "tokenizer.json").write_text("{")
        raise Exception("No space left on device (os error 28)")


def fail_to_export(out):
    model = tiny_model()
    trainer = trained(model, dict(dp=2))
    trainer.export(out, tokenizer=tokenizer())
    before = contents(out)
    trainer.step(BATCHES[0])
    with pytest.raises(rw.CheckpointError, match="No space left"):
        trainer.export(out, tokenizer=FullDisk())
    with pytest.raises(rw.InputError, match="dtype='int8'"):
        trainer.export(out, dtype="int8")
    for value, dtype in ((1e5, torch.float16), (torch.nan, None)):
        model.model.norm.weight.data[3] = value
        with pytest.raises(rw.TrainingError, match=r"model\.norm\.weight"):
            trainer.export(out, dtype=dtype)
    dist.barrier()
    assert contents(out) == before
    assert sorted(os.listdir(out)) == sorted(before)


def test_a_full_disk_or_non_finite_weights_leave_the_old_model(ranks, tmp_path):
    ranks.run(2, fail_to_export, tmp_path)


OLD = {"config.json": b"old", "shard-1": b"old", "adapter": b"old", "templates/a": b"old", "log": b"mine"}
NEW = {"config.json": b"new", "shard-1": b"new", "shard-2": b"new", "templates/b": b"new", "log": b"mine"}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def replace_files(folder):
    write(publishing.begin(folder), {name: content for name, content in NEW.items() if name != "log"})
    publishing.publish(folder, [folder / "adapter", folder / "templates/a"])
    publishing.finalize(folder)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("links", [True, False])
def test_a_kill_at_any_moment_leaves_the_old_files_or_the_new(tmp_path, links):
    def until_killed(call, calls, *args, **kwargs):
        if next(calls, None) is None:
            raise Killed
        if not links and call.__name__ in ("link", "symlink"):
            raise OSError(errno.EOPNOTSUPP, "")
        return call(*args, **kwargs)

    seen = []
    for moment in itertools.count():
        folder, calls = tmp_path / str(moment), iter(range(moment))
        write(folder, OLD)
        (folder / "shard-1").rename(tmp_path / f"blob-{moment}")  # as in the hub's cache
        (folder / "shard-1").symlink_to(f"../blob-{moment}")
        log = (folder / "log").stat().st_ino
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "fsync", lambda _: None)
            for name in ("replace", "rename", "link", "symlink", "unlink", "rmdir", "mkdir"):
                patch.setattr(os, name, partial(until_killed, getattr(os, name), calls))
            try:
                replace_files(folder)
                break
            except Killed:
                seen.append(found := contents(folder))
        assert found in (OLD, NEW) or (not links and "config.json" not in found)
        publishing.finalize(folder)
        assert contents(folder) == found
        assert not any(file.is_symlink() for file in folder.rglob("*") if file.name != "shard-1")
        assert (folder / "log").stat().st_ino == log
    assert OLD in seen
    assert NEW in seen
    assert contents(folder) == NEW


def save_directly(out):
    for layout, settings in ((dict(tp=2), {}), (dict(pp=2), {}), (dict(dp=2), {"zero": 3})):
        model = adapted("modules_to_save")
        trainer, base = trained(model, layout, **settings), model.get_base_model()
        saves = [partial(each.save_pretrained, out / "refused") for each in (model, base, base.model)]
        for call in (*saves, model.merge_and_unload, model.merge_adapter, model.unload):
            with pytest.raises(rw.UnsupportedError, match=r"trainer\.export"):
                call()
        state = trainer.full_state_dict()
        model.save_pretrained(out / next(iter(layout)), state_dict=state, is_main_process=dist.get_rank() == 0)
    model = adapted("modules_to_save")
    trained(model, dict(dp=2), zero=2)
    if dist.get_rank() == 0:
        model.merge_and_unload().save_pretrained(out / "merged")


def test_saving_or_merging_a_split_model_is_refused(ranks, tmp_path):
    ranks.run(2, save_directly, tmp_path)
    assert not (tmp_path / "refused").exists()
    reference = adapted("modules_to_save")
    train_in_one_process(reference, BATCHES, SGD)
    reference.save_pretrained(tmp_path / "plain")
    for axis in ("tp", "pp", "dp"):
        assert_same_weights(stored(tmp_path / axis), stored(tmp_path / "plain"))
    assert_same_weights(stored(tmp_path / "merged"), reference.merge_and_unload().state_dict())


def dtypes_of(model):
    return {name: tensor.dtype for name, tensor in (*model.named_parameters(), *model.named_buffers())}


def run_in_bf16(folder):
    plain = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    wanted = plain(input_ids=IDS, use_cache=False).logits
    model, weights = open_model(folder)
    load_shard(model, weights, torch.device("cpu"), torch.bfloat16)
    assert dtypes_of(model) == dtypes_of(plain)
    torch.testing.assert_close(model(input_ids=IDS, use_cache=False).logits, wanted, atol=0.05, rtol=0)

    model, weights = open_model(folder)
    trainer = rw.parallelize(model, rw.init(rw.Layout(dp=1), device="cpu"), SGD, precision="bf16", weights=weights)
    assert dtypes_of(model) == dtypes_of(plain)
    assert trainer.step(BATCHES[0]).loss == pytest.approx(plain(**BATCHES[0], use_cache=False).loss.item(), rel=0.01)


@pytest.mark.parametrize("architecture", ["minimax", "xglm", "openai-gpt", "inkling2_text"])
def test_bf16_has_the_dtypes_of_from_pretrained(ranks, tmp_path, architecture):
    tiny_configs.tiny_model(architecture).save_pretrained(tmp_path)
    ranks.run(1, run_in_bf16, tmp_path)


def export_after_bf16(out):
    model = tiny_configs.tiny_model("minimax_m2")
    bias = model.model.layers[0].mlp.e_score_correction_bias.normal_().clone()
    frozen = model.model.norm.weight.requires_grad_(False).clone()
    trained(model, dict(dp=1), precision="bf16").export(out)
    reloaded = AutoModelForCausalLM.from_pretrained(out)
    assert reloaded.model.layers[0].mlp.e_score_correction_bias.equal(bias)
    assert reloaded.model.norm.weight.equal(frozen)


def test_bf16_training_rounds_no_frozen_weight_or_router_bias(ranks, tmp_path):
    ranks.run(1, export_after_bf16, tmp_path)


def test_the_sweep_in_bf16_sees_a_wrong_scale_or_a_lost_gradient(tmp_path):
    model = tiny_configs.tiny_model("llama")
    model.save_pretrained(tmp_path)
    reference = architectures.TrainingInBf16(model, tmp_path)
    loss, right, key = reference.rounded_loss, reference.rounded, "model.layers.1.self_attn.v_proj.weight"
    assert reference.fault(loss, right) is None
    assert reference.fault(loss, {name: 1.05 * update for name, update in right.items()})
    assert reference.fault(loss, right | {key: 0 * right[key]})
