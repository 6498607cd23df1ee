"""The selective scan where many channels share B and C, for which some GPUs have other kernels."""

import math

import pytest
import torch

import selective_scan_cuda
from anymamba import selective_scan_fn
from tests.support.accuracy import assert_accurate
from tests.support.scan import (
    LAYOUTS,
    OPTIONAL,
    TOKEN_TENSORS,
    channel_last,
    check_far_apart,
    check_scan,
    gradients_for,
    on_kernels,
    results_and_gradients,
    scan_inputs,
    scan_recurrence,
    tokens_as,
)
from tests.support.tensors import DTYPES, exact, with_gradients

pytestmark = on_kernels("other")

F32, F16, BF16 = DTYPES
widths = pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
orders = pytest.mark.parametrize(
    "order", [torch.clone, channel_last], ids=["time_last", "channel_last"]
)


def wide_inputs(device, dtype=BF16, **sizes):
    return scan_inputs(device, dtype, **{"batch": 1, "dim": 50, "seqlen": 72} | sizes)


@pytest.mark.parametrize("seqlen", [1, 7, 8, 31, 32, 33, 64, 65, 136, 197, 264])
@widths
def test_any_length(device, dtype, seqlen):
    check_scan(wide_inputs(device, dtype, seqlen=seqlen))


@pytest.mark.parametrize(("dim", "ngroups"), [(48, 1), (63, 1), (65, 1), (200, 1), (147, 3)])
@orders
def test_any_channel_count(device, dim, ngroups, order):
    arguments = wide_inputs(device, F16, batch=2, dim=dim, seqlen=40, groups=(ngroups, ngroups))
    check_scan(tokens_as(order, arguments))


@pytest.mark.parametrize("dstate", [1, 2, 3, 4, 8, 12, 17, 20, 64, 100, 256, 512])
def test_any_state_size(device, dstate):
    check_scan(wide_inputs(device, F32, seqlen=70 if dstate < 256 else 35, dstate=dstate))


@pytest.mark.parametrize(("dim", "ngroups"), [(8, 1), (17, 1), (40, 1), (36, 4)])
def test_narrow_groups_with_many_states(device, dim, ngroups):
    sizes = {"batch": 2, "dim": dim, "seqlen": 133, "groups": (ngroups, ngroups)}
    check_scan(wide_inputs(device, **sizes, dstate=24))


@pytest.mark.parametrize("optional", [(), *((name,) for name in OPTIONAL)], ids=str)
def test_each_optional_tensor_is_optional(device, optional):
    check_scan(wide_inputs(device, optional=optional), return_last_state=False)


def test_steps_without_softplus_may_be_negative(device):
    arguments = wide_inputs(device, F32, seqlen=70, optional=("delta_bias",))
    steps = 0.2 * torch.rand_like(arguments["u"]) - 0.02
    check_scan(arguments, delta=steps - arguments["delta_bias"][:, None], delta_softplus=False)


def test_a_decay_that_underflows(device):
    arguments = wide_inputs(device, F32)
    arguments["delta"][..., 5::16] = 100.0
    arguments["u"][..., 5::16] = 0.0
    check_scan(arguments)


@pytest.mark.parametrize("name", ["A", "B", "C", "D", "delta_bias", "initial_state"])
def test_dtypes_are_independent(device, name):
    arguments = wide_inputs(device, F32, seqlen=40)
    check_scan(arguments | {name: arguments[name].bfloat16()})


@pytest.mark.parametrize("layout", LAYOUTS)
@widths
def test_any_strides(device, layout, dtype):
    arguments = wide_inputs(device, dtype, batch=2, seqlen=40)
    check_scan({n: LAYOUTS[layout](v) if torch.is_tensor(v) else v for n, v in arguments.items()})


@pytest.mark.parametrize("names", [("u",), ("delta",), ("z",), ("B", "C")], ids=str)
def test_layouts_are_independent(device, names):
    check_scan(tokens_as(channel_last, wide_inputs(device, seqlen=40), names))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arriving_gradients_may_have_any_strides(device, layout):
    arguments = wide_inputs(device, F32, batch=2)
    strided = [LAYOUTS[layout](torch.randn_like(arguments[n])) for n in ("u", "initial_state")]
    dense = gradients_for(arguments, *(each.contiguous() for each in strided))
    for ours, wanted in zip(gradients_for(arguments, *strided), dense, strict=True):
        assert_accurate(ours, wanted)


