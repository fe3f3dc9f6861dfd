import pytest
import transformers

from rankwise.train.run import fitting
from rankwise.train.run.options import Options
from rankwise.train.run.sizes import Sizes
from tests.models import assert_same_weights
from tests.train.command import SGD, one_process, train, weights

pytestmark = pytest.mark.usefixtures("folder")


def limit_memory(monkeypatch, nbytes):
    monkeypatch.setattr(fitting.Budget, "of_this_host", lambda *_, **__: fitting.Budget(nbytes, for_all_ranks=True))
    monkeypatch.setattr(fitting, "_SPARE_BYTES_A_RANK", 0)


def needed(**flags):
    options = Options(model="model", batch=12, seq=16, optimizer="sgd", precision="fp32", **flags)
    sizes = Sizes.of(options, None, "cpu")
    return sizes.dp * fitting.estimate_run(options, sizes, "auto")[0].total


def test_open_flags_are_chosen_to_fit_and_are_kept_on_resume(folder, capfd, monkeypatch):
    limit_memory(monkeypatch, needed(microbatches=3))
    assert train(f"{SGD} --steps 1 --save-every 1 --out out") == 0
    assert "chose --microbatches 3, to fit" in capfd.readouterr().out
    assert train(f"{SGD} --microbatches 2 --dry-run") == 0
    assert "Chose --recompute," in capfd.readouterr().out

    limit_memory(monkeypatch, 1 << 40)
    assert train("--steps 2 --out out --resume") == 0
    assert "3 microbatches" in capfd.readouterr().out
    assert_same_weights(weights("out"), one_process(folder, steps=2)[0].state_dict())


def test_what_cannot_fit_is_refused_with_layouts_that_do(folder, capfd, monkeypatch):
    limit_memory(monkeypatch, needed(microbatches=6))
    assert train(f"{SGD} --dp 2 --out out") == 2
    assert "would fit:\n  --dp 1 --microbatches 6   (here)\n  --dp 2 " in capfd.readouterr().err
    assert not (folder / "out").exists()


def test_the_estimate_cuts_inside_a_block_with_gloo_too(folder):
    sizes = dict(hidden_size=512, intermediate_size=2048, num_attention_heads=8, vocab_size=8192)
    transformers.LlamaConfig(num_hidden_layers=8, **sizes).save_pretrained(folder / "wide")
    options = Options(model="wide", pp=2, seq=16, precision="fp32", backend="gloo")
    memories = fitting.estimate_run(options, Sizes.of(options, None, "cpu"), "auto")
    assert sum(len(blocks) for memory in memories for blocks in memory.blocks) == 9
