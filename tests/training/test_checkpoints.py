import json
import os
import resource
import signal
from functools import partial

import pytest
import torch
import torch.distributed as dist
from safetensors import safe_open
from torch import nn
from torch.optim.lr_scheduler import MultiStepLR

import rankwise as rw
from rankwise.checkpoint import folder
from rankwise.checkpoint.sharded_state import LocalShard
from rankwise.checkpoint.tensors import SavedTensors
from rankwise.shards import Shard
from tests.models import assert_same_weights, batches, share, tiny_model

DATA = batches(4)


def adamw(parameters):
    groups = [[p for p in parameters if p.dim() >= 2], [p for p in parameters if p.dim() < 2]]
    return torch.optim.AdamW([{"params": groups[0]}, {"params": groups[1], "weight_decay": 0}], lr=1e-3, eps=1e-4)


def make(layout, seed=0, dropout=0.0, optimizer=adamw, layers=4, **settings):
    mesh = rw.init(rw.Layout(**{"dp": 1, **layout}), device="cpu")
    model = tiny_model("gpt2", seed=seed, layers=layers, resid_pdrop=dropout, attn_pdrop=dropout)
    decay = partial(MultiStepLR, milestones=[1, 3], gamma=0.5)
    return rw.parallelize(model, mesh, optimizer, scheduler=decay, microbatches=2, clip=1.0, **settings)


def steps(trainer, data):
    return [trainer.step(share(batch, trainer.mesh.rank("dp"), trainer.mesh.size("dp"))).loss for batch in data]


def train_and_save(path, layout, settings):
    trainer = make(layout, **settings)
    steps(trainer, DATA[:2])
    trainer.save(path, extra={"position": (2, "rows")})
    return steps(trainer, DATA[2:]), trainer.full_state_dict(), torch.rand(1)


def resume(path, layout, settings, save_again=None):
    trainer = make(layout, seed=7, **settings)
    assert trainer.load(path) == {"position": (2, "rows")} and trainer.steps == 2
    if save_again:
        trainer.save(save_again)
    return steps(trainer, DATA[2:]), trainer.full_state_dict(), torch.rand(1)


def stored_tensors(path):
    save = folder.latest_save(path)
    manifest = folder.read_manifest(save)
    saved, tensors = SavedTensors(save, manifest), {}
    for name, entry in manifest["tensors"].items():
        if name.startswith("model/"):
            local = LocalShard(name.removeprefix("model/"), Shard.whole(entry["shape"]), 0, torch.empty(entry["shape"]))
            saved.read_weights(local)
            tensors[local.name] = {"weights": local.tensor, **saved.optimizer_state(local)}
    return tensors


@pytest.mark.parametrize(
    ("world", "layout", "settings"),
    [
        (1, {}, {}),
        (2, dict(dp=2), dict(zero=0, precision="bf16")),
        (3, dict(dp=3), dict(zero=3, precision="bf16")),
        (4, dict(tp=2, pp=2), dict(recompute=True)),
        pytest.param(8, dict(tp=2, dp=2, pp=2), dict(zero=1, recompute=True), marks=pytest.mark.slow),
    ],
)
def test_resuming_is_bit_exact_with_dropout(ranks, tmp_path, world, layout, settings):
    settings = dict(settings, dropout=0.2)
    straight = ranks.run(world, train_and_save, tmp_path, layout, settings)
    resumed = ranks.run(world, resume, tmp_path, layout, settings)
    torch.testing.assert_close(resumed, straight, rtol=0, atol=0)


def test_a_checkpoint_resumes_at_any_layout(ranks, tmp_path):
    losses, weights, _ = ranks.run(4, train_and_save, tmp_path / "first", dict(dp=4), dict(zero=3))[0]
    original, source = stored_tensors(tmp_path / "first"), tmp_path / "first"
    assert set(original["transformer.wte.weight"]) == {"weights", "exp_avg", "exp_avg_sq", "step"}
    for world, layout, zero in [(3, dict(dp=3), 1), (4, dict(tp=2, pp=2), 0), (6, dict(tp=3, dp=2), 2), (1, {}, 0)]:
        again = tmp_path / f"world-{world}"
        got_losses, got_weights, _ = ranks.run(world, resume, source, layout, dict(zero=zero), again)[0]
        torch.testing.assert_close(stored_tensors(again), original, rtol=0, atol=0)
        assert got_losses == pytest.approx(losses, abs=1e-5)
        assert_same_weights(got_weights, weights)


