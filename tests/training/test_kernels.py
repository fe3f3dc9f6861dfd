"""`rw.optimize` against the same model without it, and the trainer's fused update and shared frozen weights."""

import copy
import pickle
from functools import partial
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
from torch import nn
from transformers.models.llama import modeling_llama

import rankwise as rw
from rankwise.ops import rowwise
from rankwise.parallel.data import fused_adamw
from tests.models import batches, share, tiny_model, train_in_one_process

pytestmark = pytest.mark.skipif(not rowwise.has_avx2(), reason="the kernels need x86 with AVX2")
BATCH = batches(1, size=12, length=47)[0]
NORM, GATE, ROTARY = "_RMSNormBackward", "_GatedBackward", "_RotaryBackward"


def model_of(family, **overrides):
    """Large enough for every kernel, and with no norm weight that hides its offset."""
    if family in ("phi3", "olmo2", "cohere"):
        sizes = dict(hidden_size=32, intermediate_size=44, num_attention_heads=4, num_hidden_layers=1, vocab_size=61)
        config = transformers.AutoConfig.for_model(family, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes)
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = tiny_model(family, layers=1, **({} if family == "gpt2" else {"num_key_value_heads": 4}) | overrides)
    for vector in (each for each in model.parameters() if each.dim() == 1):
        nn.init.normal_(vector, 0.5, 0.2)
    return model


def with_lora(model, **options):
    config = peft.LoraConfig(r=16, lora_alpha=24, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def run(model, autocast=False):
    torch.manual_seed(0)
    with torch.autocast("cpu", enabled=autocast):
        output = model(**BATCH)
    trained = [each for each in model.parameters() if each.requires_grad]
    return output, torch.cat([each.flatten() for each in torch.autograd.grad(output.loss, trained)])


def node_names(tensor):
    seen, pending = set(), [tensor.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [each for each, _ in node.next_functions]
    return {node.name() for node in seen}


def assert_same(optimized, plain, autocast=False, tolerance=1e-5):
    (output, gradient), (wanted, wanted_gradient) = run(optimized, autocast), run(plain, autocast)
    assert output.logits.dtype == wanted.logits.dtype
    for found, exact in ((output.logits, wanted.logits), (gradient, wanted_gradient)):
        assert (found - exact).float().norm() <= tolerance * exact.float().norm()
    return node_names(output.loss)


@pytest.mark.parametrize(
    ("family", "kernels"),
    [
        *((family, {NORM, GATE, ROTARY}) for family in ("llama", "qwen3", "gemma2", "phi3", "olmo2")),
        ("gpt2", {GATE}),
        ("cohere", {GATE}),  # its norm subtracts the mean, and its rotary interleaves
    ],
)
def test_modules_get_the_kernels_that_they_compute(family, kernels):
    plain = model_of(family)
    state = torch.get_rng_state()
    optimized = rw.optimize(copy.deepcopy(plain))
    assert torch.get_rng_state().equal(state) and list(optimized.state_dict()) == list(plain.state_dict())
    assert assert_same(optimized, plain) & {NORM, GATE, ROTARY} == kernels
    assert not node_names(plain(**BATCH).loss) & kernels


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, True), (torch.bfloat16, False), (torch.bfloat16, True)]
)
def test_bf16(dtype, autocast, lora):
    plain = model_of("llama").to(dtype)
    plain = with_lora(plain) if lora else plain
    assert_same(rw.optimize(copy.deepcopy(plain)), plain, autocast, tolerance=0.04)


