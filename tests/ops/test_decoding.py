import pytest
import torch
from torch import nn

from rankwise import SplitConv1D
from rankwise.ops import decoding
from rankwise.ops.graph import Graph


def _sped_up(layer, dtype):
    decoding.use_matvec(layer.requires_grad_(False))
    for name, buffer in decoding.allocate_weights(layer, dtype):
        layer.get_parameter(name).data = buffer.copy_(layer.get_parameter(name))
    return layer


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2), (torch.float64, 1e-12)]
)
def test_any_shape_of_layer_and_input_gives_torchs_result(dtype, tolerance):
    torch.manual_seed(0)
    for rows, width in [(1, 1), (2, 3), (5, 17), (8, 64), (131, 203)]:
        linear, conv = _sped_up(nn.Linear(width, rows), dtype), _sped_up(SplitConv1D(rows, width), dtype)
        strided = torch.randn(1, 2 * width, dtype=dtype)[:, ::2]
        dense = [torch.randn(*shape, width, dtype=dtype) for shape in [(1, 1), (2, 3), (0,), (30,)]]
        for x in (*dense, strided, strided[0]):
            wanted = [x @ linear.weight.t() + linear.bias, x @ conv.weight + conv.bias]
            torch.testing.assert_close([linear(x), conv(x)], wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.inference_mode()
def test_bits_do_not_depend_on_the_threads_or_on_replay(dtype, monkeypatch):
    torch.manual_seed(0)
    layer, (x, later) = _sped_up(nn.Linear(203, 531), dtype), torch.randn(2, 3, 203, dtype=dtype)
    wanted = layer(x), layer(later)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    graph = Graph([x, *layer.parameters()])
    with graph.capturing():
        output = layer(x)
    assert graph.is_valid and output.equal(wanted[0])
    x.copy_(later)
    graph.replay()
    assert output.equal(wanted[1]) and layer(later).equal(wanted[1])


def test_what_the_kernel_cannot_see_goes_to_torch():
    torch.manual_seed(0)
    x, replaced, computed = torch.randn(8), nn.Linear(8, 4), nn.Linear(8, 4)
    replaced.forward = torch.tanh
    nn.utils.parametrize.register_parametrization(computed, "bias", nn.Tanh())
    wanted = [x.tanh(), computed(x)]
    torch.testing.assert_close([_sped_up(layer, torch.float32)(x) for layer in (replaced, computed)], wanted)
    layer = _sped_up(nn.Linear(8, 4), torch.float32)
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.bfloat16
    layer(x.requires_grad_()).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0))
    assert layer.to("meta")(x.detach().to("meta")).is_meta


def test_nan_spreads_and_a_wrong_input_is_torchs_error():
    layer = _sped_up(nn.Linear(40, 6, bias=False), torch.float32)
    layer.weight[4, 33] = torch.nan
    assert layer(torch.ones(40)).isnan().tolist() == [False] * 4 + [True, False]
    for wrong in (torch.ones(39), torch.ones(2, 20), torch.ones(40, dtype=torch.bfloat16)):
        with pytest.raises(RuntimeError):
            layer(wrong)
