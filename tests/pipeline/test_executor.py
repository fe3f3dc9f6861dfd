import gc
import json
import weakref
from collections import deque
from contextlib import contextmanager
from functools import partial
from itertools import product
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from rankwise.distributed.group import Group
from rankwise.errors import InputError
from rankwise.ops.patch import Level, wrap
from rankwise.parallel.pipeline import Pipeline
from rankwise.parallel.pipeline.p2p import P2P
from rankwise.plan import Plan
from rankwise.schedules import KINDS
from tests.models import batches, share, tiny_model
from tests.pipeline.harness import assert_matches, cut, language_plan, own_loss, rows, squared, stack


def every_count():
    for kind, count in product(KINDS, range(1, 10)):
        assert_matches(stack(), [rows(count)], schedule=kind)
    for count in (1, 2, 5):
        assert_matches(stack(), [rows(count)] * 2, schedule="auto")


@pytest.mark.parametrize("world", [2, 3, pytest.param(4, marks=pytest.mark.slow)])
def test_every_schedule_with_any_number_of_microbatches(ranks, world):
    ranks.run(world, every_count)


def large_activations():
    def widened(model, microbatch):
        return model(microbatch["x"].expand(2**15, -1)).square().mean()

    for kind in ("gpipe", "interleaved", "zb-v"):
        assert_matches(stack(4, width=32), [rows(3, size=1, width=32)], widened, schedule=kind)


@pytest.mark.parametrize("backend", ["gloo", "rankwise"])
def test_activations_larger_than_any_buffer(ranks, backend):
    ranks.run(2, large_activations, backend=backend)


def short_step():
    pipeline = assert_matches(stack(), [rows(1), rows(3), rows(2)], schedule="auto")
    with pytest.raises(InputError, match="1 to 3 microbatches, not 4"):
        pipeline.run(rows(4), None)


def test_a_step_may_have_fewer_microbatches_than_the_schedule(ranks):
    ranks.run(2, short_step)


def transfers(kind, is_ordered):
    model, log = stack(), []
    pipeline = cut(model, schedule=kind, microbatches=6)
    pipeline.check(rows(1)[0], partial(squared, model))

    def logged(verb, tensor, peer):
        if tensor.is_floating_point():  # headers go host to host
            log.append((verb, peer))
        return getattr(Group, verb)(group, tensor, peer)

    group = pipeline._group
    group.send, group.recv = partial(logged, "send"), partial(logged, "recv")
    with patch.object(P2P, "_is_ordered", is_ordered):
        pipeline.run(rows(6), partial(squared, model))
    return deque(log)


def finishes_on_one_stream(queues):
    """NCCL at its strictest: only a rank's oldest transfer runs, and only while its partner is the peer's oldest."""

    def is_matched(rank, queue):
        return queue and queue[0][0] == "send" and list(queues[queue[0][1]])[:1] == [("recv", rank)]

    while sender := next((queue for rank, queue in enumerate(queues) if is_matched(rank, queue)), None):
        queues[sender.popleft()[1]].popleft()
    return not any(queues)


def test_transfers_are_ordered_for_nccl(ranks):
    for kind in ("auto", *KINDS):
        assert finishes_on_one_stream(ranks.run(3, transfers, kind, True)), kind
    assert not finishes_on_one_stream(ranks.run(3, transfers, "1f1b", False))


def peak_activations(kind, count, recompute):
    model, made, peak = tiny_model(layers=4), [], [0]

    def note(module, args, output):
        made.extend(weakref.ref(tensor.untyped_storage()) for tensor in (*args, output))
        peak[0] = max(peak[0], len({id(ref()) for ref in made if ref() is not None}))

    pipeline = cut(model, language_plan(model), kind, count)
    for block in pipeline.blocks:
        block.mlp.down_proj.register_forward_hook(note)
        block.input_layernorm.register_forward_hook(note)
        if recompute:
            wrap(block, Level.RECOMPUTE, partial(checkpoint, use_reentrant=False))
    batch = batches(1, size=count + 1, length=4)[0]
    gc.disable()
    try:
        pipeline.run([share(batch, n + 1, count + 1) for n in range(count)], partial(own_loss, model))
        assert not any(ref() for ref in made)
    finally:
        gc.enable()
    return peak[0]


@pytest.mark.parametrize(("kind", "recompute"), [("1f1b", False), ("zb-h1", True), ("zb-v", False), ("zb-v", True)])
def test_live_activations_do_not_grow_with_microbatches(ranks, kind, recompute):
    assert ranks.run(2, peak_activations, kind, 4, recompute) == ranks.run(2, peak_activations, kind, 32, recompute)


def test_the_measure_of_activations_sees_gpipes_growth(ranks):
    assert ranks.run(2, peak_activations, "gpipe", 8, False) > ranks.run(2, peak_activations, "gpipe", 4, False)


def weight_passes(kind):
    model, finished = tiny_model(tied=True), {}
    pipeline = cut(model, language_plan(model), kind, 3)

    @contextmanager
    def reducing_gradients(names, final):
        assert names in pipeline.stage_parameters and not finished.keys() & names
        yield
        finished.update({name: model.get_parameter(name).grad.clone() for name in final})

    pipeline.run([share(batches(1)[0], n, 3) for n in range(3)], partial(own_loss, model), reducing_gradients)
    torch.testing.assert_close(finished, {name: p.grad for name, p in model.named_parameters()}, atol=0, rtol=0)


@pytest.mark.parametrize("kind", ["1f1b", "zb-h2", "zb-v"])
def test_a_gradient_is_called_final_once_and_only_when_it_is(ranks, kind):
    ranks.run(2, weight_passes, kind)


def evaluation():
    model = stack()
    wanted = sum(squared(model, microbatch) for microbatch in rows(5))
    pipeline = cut(model)
    with torch.inference_mode():
        got = pipeline.evaluate(rows(5), partial(squared, model))
    dist.all_reduce(got)
    torch.testing.assert_close(got, wanted)
    assert all(weight.grad is None for weight in model.parameters())


def test_evaluation_takes_any_number_of_microbatches(ranks):
    ranks.run(3, evaluation)


def test_one_rank_accumulates_for_any_module():
    model = nn.Linear(6, 2)
    wanted = torch.autograd.grad(sum(squared(model, microbatch) for microbatch in rows(3)), model.weight)[0]
    Pipeline(model, Plan(), Group(), "zb-v", 3).run(rows(3), partial(squared, model))
    torch.testing.assert_close(model.weight.grad, wanted)


def reported():
    model = stack()
    pipeline = cut(model, schedule="zb-h1", microbatches=3)
    pipeline.run(rows(3), partial(squared, model))
    return pipeline.report(), pipeline.wait_seconds


def test_the_report_and_trace_describe_the_real_step(ranks, tmp_path):
    (report, waited), _ = ranks.run(2, reported)
    assert waited > 0 and 0 < report.measured_bubble < 1 and 0 < report.predicted_bubble < 1
    report.write_trace(tmp_path / "trace.json")
    events = [event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if event["ph"] == "X"]
    spans = {(event["pid"], event["name"]): event for event in events}
    assert spans.keys() == {(rank, f"{kind}{n}") for rank in range(2) for kind in "FBW" for n in range(3)}
    assert spans[0, "F0"]["ts"] == 0 < spans[1, "F0"]["ts"] < spans[1, "B0"]["ts"] < spans[0, "B0"]["ts"]
