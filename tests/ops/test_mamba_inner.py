"""Mamba-1's inner block, against its steps in float64."""

import pytest
import torch

from anymamba import mamba_inner_fn
from mamba_ssm.ops.selective_scan_interface import MambaInnerFn, mamba_inner_ref
from tests.support.accuracy import assert_chain_matches_reference, assert_matches_reference
from tests.support.mamba_inner import DIM, DSTATE, OUT, inner_block, inner_inputs
from tests.support.scan import channel_last
from tests.support.tensors import laid_out, with_gradients


def check(arguments, backward=True, function=mamba_inner_fn):
    return assert_matches_reference(function, inner_block, with_gradients(arguments, backward))


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("checkpoint_lvl", [0, 1])
@pytest.mark.parametrize("seqlen", [1, 37, 40])
def test_matches_its_steps(device, backward, checkpoint_lvl, seqlen):
    arguments = inner_inputs(device, seqlen=seqlen, spare=2)
    check(arguments | {"checkpoint_lvl": checkpoint_lvl}, backward)


@pytest.mark.parametrize("seqlen", [37, 40])
@pytest.mark.parametrize(
    "layout",
    [channel_last, lambda xz: laid_out(xz, [1, 0, 2]), lambda xz: laid_out(xz, pad=2, offset=1)],
    ids=["channel_last", "channels_outermost", "slice"],
)
def test_any_layout(device, layout, seqlen):
    arguments = inner_inputs(device, seqlen=seqlen)
    check(arguments | {"xz": layout(arguments["xz"])})


@pytest.mark.parametrize("name", ["conv1d_bias", "out_proj_bias", "D", "delta_bias"])
def test_each_optional_tensor_is_optional(device, name):
    check(inner_inputs(device) | {name: None})


@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
@pytest.mark.parametrize("given", ["", "B", "C", "BC"])
def test_given_and_biased_coefficients(device, is_complex, given):
    arguments = inner_inputs(device, is_complex=is_complex)
    for name in "BC":
        if name in given:
            arguments[name] = torch.randn_like(arguments["A"])
        else:
            arguments[f"{name}_proj_bias"] = torch.randn(DSTATE << is_complex, device=device)
    check(arguments)


def test_the_norms_and_their_gradients(device):
    sizes = {"b_rms_weight": DSTATE, "c_rms_weight": DSTATE, "dt_rms_weight": DIM}
    norms = {name: torch.randn(size, device=device) for name, size in sizes.items()}
    check(inner_inputs(device) | norms | {"b_c_dt_rms_eps": 1e-2})


@pytest.mark.parametrize("checkpoint_lvl", [0, 1])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_sixteen_bits_beside_a_float32_bias(device, dtype, checkpoint_lvl, autocast):
    arguments = inner_inputs(device, torch.float32 if autocast else dtype)
    arguments |= {"xz": arguments["xz"].to(dtype), "checkpoint_lvl": checkpoint_lvl}
    function = torch.autocast(device.type, dtype, autocast)(mamba_inner_fn)
    (out,) = assert_chain_matches_reference(function, inner_block, with_gradients(arguments), dtype)
    assert out.dtype == dtype


def test_the_result_may_be_changed_in_place(device):
    arguments = with_gradients(inner_inputs(device))
    assert_matches_reference(
        lambda **named: mamba_inner_fn(**named).mul_(2),
        lambda **named: 2 * inner_block(**named),
        arguments,
    )


@pytest.mark.parametrize("size", ["batch", "seqlen"])
@pytest.mark.parametrize("checkpoint_lvl", [0, 1])
def test_empty_sizes(device, size, checkpoint_lvl):
    arguments = with_gradients(inner_inputs(device, **{size: 0}))
    out = mamba_inner_fn(**arguments, checkpoint_lvl=checkpoint_lvl)
    assert out.shape == (*arguments["xz"].shape[::2], OUT)
    out.sum().backward()
    assert not any(value.grad.any() for value in arguments.values())


def test_the_shipped_reference_and_the_autograd_class(device):
    arguments = inner_inputs(device, seqlen=9)
    check(arguments, function=mamba_inner_ref)
    leading = dict(list(arguments.items())[:8])
    check(leading, function=lambda **named: MambaInnerFn.apply(*named.values()))


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("xz", lambda xz: xz[:, 1:], ValueError),
        ("xz", lambda xz: xz.int(), TypeError),
        ("conv1d_weight", lambda weight: weight[:, 0], ValueError),
        ("x_proj_weight", lambda weight: weight[1:], ValueError),
        ("delta_proj_weight", lambda weight: weight.T, ValueError),
        ("out_proj_weight", lambda weight: None, TypeError),
        ("out_proj_bias", lambda bias: bias[1:], ValueError),
        ("A", lambda A: A[0], ValueError),
        ("D", lambda D: D[1:], ValueError),
        ("checkpoint_lvl", lambda _: 2, ValueError),
    ],
)
def test_bad_input_names_the_argument(device, name, spoil, error):
    arguments = inner_inputs(device, seqlen=4)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=f"^mamba_inner_fn: {name} must .*, got "):
        mamba_inner_fn(**arguments)