def test_each_rank_writes_its_own_part_once(ranks, tmp_path):
    ranks.run(2, train_and_save, tmp_path, dict(dp=2), {})
    counts = []
    for file in sorted(tmp_path.glob("*/*.safetensors")):
        with safe_open(file, "pt") as opened:
            counts.append(sum(opened.get_tensor(key).numel() for key in opened.keys() if key.startswith("model/")))  # noqa: SIM118
    assert counts == [tiny_model("gpt2").num_parameters() // 2] * 2


def save_thrice(path):
    trainer = make(dict(dp=2), zero=1)
    for batch in DATA[:3]:
        steps(trainer, [batch])
        trainer.save(path)


def try_to_load(path, settings):
    trainer = make(dict(dp=2), **settings)
    before = trainer.full_state_dict()
    try:
        trainer.load(path)
    except rw.RankwiseError as error:
        assert_same_weights(trainer.full_state_dict(), before, tolerance=0)
        return str(error)
    return trainer.steps


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("rank-00001.safetensors", flip_a_byte),
        ("rank-00000.safetensors", partial(os.truncate, length=100)),
        ("rank-00001.safetensors", os.remove),
        ("manifest.json", flip_a_byte),
    ],
)
def test_damage_is_named_before_anything_changes(ranks, tmp_path, name, damage):
    ranks.run(2, save_thrice, tmp_path)
    earlier, newest = sorted(tmp_path.iterdir())
    damage(newest / name)
    for message in ranks.run(2, try_to_load, tmp_path, {}):
        assert f"{newest / name} is damaged" in message and str(earlier) in message
    assert ranks.run(2, try_to_load, earlier, {}) == [2, 2]


def test_what_does_not_fit_is_refused(ranks, tmp_path):
    assert "no finished checkpoint" in ranks.run(2, try_to_load, tmp_path, {})[1]
    ranks.run(2, save_thrice, tmp_path)
    assert "transformer.h.3" in ranks.run(2, try_to_load, tmp_path, dict(layers=3))[1]
    assert "optimizer" in ranks.run(2, try_to_load, tmp_path, dict(optimizer=torch.optim.SGD))[1]
    manifest = folder.latest_save(tmp_path) / folder.MANIFEST
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade" in ranks.run(2, try_to_load, tmp_path, {})[1]


def die_during_a_save(path, victim, syncs):
    trainer, real_sync, calls = make(dict(dp=2), zero=2), os.fsync, []
    steps(trainer, DATA[:1])
    trainer.save(path)
    steps(trainer, DATA[1:2])

    def sync(descriptor):
        calls.append(descriptor)
        if dist.get_rank() == victim and len(calls) == syncs:
            os.kill(os.getpid(), signal.SIGKILL)
        real_sync(descriptor)

    os.fsync = sync
    with pytest.raises(RuntimeError):
        trainer.save(path)


@pytest.mark.parametrize(("victim", "syncs", "resumes_at"), [(1, 1, 1), (0, 1, 1), (0, 2, 1), (0, 3, 1), (0, 4, 2)])
def test_a_kill_at_any_phase_leaves_a_whole_save(ranks, tmp_path, victim, syncs, resumes_at):
    assert ranks.run(2, die_during_a_save, tmp_path, victim, syncs, fresh=True)[victim] == ranks.DIED
    assert ranks.run(2, try_to_load, tmp_path, {}) == [resumes_at] * 2
    ranks.run(2, save_thrice, tmp_path)
    assert [path.name[:5] for path in tmp_path.iterdir()] == ["save-"] * 2


def run_out_of_space(path):
    trainer = make(dict(dp=2))
    trainer.save(path)
    steps(trainer, DATA[:1])
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
    with pytest.raises(rw.CheckpointError, match=r"Cannot write .*rank-00001"):
        trainer.save(path)