def test_lora_in_each_of_its_states():
    plain = model_of("llama")
    optimized = rw.optimize(with_lora(rw.optimize(copy.deepcopy(plain)), lora_dropout=0.2))
    plain = with_lora(plain, lora_dropout=0.2)
    plain.load_state_dict(optimized.state_dict())
    assert_same(optimized, plain)
    layer = optimized.base_model.model.model.layers[0].mlp.up_proj
    assert layer(torch.ones(600, 32)).grad_fn.name() == "_LoraLinearBackward"
    for model in (optimized, plain):
        model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same(optimized, plain)
    with torch.no_grad():
        with optimized.disable_adapter(), plain.disable_adapter():
            torch.testing.assert_close(optimized(**BATCH).logits, plain(**BATCH).logits, atol=1e-4, rtol=0)
        wanted = plain.eval()(**BATCH).logits
        optimized.eval().merge_adapter()
        torch.testing.assert_close(optimized(**BATCH).logits, wanted, atol=1e-4, rtol=0)


def test_copies_use_their_own_weights():
    plain = model_of("llama")
    optimized = rw.optimize(copy.deepcopy(plain))
    copies = copy.deepcopy(optimized), pickle.loads(pickle.dumps(optimized))
    for parameter in optimized.parameters():
        nn.init.zeros_(parameter)
    for each in copies:
        assert {NORM, GATE, ROTARY} <= assert_same(each, plain)


def test_later_changes_are_honoured(monkeypatch):
    plain = model_of("llama")
    optimized = rw.optimize(copy.deepcopy(plain))
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: (2 * q, k))
    for model in (plain, optimized):
        model.model.norm.variance_epsilon = 0.5
        model.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, out: out + 1)
    assert not assert_same(optimized, plain) & {GATE, ROTARY}


def test_generate_and_compile():
    plain, ids = model_of("llama").eval(), BATCH["input_ids"]
    optimized = rw.optimize(copy.deepcopy(plain))
    assert optimized.generate(ids, max_new_tokens=3).equal(plain.generate(ids, max_new_tokens=3))
    optimized.model.layers[0].compile(backend="eager", fullgraph=True)
    assert not assert_same(optimized, plain) & {GATE, ROTARY}


def _stock_wrappers():
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    plain = with_lora(model_of("llama"))
    replicated, sharded = (rw.optimize(copy.deepcopy(plain)) for _ in range(2))
    for module in (*sharded.base_model.model.model.layers, sharded):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    for model in (plain, ddp := nn.parallel.DistributedDataParallel(replicated), sharded):
        loss = model(**BATCH).loss
        assert model is plain or {NORM, GATE, ROTARY} <= node_names(loss)
        loss.backward()
    for wanted, found, shard in zip(plain.parameters(), ddp.parameters(), sharded.parameters(), strict=True):
        if wanted.requires_grad:
            torch.testing.assert_close([found.grad, shard.grad.full_tensor()], [wanted.grad] * 2, atol=1e-5, rtol=0)


def test_stock_ddp_and_fsdp2(ranks):
    ranks.run(2, _stock_wrappers)


def _layouts():
    batch = batches(1, size=48, length=47)[0]
    for axis, options in [("tp", {"recompute": True}), ("pp", {"microbatches": 2}), ("dp", {"zero": 3})]:
        mesh = rw.init(rw.Layout(**{axis: 2}))
        for model, precision in (tiny_model("qwen3", layers=2), "fp32"), (with_lora(tiny_model(layers=2)), "bf16"):
            trainer = rw.parallelize(model, mesh, torch.optim.SGD, precision=precision, **options)
            error = trainer.verify(share(batch, trainer.data_rank, trainer.data_size))
            assert error < (1e-4 if precision == "fp32" else 0.1)


def test_every_parallelism_at_sizes_that_the_kernels_take(ranks):
    ranks.run(2, _layouts)


