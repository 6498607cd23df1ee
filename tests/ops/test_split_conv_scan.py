"""The fused Mamba-2 block, against its steps in float64."""

import pytest
import torch

from anymamba import mamba_split_conv1d_scan_combined
from mamba_ssm.ops.triton.ssd_combined import mamba_split_conv1d_scan_ref
from tests.support.accuracy import (
    assert_accurate,
    assert_chain_matches_reference,
    assert_matches_reference,
)
from tests.support.split_conv_scan import (
    HEADDIM,
    NHEADS,
    NORM,
    OUT,
    PROJECTION,
    mixer_block,
    mixer_inputs,
)
from tests.support.tensors import exact, laid_out, packing, with_gradients


def check(arguments, backward=True, function=mamba_split_conv1d_scan_combined):
    return assert_matches_reference(function, mixer_block, with_gradients(arguments, backward))


@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("parts", [(), NORM, PROJECTION, NORM + PROJECTION], ids=str)
@pytest.mark.parametrize("mlp", [0, 3])
def test_matches_its_steps(device, backward, parts, mlp):
    check(mixer_inputs(device, mlp=mlp, parts=parts), backward)


@pytest.mark.parametrize(
    "options",
    [
        {"norm_before_gate": False, "rmsnorm_eps": 0.1},
        {"dt_limit": (0.1, 0.2)},
        {"activation": None},
        {"conv1d_bias": None, "dt_bias": None, "outproj_bias": None},
        {"rmsnorm_weight": None, "rmsnorm_eps": None},
    ],
    ids=str,
)
def test_options_with_groups(device, options):
    check(mixer_inputs(device, ngroups=2) | options)


def test_a_skip_weight_for_each_feature_gives_the_head_size(device):
    skips = torch.randn(NHEADS, HEADDIM, device=device)
    check(mixer_inputs(device) | {"D": skips, "headdim": None})


def test_states_and_packed_sequences(device):
    arguments = mixer_inputs(device, seqlen=70, parts=("initial_states", *NORM))
    ids = packing(device, [2, 68, 30, 31], (2, 70))["seq_idx"]
    check(arguments | {"return_final_states": True})
    check(arguments | {"return_final_states": True, "seq_idx": ids})


def test_a_loss_on_the_final_states_alone(device):
    arguments = with_gradients(mixer_inputs(device) | {"return_final_states": True})
    wide = {name: exact(value) for name, value in arguments.items()}
    mamba_split_conv1d_scan_combined(**arguments)[1].sum().backward()
    mixer_block(**wide)[1].sum().backward()
    for name in ("zxbcdt", "conv1d_weight", "dt_bias", "A"):
        assert_accurate(arguments[name].grad, wide[name].grad, name, gradient=True)


@pytest.mark.parametrize("name", ["zxbcdt", "rmsnorm_weight", "outproj_weight", "outproj_bias"])
def test_all_but_one_tensor_frozen(device, name):
    arguments = mixer_inputs(device)
    arguments[name].requires_grad_()
    assert_matches_reference(mamba_split_conv1d_scan_combined, mixer_block, arguments)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (1, 0, 2)], ids=str)
def test_any_layout(device, order):
    arguments = mixer_inputs(device)
    check(arguments | {"zxbcdt": laid_out(arguments["zxbcdt"], order, pad=2, offset=1)})


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("autocast", [False, True], ids=["plain", "autocast"])
def test_sixteen_bits(device, dtype, autocast):
    arguments = mixer_inputs(device, torch.float32 if autocast else dtype, mlp=8)
    arguments = with_gradients(arguments | {"zxbcdt": arguments["zxbcdt"].to(dtype)})
    function = torch.autocast(device.type, dtype, autocast)(mamba_split_conv1d_scan_combined)
    assert assert_chain_matches_reference(function, mixer_block, arguments, dtype)[0].dtype == dtype


@pytest.mark.parametrize("parts", [(), NORM, NORM + PROJECTION], ids=str)
def test_the_result_may_be_changed_in_place(device, parts):
    assert_matches_reference(
        lambda **named: mamba_split_conv1d_scan_combined(**named).mul_(2),
        lambda **named: 2 * mixer_block(**named),
        with_gradients(mixer_inputs(device, parts=parts)),
    )


@pytest.mark.parametrize("size", ["batch", "seqlen"])
def test_empty_sizes(device, size):
    arguments = with_gradients(mixer_inputs(device, **{size: 0}))
    out = mamba_split_conv1d_scan_combined(**arguments)
    assert out.shape == (*arguments["zxbcdt"].shape[:2], OUT)
    out.sum().backward()
    assert not any(value.grad.any() for value in arguments.values() if torch.is_tensor(value))


def test_numpy_arrays():
    arguments = mixer_inputs("cpu", seqlen=9, mlp=3)
    arrays = {n: v.numpy() if torch.is_tensor(v) else v for n, v in arguments.items()}
    wanted = mixer_block(**{name: exact(value) for name, value in arguments.items()})
    assert_accurate(torch.from_numpy(mamba_split_conv1d_scan_combined(**arrays)), wanted)


def test_the_shipped_reference_normalises_each_group(device):
    check(mixer_inputs(device, seqlen=9, ngroups=2), function=mamba_split_conv1d_scan_ref)


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("zxbcdt", lambda zxbcdt: zxbcdt[..., 1:], ValueError),
        ("zxbcdt", lambda zxbcdt: zxbcdt[0], ValueError),
        ("zxbcdt", lambda zxbcdt: zxbcdt.double(), TypeError),
        ("conv1d_weight", lambda weight: weight[1:], ValueError),
        ("conv1d_bias", lambda bias: bias[1:], ValueError),
        ("A", lambda A: A[1:], ValueError),
        ("D", lambda D: None, TypeError),
        ("headdim", lambda _: None, ValueError),
        ("ngroups", lambda _: 3, ValueError),
        ("activation", lambda _: "relu", NotImplementedError),
        ("rmsnorm_weight", lambda weight: weight[1:], ValueError),
        ("rmsnorm_eps", lambda _: None, TypeError),
        ("outproj_weight", lambda weight: weight.to(torch.uint8), (TypeError, ValueError)),
        ("outproj_weight", lambda weight: weight.view(-1, 1), ValueError),
        ("outproj_bias", lambda bias: bias[1:], ValueError),
    ],
)
def test_bad_input_names_the_argument(device, name, spoil, error):
    arguments = mixer_inputs(device, seqlen=4)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=f"^mamba_split_conv1d_scan_combined: {name} must .*, got "):
        mamba_split_conv1d_scan_combined(**arguments)