def test_a_failed_write_raises_on_all_ranks_and_loses_nothing(ranks, tmp_path):
    ranks.run(2, run_out_of_space, tmp_path, fresh=True)
    assert [path.name for path in tmp_path.iterdir()] == ["save-000001"]
    assert ranks.run(2, try_to_load, tmp_path, {}) == [0, 0]


@pytest.mark.parametrize("world", [1, 2])
def test_state_that_is_not_elementwise_resumes(ranks, tmp_path, world):
    settings = dict(optimizer=torch.optim.Adafactor)
    _, weights, _ = ranks.run(2, train_and_save, tmp_path, dict(dp=2), settings)[0]
    got = ranks.run(world, resume, tmp_path, dict(dp=world), settings)[0][1]
    matrices = [name for name, tensor in weights.items() if tensor.dim() == 2]
    assert_same_weights({name: got[name] for name in matrices}, {name: weights[name] for name in matrices})


def test_scalar_state_of_a_sliced_optimizer_resumes(ranks, tmp_path):
    settings = dict(optimizer=partial(torch.optim.NAdam, eps=1e-4), layers=1)
    _, weights, _ = ranks.run(2, train_and_save, tmp_path, dict(dp=2), dict(settings, zero=1))[0]
    assert_same_weights(ranks.run(1, resume, tmp_path, {}, settings)[0][1], weights)


def trainable_only(parameters):
    return torch.optim.AdamW([parameter for parameter in parameters if parameter.requires_grad])


def resume_with_nothing_to_train_on_one_rank(path):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
        model[0].register_buffer("transposed", torch.randn(2, 3).t())
        model[0].register_buffer("expanded", torch.randn(1, 3).expand(2, 3))
        mesh = rw.init(rw.Layout(pp=2), device="cpu")
        return rw.parallelize(model, mesh, trainable_only, plan=rw.Plan(loss=lambda output, _: output.mean()))

    first, second = build(), build()
    first.step({"input": torch.ones(1, 3)})
    first.save(path), second.load(path)
    assert_same_weights(second.full_state_dict(), first.full_state_dict(), tolerance=0)


def test_strided_buffers_and_a_frozen_stage_resume(ranks, tmp_path):
    ranks.run(2, resume_with_nothing_to_train_on_one_rank, tmp_path)


def small_updates(path, count):
    model = nn.Sequential(nn.Linear(3, 1, bias=False), nn.Linear(1, 1, bias=False)).bfloat16()
    for layer in model:
        nn.init.ones_(layer.weight)
    model[1].requires_grad_(False)
    plan = rw.Plan(loss=lambda output, _: -output.mean())
    mesh = rw.init(rw.Layout(dp=2), device="cpu")
    trainer = rw.parallelize(model, mesh, partial(torch.optim.SGD, lr=1e-4), plan=plan, zero=2, precision="bf16")
    if folder.saves_in(path):
        trainer.load(path)
    for _ in range(count):
        trainer.step({"input": torch.ones(1, 3)})
    trainer.save(path)
    return trainer.full_state_dict()


def test_updates_too_small_for_bf16_add_up_across_a_resume(ranks, tmp_path):
    ranks.run(2, small_updates, tmp_path, 30)
    weights = ranks.run(2, small_updates, tmp_path, 170)[0]
    assert weights["0.weight"].tolist() == [pytest.approx([1.02] * 3, abs=1e-4)]
    assert weights["1.weight"].item() == 1


def save_a_diverged_run(path):
    trainer = make(dict(dp=2), zero=1, layers=1)
    steps(trainer, DATA[:1])
    trainer.save(path)
    moment = next(state["exp_avg_sq"] for state in trainer.optimizer.state.values() if state["exp_avg_sq"].numel())
    if dist.get_rank() == 1:
        moment.view(-1)[0] = torch.inf
    with pytest.raises(rw.TrainingError, match="exp_avg_sq for transformer"):
        trainer.save(path)
    trainer.load(path)
    trainer.optimizer.param_groups[0]["lr"] = torch.inf
    steps(trainer, DATA[:1])
    with pytest.raises(rw.TrainingError, match=r"^transformer\S+ holds NaN or infinity"):
        trainer.save(path)


def test_a_diverged_run_is_not_saved(ranks, tmp_path):
    ranks.run(2, save_a_diverged_run, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["save-000001"]