@pytest.mark.large
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "channel", "last"])
@pytest.mark.parametrize("name", ["u", "B", "initial_state", "dout"])
def test_offsets_past_32_bits_from_strides_within_them(device, name, axis):
    check_far_apart(wide_inputs(device, batch=4), name, axis)


@pytest.mark.parametrize(
    ("batch", "dim", "seqlen", "dstate"),
    [
        (1, 64, 700, 16),
        (3, 192, 300, 8),
        (150, 48, 9, 4),
        pytest.param(1, 1536, 1000, 16, marks=pytest.mark.large),
        pytest.param(3, 6400, 130, 8, marks=pytest.mark.large),
        pytest.param(1, 256, 4100, 20, marks=pytest.mark.large),
        pytest.param(4500, 48, 35, 4, marks=pytest.mark.large),
    ],
)
def test_rows_cut_into_chunks_and_rows_that_share_a_block(device, batch, dim, seqlen, dstate):
    check_scan(wide_inputs(device, F32, batch=batch, dim=dim, seqlen=seqlen, dstate=dstate))


def test_nan_stays_in_its_row_and_channel(device):
    arguments = wide_inputs(device, F32, batch=3, seqlen=37, dstate=12)
    clean = results_and_gradients(arguments)
    for name in (*TOKEN_TENSORS, "initial_state"):
        arguments[name][1] = math.nan
    arguments["u"][:, 9] = arguments["delta"][:, 9] = math.nan
    others = torch.arange(50) != 9
    for name, value in results_and_gradients(arguments).items():
        if value.shape[:2] == (3, 50):
            assert torch.equal(value[::2, others], clean[name][::2, others]), name


def test_nan_reaches_no_earlier_step(device):
    arguments = wide_inputs(device, F32)
    clean, _ = selective_scan_fn(**arguments)
    arguments["B"][:, 2, 41] = arguments["delta"][:, 2, 41] = clean[..., 41:] = math.nan
    torch.testing.assert_close(selective_scan_fn(**arguments)[0], clean, equal_nan=True)


@pytest.mark.parametrize(("seqlen", "dstate"), [(72, 16), (75, 16), (136, 1)])
def test_the_native_module_recomputes_the_output(device, seqlen, dstate):
    sizes = {"seqlen": seqlen, "dstate": dstate, "groups": (1, 1)}
    arguments = wide_inputs(device, F32, **sizes, optional=OPTIONAL[:3])
    tensors = list(arguments.values())[:8]
    wide = {name: exact(value) for name, value in with_gradients(arguments).items()}
    wanted, _ = scan_recurrence(**wide)
    ungated, x, out = selective_scan_cuda.fwd(*tensors, True)
    assert_accurate(out, wanted)
    dout = torch.randn_like(out)
    du, *_, again = selective_scan_cuda.bwd(*tensors, dout, x, ungated, None, True, True)
    assert_accurate(du, torch.autograd.grad(wanted, wide["u"], exact(dout))[0], gradient=True)
    assert_accurate(again, wanted)


@pytest.mark.parametrize(("dim", "groups"), [(130, (1, 1)), (3, (1, 1)), (3, (0, None))], ids=str)
@pytest.mark.parametrize("retains", [False, True], ids=["spent", "retained"])
def test_du_takes_the_place_of_spent_checkpoints(device, dim, groups, retains):
    arguments = wide_inputs(device, dim=dim, seqlen=256, dstate=16, groups=groups)
    check_scan(arguments)
    arguments, saved = with_gradients(arguments, True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out, _ = selective_scan_fn(**arguments)
    wanted = [arguments["u"], arguments["C"]]
    first = torch.autograd.grad(out, wanted, out.detach(), retain_graph=True)
    second = torch.autograd.grad(out, wanted, out.detach(), retain_graph=retains)
    assert all(map(torch.equal, first, second))
    assert not saved[0].is_floating_point()
    if hasattr(torch._C._autograd, "_get_current_graph_task_keep_graph"):
        assert (second[0].data_ptr() == saved[0].data_ptr()) != retains
