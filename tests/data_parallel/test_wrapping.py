"""Buckets, start-up, refusals, and what is left of a model after wrapping."""

import gc
import pickle
import weakref

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from rankwise.parallel.data import sum_of_squares
from tests.data_parallel.oracle import SGD, STAGES, Net, inputs, plain_loss, seeded, train, wrap


def test_buckets_fill_in_reverse_and_print():
    model = rw.DataParallel(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 10)), bucket_mb=0.001)
    assert [(bucket.parameters, bucket.bounds, bucket.nbytes) for bucket in model.buckets] == [
        (("1.bias", "1.weight", "0.bias"), ((0, 10), (64, 224), (256, 272)), 1280),
        (("0.weight",), ((0, 256),), 1024),
    ]
    assert str(model.buckets).endswith("bucket 1: 1024 bytes of torch.float32\n  0.weight [0, 256]")


def reductions_before_the_stem_has_its_gradient():
    def route(net, x):
        x.register_hook(lambda _: started.append(len(model._engine.reducer._in_flight)))
        return net.blocks[1](net.blocks[0](x))

    model, started = wrap(Net(), 0), []
    for _ in range(2):
        model(inputs(0), route).sum().backward()
    assert len({p.grad.untyped_storage().data_ptr() for p in model.parameters() if p.grad is not None}) == 1
    return started


def test_reduction_overlaps_backward_despite_an_unused_head(ranks):
    assert all(started[-1] >= 2 for started in ranks.run(2, reductions_before_the_stem_has_its_gradient))


def batch_norm_statistics():
    module = nn.Sequential(nn.Linear(13, 13), nn.BatchNorm1d(13))
    module[1].running_mean.fill_(dist.get_rank() + 1)
    model = rw.DataParallel(module, compute_dtype=torch.bfloat16)
    at_start = module[1].running_mean.unique().tolist()
    (model(inputs(0)) * model(inputs(1))).sum().backward()
    return at_start


def test_buffers_start_as_rank_0s_and_allow_two_forwards(ranks):
    assert ranks.run(2, batch_norm_statistics) == [[1], [1]]


def differences_are_refused():
    with pytest.raises(rw.InputError, match=r"Rank 0 has weight \(torch.float32 \[3, 2\].* rank 1 has .*\[4, 2\]"):
        rw.DataParallel(nn.Linear(2, 3 + dist.get_rank()))
    with pytest.raises(rw.InputError, match=r"zero=0.* rank 1 has zero=1"):
        rw.DataParallel(Net(), zero=dist.get_rank())


def test_ranks_must_wrap_the_same_model(ranks):
    ranks.run(2, differences_are_refused)


@pytest.mark.parametrize(
    ("module", "options", "message"),
    [
        (Net(), {"zero": 4}, "not a ZeRO stage"),
        (Net(), {"bucket_mb": -1}, "bucket_mb=-1"),
        (Net(), {"compute_dtype": torch.float16}, "Use torch.bfloat16"),
        (nn.LazyLinear(3), {}, "weight is lazy"),
        (nn.Linear(2, 2, device="meta"), {}, "meta device"),
    ],
)
def test_bad_input(module, options, message):
    with pytest.raises(rw.InputError, match=message):
        rw.DataParallel(module, **options)


def test_unfreezing_after_wrapping_is_refused():
    model = rw.DataParallel(Net().requires_grad_(False)).requires_grad_()
    with pytest.raises(rw.UnsupportedError, match=r"stem\.weight was frozen"):
        model(inputs(0))


def test_a_wrapped_model_saves_like_a_plain_one(tmp_path):
    model, wanted = rw.DataParallel(seeded(Net)), seeded(Net).state_dict()
    safetensors.torch.save_model(model.module, tmp_path / "model")
    torch.testing.assert_close(safetensors.torch.load_file(tmp_path / "model"), wanted)
    with pytest.raises(rw.UnsupportedError, match=r"Copy its \.module"):
        pickle.dumps(model)
    clone = pickle.loads(pickle.dumps(model.module))
    clone(inputs(0)).sum().backward()
    assert clone.head.weight.grad is not None and model.module.head.weight.grad is None
    outer = nn.Sequential(rw.DataParallel(Net()))
    outer.load_state_dict(nn.Sequential(model).state_dict())
    torch.testing.assert_close(outer[0].state_dict(), wanted)


def memory_is_returned():
    for stage in STAGES:
        model = wrap(Net(), stage)
        train(model, model.optimizer(SGD), plain_loss, [0], backwards=(1,))
        kept = [weakref.ref(model._engine.reducer), weakref.ref(model.module.head.weight)]
        del model
        gc.collect(), gc.collect()
        assert [each() for each in kept] == [None, None], stage


def test_a_dropped_model_is_freed(ranks):
    ranks.run(2, memory_is_returned)


def test_sum_of_squares_is_accurate():
    tensors = [torch.full((3_000_001,), 0.1), torch.ones(3, 5, dtype=torch.bfloat16).t(), torch.empty(0)]
    assert sum_of_squares(tensors).item() == pytest.approx(30_015.01, rel=1e-6)


def trains_on_one_gpu(stage):
    def loss(model, *call):
        return model(inputs(*call).cuda()).square().mean()

    wanted, model = seeded(Net).cuda(), wrap(seeded(Net).cuda(), stage)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        train(wanted, SGD(wanted.parameters()), loss, range(dist.get_world_size()), backwards=(1, 2), clip=0.3)
        train(model, model.optimizer(SGD), loss, [dist.get_rank()], backwards=(1, 2), clip=0.3)
        torch.testing.assert_close(model.state_dict(), wanted.state_dict(), atol=1e-5, rtol=0, check_device=False)


@pytest.mark.gpu
@pytest.mark.parametrize("world", [1, 2])
@pytest.mark.parametrize("stage", range(4))
def test_cuda_on_a_side_stream(ranks, world, stage):
    ranks.run(world, trains_on_one_gpu, stage)


@pytest.mark.gpu
def test_a_fused_optimizer_skips_on_the_gpu_and_says_so_a_step_later():
    model = rw.DataParallel(seeded(Net).cuda())
    stepper = model.optimizer(lambda parameters: torch.optim.AdamW(parameters, fused=True))
    (model(inputs(0).cuda()).sum() * torch.inf).backward()
    stepper.step()
    torch.testing.assert_close(model.state_dict(), seeded(Net).cuda().state_dict(), atol=0, rtol=0)
    with pytest.warns(RuntimeWarning, match="Step 1 was skipped"):
        stepper.step()


@pytest.mark.parametrize("prefix", ["", "module."])
def test_loading_tells_each_module_the_version_that_saved_it(prefix):
    class Halving(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, path, metadata, *rest):
            state[f"{path}weight"] = state[f"{path}weight"] / (1 if metadata.get("version") == 2 else 2)
            super()._load_from_state_dict(state, path, metadata, *rest)

    source, model = nn.Sequential(Halving(2, 2)), rw.DataParallel(nn.Sequential(Halving(2, 2)))
    state = source.state_dict(prefix=prefix)
    keys = [*state, *state._metadata]
    model.load_state_dict(state)
    assert torch.equal(model.module[0].weight, source[0].weight) and [*state, *state._metadata] == keys
