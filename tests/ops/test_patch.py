import copy
import inspect
import pickle
from functools import partial, wraps
from itertools import permutations

import pytest
import torch
from torch import nn

from rankwise.errors import UnsupportedError
from rankwise.ops import patch
from rankwise.ops.layers import convert
from rankwise.ops.patch import Level


def tagged(tag, inner, text):
    return f"{tag}({inner(text)})"


def tag(module, level):
    if level is Level.KERNEL:
        patch.set_kernel(module, lambda module, text: f"KERNEL({text})")
    else:
        patch.wrap(module, level, partial(tagged, level.name))


def test_patches_nest_by_level_in_any_order_of_application():
    for order in permutations([Level.KERNEL, Level.TP_COLLECTIVES, Level.RECOMPUTE, Level.ZERO]):
        module = nn.Identity()
        for level in order:
            tag(module, level)
        assert module("x") == "ZERO(RECOMPUTE(TP_COLLECTIVES(KERNEL(x))))"
        assert patch.forward_below(module, Level.RECOMPUTE)("x") == "TP_COLLECTIVES(KERNEL(x))"
        assert list(inspect.signature(module.forward).parameters) == ["input"]
        assert patch.is_stock(module)
        assert patch.unpatched_attributes(module).keys() == vars(nn.Identity()).keys()


def test_a_temporary_patch_leaves_nothing_behind():
    module = nn.Identity()
    tag(module, Level.ZERO)
    before = dict(vars(module))
    with pytest.raises(ZeroDivisionError), patch.wrapped(module, Level.RECOMPUTE, partial(tagged, "brief")):
        assert module("x") == "ZERO(brief(x))"
        raise ZeroDivisionError
    assert vars(module) == before


def test_a_users_forward_is_wrapped_but_never_replaced():
    module = nn.Identity()
    module.forward = str.upper
    tag(module, Level.KERNEL), tag(module, Level.ZERO)
    assert module("x") == "ZERO(X)"
    assert not patch.is_stock(module) and not patch.is_overridden(module)
    assert patch.unpatched_attributes(module)["forward"] is str.upper


def test_nothing_goes_beneath_a_forward_that_was_assigned_over_our_patches():
    module = nn.Identity()
    tag(module, Level.RECOMPUTE)
    module.forward = wraps(module.forward)(partial(tagged, "user", module.forward))
    assert patch.is_overridden(module) and not patch.is_stock(module)
    with pytest.raises(UnsupportedError, match="replaced after"):
        tag(module, Level.TP_COLLECTIVES)
    tag(module, Level.ZERO)
    assert module("x") == "ZERO(user(RECOMPUTE(x)))"


def test_a_monkey_patched_class_is_not_stock(monkeypatch):
    module = nn.Identity()
    tag(module, Level.KERNEL)
    monkeypatch.setattr(nn.Identity, "forward", wraps(nn.Identity.forward)(lambda self, text: text * 2))
    assert not patch.is_stock(module)
    assert module("x") == "xx"


def test_a_users_class_is_not_stock_even_under_torchs_decorator():
    class Own(nn.Identity):
        @torch.no_grad()
        def forward(self, input):
            return -input

    assert not patch.is_stock(Own())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_with_kernels_uses_its_own_weights_and_compiles(duplicate):
    plain = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 3))
    model, ids = copy.deepcopy(plain), torch.arange(5)
    convert(model)
    twin = duplicate(model)
    for weight in model.parameters():
        nn.init.zeros_(weight)
    assert all(patch.levels(layer) == {Level.KERNEL} and patch.is_stock(layer) for layer in twin)
    torch.testing.assert_close(twin(ids), plain(ids))
    torch.testing.assert_close(patch.forward_below(twin[0], Level.KERNEL)(ids), plain[0](ids))
    torch.testing.assert_close(torch.compile(twin, backend="eager", fullgraph=True)(ids), plain(ids))


def test_an_interception_runs_ahead_of_hooks_and_can_stop_the_forward():
    model, seen = nn.Sequential(nn.Identity(), nn.Identity()), []
    model[1].register_forward_pre_hook(lambda *_: seen.append("hook"))

    def stop(module, call, text):
        seen.append(text)
        raise patch.StopForward

    with patch.intercepted([model[1]], stop):
        seen.append(model("x"))
    assert seen == ["x"]
    assert model("y") == "y" and seen == ["x", "hook"]
