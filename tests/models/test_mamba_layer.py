"""Mamba-1's layer as one autograd node, which does by hand what autograd would."""

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode
from torch.utils.checkpoint import checkpoint

from anymamba._autograd import mamba_layer
from anymamba.modules import Mamba
from tests.support.accuracy import assert_near
from tests.support.calls import Recorder
from tests.support.layers import assert_trains_like_reference, randomised

# The operators' own tests cover the simulated cards.
pytestmark = pytest.mark.large

DIM = 32


@pytest.fixture
def layer(device):
    return randomised(Mamba(DIM, device=device))


@pytest.fixture
def x(device):
    return torch.randn(2, 40, DIM).to(device)


@pytest.mark.parametrize("channel_last", [False, True])
@pytest.mark.parametrize(("batch", "seqlen"), [(2, 40), (2, 43), (1, 16), (3, 1), (1, 1)])
def test_either_order_of_activations(device, layer, monkeypatch, channel_last, batch, seqlen):
    """A GPU takes one or the other by the length, and the CPU always the second."""
    monkeypatch.setattr(mamba_layer, "_is_channel_last", lambda *_: channel_last)
    x = torch.randn(batch, seqlen, DIM).to(device)
    assert layer(x).grad_fn.layout.channel_last == channel_last
    assert_trains_like_reference(layer, x)


@pytest.mark.parametrize("seqlen", [40, 43])
def test_the_separate_nodes_in_either_order(device, layer, monkeypatch, seqlen):
    monkeypatch.setattr(mamba_layer, "suits", lambda *_: False)
    assert_trains_like_reference(layer, torch.randn(2, seqlen, DIM).to(device))


def test_no_bias_in_the_convolution(device, x):
    assert_trains_like_reference(randomised(Mamba(DIM, conv_bias=False, device=device)), x)


def test_checkpoints_that_become_a_gradient_survive_a_retained_graph(device, layer, monkeypatch):
    monkeypatch.setattr(mamba_layer, "_is_channel_last", lambda _: False)
    x = torch.randn(2, 256, DIM).to(device).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x)
    assert out.grad_fn.saved_tensors[3].dtype == torch.int16
    (first,) = torch.autograd.grad(out, x, out, retain_graph=True)
    assert torch.equal(torch.autograd.grad(out, x, out)[0], first)
    assert_near(first, torch.autograd.grad(layer(x), x, out.float())[0], limit=3e-2)


def test_the_result_may_be_changed_in_place(layer, x):
    assert_trains_like_reference(layer, x, lambda x: layer(x).mul_(2).div_(2))


@pytest.mark.parametrize("mode", [BaseTorchFunctionMode, Recorder])
def test_a_checkpoint_made_under_a_mode_runs_again_without_it(layer, x, mode):
    def call(x):
        with mode():
            return checkpoint(layer, x, use_reentrant=False)

    assert_trains_like_reference(layer, x, call)


def test_a_mode_sees_the_operators_of_both_passes(layer, x):
    with Recorder() as recorder:
        layer(x).sum().backward()
    names = {operator.name() for operator in recorder.calls}
    assert {"anymamba::scan_forward", "anymamba::conv_backward"} <= names


def test_a_strided_input(layer, x):
    assert_trains_like_reference(layer, x.transpose(0, 1).contiguous().transpose(0, 1))
    layer.zero_grad()
    assert_trains_like_reference(layer, x.mT.contiguous().mT)


@pytest.mark.parametrize("trained", ["in_proj.weight", "A_log", "out_proj.weight"])
def test_one_parameter_trains_alone(layer, x, trained):
    parameter = layer.get_parameter(trained)
    (expected,) = torch.autograd.grad(layer(x).square().sum(), parameter)
    layer.requires_grad_(False), parameter.requires_grad_()
    (got,) = torch.autograd.grad(layer(x).square().sum(), parameter)
    assert torch.equal(got, expected)


def test_saved_tensors_may_come_back_inside_a_larger_buffer(layer, x):
    def moved(tensor):
        buffer = tensor.new_zeros(tensor.numel() + 8)
        return buffer[8:].view(tensor.shape).copy_(tensor)

    def call(x):
        with torch.autograd.graph.saved_tensors_hooks(moved, lambda tensor: tensor):
            return layer(x)

    assert_trains_like_reference(layer, x, call)


@pytest.mark.parametrize("trained", ["input", "in_proj.weight", "A_log"])
def test_a_second_derivative_raises_under_autocast(device, layer, x, trained):
    layer.requires_grad_(False)
    leaf = (x if trained == "input" else layer.get_parameter(trained)).requires_grad_()
    with torch.autocast(device.type, torch.bfloat16):
        out = layer(x)
    (gradient,) = torch.autograd.grad(out, leaf, torch.ones_like(out), create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.grad(gradient.sum() + leaf.sum(), leaf)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_sixteen_bits_agree_with_the_separate_nodes(device, layer, x, monkeypatch, dtype, autocast):
    layer, x = (layer, x) if autocast else (layer.to(dtype), x.to(dtype))
    leaves = [x.requires_grad_(), *layer.parameters()]

    def results():
        with torch.autocast(device.type, dtype, enabled=autocast):
            out = layer(x)
        return [out, *torch.autograd.grad(out, leaves, x.to(dtype))]

    whole = results()
    monkeypatch.setattr(mamba_layer, "suits", lambda *_: False)
    for got, expected in zip(whole, results(), strict=True):
        assert got.dtype == expected.dtype
        assert_near(got, expected, limit=1e-2)


def test_parameters_that_do_not_fit_are_refused(layer, x):
    with pytest.raises(RuntimeError, match="dtype"):
        layer(x.bfloat16())
    layer.x_proj.weight = torch.nn.Parameter(layer.x_proj.weight[1:])
    with pytest.raises(ValueError, match="x_proj_weight must have shape"):
        layer(x)
    layer.x_proj = torch.nn.Linear(2 * DIM, layer.dt_rank + 32, False, device="meta")
    with pytest.raises(ValueError, match="x_proj_weight must be on"):
        layer(x)
