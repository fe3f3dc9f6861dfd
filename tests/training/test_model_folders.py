"""Loading from and exporting to the folders that transformers reads and writes."""

from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import rankwise as rw
from rankwise.hf import model_files
from rankwise.hf.loading import open_model
from rankwise.hf.tokenizer import open_tokenizer
from tests.models import assert_same_weights, batches, share, tiny_model, train_in_one_process

SGD = partial(torch.optim.SGD, lr=0.1)


def train_and_export(model, layout, out, **settings):
    mesh = rw.init(rw.Layout(**layout), device="cpu")
    trainer = rw.parallelize(model, mesh, SGD, microbatches=2, **settings)
    for batch in batches(2):
        trainer.step(share(batch, mesh.rank("dp"), mesh.size("dp")))
    trainer.export(out)


def from_folder(source, layout, zero, out):
    model_files._FILE_BYTES = (1, 1 << 30)
    model, weights = open_model(source)
    assert all(parameter.is_meta for parameter in model.parameters())
    train_and_export(model, layout, out, zero=zero, weights=weights)


@pytest.mark.parametrize(
    ("family", "tied", "layout", "zero"),
    [("gpt2", True, dict(tp=2, dp=2), 3), ("llama", False, dict(dp=2, pp=2), 1), ("gemma2", True, dict(dp=1, pp=4), 0)],
)
def test_a_meta_model_reads_its_slices_and_exports(ranks, tmp_path, family, tied, layout, zero):
    reference = tiny_model(family, tied=tied)
    reference.save_pretrained(tmp_path / "in", max_shard_size="50KB")
    reference.save_pretrained(tmp_path / "out")
    ranks.run(4, from_folder, tmp_path / "in", layout, zero, tmp_path / "out", fresh=True)

    train_in_one_process(reference, batches(2), SGD)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_weights(exported.state_dict(), reference.state_dict())
    assert (exported.lm_head.weight is exported.get_input_embeddings().weight) == tied
    assert len(list((tmp_path / "out").glob("*.safetensors"))) >= 4
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(model, config)


def lora(out):
    train_and_export(with_lora(tiny_model()), dict(tp=2, dp=2), out, zero=3)


def test_lora_exports_an_adapter(ranks, tmp_path):
    ranks.run(4, lora, tmp_path)
    reference = with_lora(tiny_model())
    train_in_one_process(reference, batches(2), SGD)
    assert_same_weights(peft.PeftModel.from_pretrained(tiny_model(), tmp_path).state_dict(), reference.state_dict())


@pytest.mark.parametrize(("kind", "experts"), [("mixtral", "num_local_experts"), ("qwen3_moe", "num_experts")])
def test_experts_stored_one_by_one_are_read_in_slices(ranks, tmp_path, kind, experts):
    sizes = dict(hidden_size=16, intermediate_size=8, moe_intermediate_size=8, num_hidden_layers=2, vocab_size=61)
    heads = dict(num_attention_heads=2, num_key_value_heads=2, num_experts_per_tok=2)
    config = transformers.AutoConfig.for_model(kind, **sizes, **heads, **{experts: 11})
    reference = transformers.AutoModelForCausalLM.from_config(config)
    reference.save_pretrained(tmp_path / "in")
    assert any(".experts.10." in key for key in load_file(tmp_path / "in" / "model.safetensors"))
    ranks.run(3, from_folder, tmp_path / "in", dict(dp=3), 3, tmp_path / "out", fresh=True)

    train_in_one_process(reference, batches(2), SGD)
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert_same_weights(exported.state_dict(), reference.state_dict())


def load_and_export(source, out):
    model, weights = open_model(source)
    model.model.norm.weight = torch.nn.Parameter(torch.zeros(32))  # as DiffLlama's constructor does, even on meta
    mesh = rw.init(rw.Layout(dp=-1), device="cpu")
    rw.parallelize(model, mesh, SGD, zero=3, weights=weights).export(out / "plain")
    rw.parallelize(torch.compile(tiny_model(), backend="eager"), mesh, SGD).export(out / "compiled")


def test_a_tie_stored_twice_a_real_parameter_and_a_compiled_model_keep_their_weights(ranks, tmp_path):
    saved = tiny_model()
    saved.config.save_pretrained(tmp_path)
    save_file({key: tensor.clone() for key, tensor in saved.state_dict().items()}, tmp_path / "model.safetensors")
    ranks.run(2, load_and_export, tmp_path, tmp_path)
    for name in ("plain", "compiled"):
        exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        assert_same_weights(exported.state_dict(), saved.state_dict(), tolerance=0)


def test_weights_that_only_transformers_can_place_are_loaded_whole(tmp_path):
    saved = tiny_model(tied=False)
    saved.save_pretrained(tmp_path)
    tiny_model(tied=True).config.save_pretrained(tmp_path)
    model, weights = open_model(tmp_path)  # the two names of the tie hold different tensors
    assert weights is None
    assert_same_weights(model.state_dict(), saved.state_dict(), tolerance=0)


def test_bad_folders_get_one_clear_message(tmp_path):
    with pytest.raises(rw.InputError, match="Cannot open the config"):
        open_model(tmp_path)
    with pytest.raises(rw.InputError, match="not a folder"):
        open_model(tmp_path / "absent")
    transformers.BertConfig().save_pretrained(tmp_path)
    with pytest.raises(rw.InputError, match="Use a causal language model"):
        open_model(tmp_path)
    model = tiny_model()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(rw.InputError, match="pickle"):
        open_model(tmp_path)
    with pytest.raises(rw.InputError, match="tokenizer"):
        open_tokenizer(tmp_path)
    model.save_pretrained(
        tmp_path, state_dict={k: v for k, v in model.state_dict().items() if k != "model.norm.weight"}
    )
    with pytest.raises(rw.InputError, match=r"lacks .*model\.norm\.weight"):
        open_model(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"version https://git-lfs")
    with pytest.raises(rw.InputError, match="not a whole safetensors file"):
        open_model(tmp_path)
