from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import MambaConfig, PreTrainedTokenizerFast

import rankwise as rw
from rankwise.cli.app import run
from rankwise.generate import Request, generate_ids, load_shard
from rankwise.hf.loading import open_model
from tests.models import VOCABULARY, batches, tiny_model

PROMPT = torch.tensor([[5, 40, 7]])


def _save(folder, family="llama", **overrides):
    model = tiny_model(family, layers=2, tied=False, **overrides).eval()
    model.generation_config.eos_token_id = None
    model.generation_config.update(cache_implementation="static", prefill_chunk_size=2, max_length=99)
    model.save_pretrained(folder)
    return model


def _generate(folder, request):
    torch.manual_seed(dist.get_rank())
    model, weights = open_model(folder)
    split = load_shard(model, weights, torch.device("cpu"))
    cached_heads = model(PROMPT, use_cache=True).past_key_values.layers[0].keys.shape[1]
    return generate_ids(model, split, PROMPT, request), cached_heads


@pytest.mark.parametrize(("family", "world", "heads"), [("llama", 2, [1, 1]), ("gpt2", 3, [2, 1, 1])])
def test_greedy_output_equals_one_process_with_a_split_cache(ranks, tmp_path, family, world, heads):
    wanted = _save(tmp_path, family).generate(PROMPT, max_new_tokens=12)[0, 3:].tolist()
    assert ranks.run(world, _generate, tmp_path, Request("", 12)) == [(wanted, count) for count in heads]


def test_ranks_agree_under_sampling_and_a_seed_repeats_it(ranks, tmp_path):
    _save(tmp_path)
    runs = [ranks.run(2, _generate, tmp_path, Request("", 12, temperature=2.0, seed=seed)) for seed in (None, 1, 1)]
    assert all(first == second for first, second in runs)
    assert runs[0] != runs[1] == runs[2]


def _generate_between_steps():
    model = tiny_model(layers=1, tied=False)
    wanted = model.generate(PROMPT, max_new_tokens=5)
    rw.parallelize(model, rw.init(rw.Layout(tp=2)), partial(torch.optim.SGD, lr=0)).step(batches(1)[0])
    assert model.generate(PROMPT, max_new_tokens=5).equal(wanted)


def test_a_model_in_training_can_generate(ranks):
    ranks.run(2, _generate_between_steps)


@pytest.fixture
def folder_and_model(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.add_tokens(["extra"])
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    return str(tmp_path), _save(tmp_path, max_position_embeddings=10)


def test_the_command_prints_once_and_stops_at_the_context(folder_and_model, capfd):
    folder, model = folder_and_model
    wanted = " ".join(f"w{index}" for index in model.generate(PROMPT, max_new_tokens=7)[0])
    assert run(["generate", "--model", folder, "--tp", "2", "--prompt", "w5 w40 w7"]) == 0
    printed = capfd.readouterr()
    assert printed.out == wanted + "\n"
    assert "room for 7 new tokens" in printed.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prompt", "w1", "--tp", "0"], "--tp is 0"),
        (["--prompt", "w1", "--temperature", "nan"], "--temperature is nan"),
        (["--prompt", "w1", "--chat"], "no chat template"),
        (["--prompt", ""], "has no tokens"),
        (["--prompt", "w1 " * 10], "context holds 10"),
        (["--prompt", "w1 \udcff"], "not UTF-8"),
        (["--prompt", "w1 extra"], "ids up to 61, but the model has only 61"),
        (["--prompt", "w1", "--tp", "300"], "it has 4 attention heads"),
    ],
)
def test_bad_input_is_explained(folder_and_model, capfd, arguments, message):
    assert run(["generate", "--model", folder_and_model[0], *arguments]) == 2
    assert message in capfd.readouterr().err


def test_a_model_that_cannot_be_split_is_refused_before_its_weights_are_looked_for(folder_and_model, capfd):
    folder = folder_and_model[0]
    Path(folder, "model.safetensors").unlink()
    MambaConfig(vocab_size=VOCABULARY, hidden_size=8, num_hidden_layers=1).save_pretrained(folder)
    assert run(["generate", "--model", folder, "--tp", "2", "--prompt", "w1"]) == 2
    assert "no tp_plan for its layers. Use a smaller --tp" in capfd.readouterr().err