def _update(zero, folder):
    """In fp32 beside plain PyTorch, and in bf16 beside the unfused path, which a hook on one rank selects."""
    adamw, steps, calls = partial(torch.optim.AdamW, lr=0.01, eps=1e-3, weight_decay=0.3), batches(3, size=4), []
    build, mesh = partial(tiny_model, layers=1, intermediate_size=11001), rw.init(rw.Layout(dp=-1))

    def train(precision, is_watched=False, edits=False):
        model = build()
        trainer = rw.parallelize(model, mesh, adamw, zero=zero, clip=0.5, precision=precision)
        if is_watched and dist.get_rank() == 0:
            trainer.optimizer.register_step_pre_hook(lambda *_: None)
        for number, batch in enumerate(steps[: 2 if edits else 3]):
            if edits and number:
                model.model.norm.weight.data.mul_(2)
            if number == 2:
                trainer.save(folder)
                trainer.load(folder)
            trainer.step(share(batch, trainer.data_rank, trainer.data_size))
        trainer.audit()
        return trainer.full_state_dict()

    with pytest.MonkeyPatch.context() as patch:
        step = fused_adamw.step
        patch.setattr(fused_adamw, "step", lambda *arguments: calls.append(step(*arguments)))
        found, fused, unfused = train("fp32"), train("bf16", edits=True), train("bf16", True, edits=True)
    assert len(calls) == 5
    if dist.get_rank() == 0:
        train_in_one_process(plain := build(), steps, adamw, clip=0.5)
        torch.testing.assert_close(dict(found), dict(plain.state_dict()), atol=2e-5, rtol=0)
        torch.testing.assert_close(dict(fused), dict(unfused), atol=5e-4, rtol=0)


@pytest.mark.parametrize("zero", [0, 3])
def test_the_fused_update_is_clipped_adamw(ranks, zero, tmp_path):
    ranks.run(2, _update, zero, tmp_path)


def _mapped_file(tensor):
    with open("/proc/self/maps") as maps:
        for bounds, *_, name in (line.replace(" (deleted)", "").split() for line in maps):
            start, stop = (int(bound, 16) for bound in bounds.split("-"))
            if start <= tensor.data_ptr() < stop:
                return name
    return None


def _frozen_weights(folder):
    mesh, build = rw.init(rw.Layout(dp=-1)), partial(tiny_model, layers=1, intermediate_size=6001)
    for zero, weights in ((0, None), (1, folder)):
        with torch.device("meta" if weights else "cpu"):
            model = build()
        model.requires_grad_(False).model.norm.requires_grad_(True)
        trainer = rw.parallelize(model, mesh, torch.optim.SGD, zero=zero, precision="bf16", weights=weights)
        trainer.step(share(batches(1)[0], trainer.data_rank, 2))
        frozen, names = model.model.layers[0].mlp.up_proj.weight, [None, None]
        dist.all_gather_object(names, _mapped_file(frozen))
        assert names[0] == names[1] and "memfd:rankwise" in names[0]
        frozen.data.mul_(2)
        dist.barrier()
        assert frozen.equal(2 * build().model.layers[0].mlp.up_proj.weight.bfloat16())


def test_ranks_share_frozen_weights_and_an_edit_on_each_applies_once(ranks, tmp_path):
    tiny_model(layers=1, intermediate_size=6001).save_pretrained(tmp_path)
    ranks.run(2, _frozen_weights, tmp_path)


def _frozen_masters():
    original = tiny_model(layers=1, intermediate_size=6001)
    original.requires_grad_(False).model.norm.requires_grad_(True)
    for zero, spare_disk in ((0, 0), (3, 0), (0, 1), (3, 1)):
        with mock.patch("rankwise.backend.shm.files._SPARE_DISK", spare_disk):
            model = rw.DataParallel(copy.deepcopy(original), zero=zero, compute_dtype=torch.bfloat16)
        name = _mapped_file(next(each.tensor for each in model._engine.slices if "up_proj" in each.name))
        assert ("/rankwise-" in name) == (not spare_disk)
        torch.testing.assert_close(model.full_state_dict(), original.state_dict(), atol=0, rtol=0)


def test_the_masters_of_frozen_weights_go_to_disk_where_it_has_room(ranks):
    ranks.run(2, _frozen_masters)
