"""The dry run's estimate, beside the tensors of real runs. benchmarks/dry_run.py compares it with whole processes."""

import pytest
import torch
import transformers

import rankwise as rw
from rankwise.train.memory import estimate
from rankwise.train.settings import Settings
from tests.models import batches, share, tiny_model


def meta_model(*args, **overrides):
    with torch.device("meta"):
        return tiny_model(*args, **overrides)


def optimizer_bytes(layout, zero):
    mesh = rw.init(layout, device="cpu")
    trainer = rw.parallelize(tiny_model("gpt2"), mesh, torch.optim.AdamW, zero=zero, schedule="1f1b", microbatches=2)
    trainer.step(share(batches()[0], mesh.rank("dp"), mesh.size("dp")))
    return sum(state["exp_avg"].nbytes + state["exp_avg_sq"].nbytes for state in trainer.optimizer.state.values())


@pytest.mark.parametrize(("layout", "zero"), [(rw.Layout(tp=2, dp=1, pp=2), 0), (rw.Layout(dp=2, pp=2), 1)])
def test_optimizer_memory_is_that_of_a_real_run(ranks, layout, zero):
    settings = Settings(zero, microbatches=2)
    predicted = estimate(meta_model("gpt2"), layout, settings, sequences=12, length=9, schedule="1f1b")
    real = ranks.run(4, optimizer_bytes, layout, zero)
    assert [memory.optimizer for memory in predicted] == pytest.approx(real[::2], rel=0.02)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_activations_are_what_autograd_keeps(family):
    model, kept = rw.optimize(tiny_model(family, layers=12)), {}
    weights = {parameter.data_ptr() for parameter in model.parameters()}

    def keep(tensor):
        if tensor.untyped_storage().data_ptr() not in weights:
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: None):
        model(**batches(1, size=24, length=48)[0], use_cache=False)
    (memory,) = estimate(meta_model(family, layers=12), rw.Layout(dp=1), Settings(), sequences=24, length=48)
    assert memory.activations == pytest.approx(sum(storage.nbytes() for storage in kept.values()), rel=0.15)


def test_70_billion_parameters_on_512_ranks():
    sizes = dict(hidden_size=8192, intermediate_size=28672, num_attention_heads=64, num_key_value_heads=8)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(
            transformers.LlamaConfig(num_hidden_layers=80, vocab_size=128256, **sizes)
        )
    parameters = model.num_parameters()
    settings = Settings(zero=1, microbatches=16, precision="bf16")
    memories = estimate(model, rw.Layout(tp=8, dp=8, pp=8), settings, sequences=128, length=4096)
    assert sorted(number for memory in memories for stage in memory.blocks for number in stage) == list(range(80))
    assert 64 * sum(memory.optimizer for memory in memories) == pytest.approx(8 * parameters, rel=0.01)


def test_a_gpu_adds_its_libraries_and_the_scores_of_grouped_heads_in_fp32():
    def on(device, family="llama", precision="fp32", **axes):
        layout, settings = rw.Layout(**axes or {"dp": 1}), Settings(precision=precision)
        return estimate(meta_model(family), layout, settings, sequences=2, length=2048, device=device)[0]

    scores = 4 * 2 * 4 * 2048**2 * 4  # layers, rows, heads, pairs and bytes
    assert scores <= on("cuda").activations - on("cpu").activations < 3 * scores
    for fused in (dict(family="gpt2"), dict(precision="bf16")):
        assert 0 <= on("cuda", **fused).activations - on("cpu", **fused).activations < scores / 8
    alone, one_group, three_groups = (
        on("cuda", "gpt2", **axes).overhead - on("cpu", "gpt2", **axes).overhead
        for axes in ({}, dict(dp=2), dict(tp=2, dp=2))
    )
    assert 0 < alone < one_group and three_groups - alone == pytest.approx(3 * (one_group - alone), rel=0.01)
