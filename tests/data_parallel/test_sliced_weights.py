"""What users do with a model at zero=3, where no rank holds it whole."""

import copy
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import rankwise as rw
from rankwise.parallel.data import state_dicts
from tests.data_parallel.oracle import Net, inputs, layers, seeded, wrap
from tests.models import tiny_model


def state_dict_is_whole_or_an_error(stage):
    model, wanted = wrap(seeded(Net), stage), seeded(Net).state_dict()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(state_dicts, "TIMEOUT_SECONDS", 0.05)
        if dist.get_rank() == 0:
            with pytest.raises(rw.TrainingError, match=r"Call state_dict\(\) on every rank"):
                model.state_dict()
    dist.barrier()
    for got in (model.state_dict(), model.module.state_dict()):
        torch.testing.assert_close(got, wanted, atol=0, rtol=0)
    assert model.module.head.state_dict()["weight"].equal(wanted["head.weight"])
    with pytest.raises(rw.UnsupportedError, match="cannot be copied"):
        copy.deepcopy(model.module)


def loading_and_edits_take_effect_once(stage):
    model, wanted = wrap(Net(), stage), seeded(Net, 5)
    model(inputs(0))  # a forward that no backward follows
    time.sleep(0.05 * dist.get_rank())
    model.load_state_dict({f"module.{name}": value for name, value in wanted.state_dict().items()})
    for parameter in (*model.parameters(), *wanted.parameters()):
        parameter.data.mul_(0.5)
    with torch.inference_mode():
        torch.testing.assert_close(model(inputs(0)), wanted(inputs(0)))
        torch.testing.assert_close(model.module.blocks[1](inputs(0)), wanted.blocks[1](inputs(0)))
    model(inputs(0)).sum().backward()


def ranks_generate_different_lengths(stage):
    prompt = {"input_ids": torch.tensor([[3, 4, 5 + dist.get_rank()]]), "max_new_tokens": 2 + 3 * dist.get_rank()}
    model = wrap(tiny_model(layers=2), stage)
    assert model.module.generate(**prompt).equal(tiny_model(layers=2).generate(**prompt))


def an_extra_forward_is_named(stage):
    model = wrap(Net(), stage)
    loss = model(inputs(0)).sum()
    with pytest.raises(rw.TrainingError, match="rank 0 starts a backward pass, while rank 1 starts a forward pass"):
        model(inputs(0)) if dist.get_rank() else loss.backward()


def changing_a_saved_activation_still_raises(stage):
    output = wrap(Net(), stage)(inputs(0), lambda net, x: net.blocks[0](x).mul_(2))
    with pytest.raises(RuntimeError, match="inplace"):
        output.sum().backward()


def changing_a_weight_inside_forward_is_refused(stage):
    with pytest.raises(rw.UnsupportedError, match=r"changes head\.bias in place"):
        wrap(Net(), stage)(inputs(0), lambda net, x: x.sum() + net.head.bias.detach().mul_(0.5))


def one_ranks_change_through_data_is_refused_on_all(stage):
    def route(net, x):
        if dist.get_rank() == 1:
            net.blocks[1][0].weight.data.clamp_(-0.1, 0.1)
        return net.straight(x)

    with pytest.raises(rw.UnsupportedError, match=r"changes blocks\.1\.0\.weight in place"):
        wrap(Net(), stage)(inputs(0), route)


@pytest.mark.parametrize("stage", [3, "gathered"])
@pytest.mark.parametrize(
    "scenario",
    [
        state_dict_is_whole_or_an_error,
        loading_and_edits_take_effect_once,
        ranks_generate_different_lengths,
        an_extra_forward_is_named,
        changing_a_weight_inside_forward_is_refused,
        one_ranks_change_through_data_is_refused_on_all,
        changing_a_saved_activation_still_raises,
    ],
)
def test_on_two_ranks(ranks, scenario, stage):
    ranks.run(2, scenario, stage)


def most_blocks_in_memory():
    model = wrap(nn.Sequential(*layers(8)), "gathered", bucket_mb=25)
    group, storages, alive = model._engine.group, [], []
    all_gather = group.all_gather

    def counted(whole, own):
        storages.append(weakref.ref(whole.untyped_storage()))
        alive.append(sum(storage() is not None for storage in storages))
        return all_gather(whole, own)

    group.all_gather = counted
    model(inputs(0).requires_grad_()).sum().backward()
    return len(storages), max(alive)


def test_blocks_are_freed_and_gathered_again_for_backward(ranks):
    for gathers, alive in ranks.run(2, most_blocks_in_memory):
        assert gathers == 2 * 8
        assert alive <= 3
