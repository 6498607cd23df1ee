"""The selective scan with few states or few channels, for which GPUs have kernels of their own."""

import math

import pytest
import torch

from tests.support.accuracy import assert_accurate
from tests.support.scan import (
    LAYOUTS,
    OPTIONAL,
    check_far_apart,
    check_scan,
    gradients_for,
    on_kernels,
    results_and_gradients,
    scan_inputs,
    tokens_as,
)
from tests.support.tensors import DTYPES, exact, laid_out

pytestmark = on_kernels("lean")

F32, F16, BF16 = DTYPES
states = pytest.mark.parametrize("dstate", [1, 6])


def lean_inputs(device, dtype=F32, **sizes):
    return scan_inputs(device, dtype, **{"dim": 21, "seqlen": 136, "dstate": 1} | sizes)


@pytest.mark.parametrize(
    ("dtype", "seqlen"), [(F32, 1028), (F16, 1024), (BF16, 2200), (F32, 2101), (BF16, 777)], ids=str
)
@states
def test_long_rows_that_teams_share(device, dtype, seqlen, dstate):
    check_scan(lean_inputs(device, dtype, batch=1, dim=3, seqlen=seqlen, dstate=dstate))


@pytest.mark.parametrize("seqlen", [257, 577, 700, 785, 1025, 1400, 1701])
def test_a_row_just_beyond_a_power_of_two_of_teams(device, seqlen):
    check_scan(lean_inputs(device, BF16, batch=1, dim=3, seqlen=seqlen, dstate=6))


@pytest.mark.large
@pytest.mark.parametrize("dim", [100, 400, 800, 1600, 7000])
@pytest.mark.parametrize("seqlen", [1100, 1101])
@states
def test_fewer_teams_as_rows_fill_the_card(device, dim, seqlen, dstate):
    check_scan(lean_inputs(device, BF16, batch=1, dim=dim, seqlen=seqlen, dstate=dstate))


@pytest.mark.parametrize("seqlen", [1, 5, 68, 127, 128, 129, 132, 196, 256, 257])
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@states
def test_any_length(device, dtype, seqlen, dstate):
    check_scan(lean_inputs(device, dtype, seqlen=seqlen, dstate=dstate))


@pytest.mark.parametrize("name", ["u", "C"])
def test_runs_that_are_aligned_in_fours_alone(device, name):
    arguments = lean_inputs(device, F16)
    check_scan(arguments | {name: laid_out(arguments[name], pad=4, offset=4)})


@pytest.mark.parametrize(("dim", "groups"), [(1, (1, 1)), (32, (1, 1)), (68, (4, 4)), (24, (2, 3))])
@states
def test_any_channels_and_groups(device, dim, groups, dstate):
    check_scan(lean_inputs(device, dim=dim, groups=groups, dstate=dstate))


@pytest.mark.parametrize("dstate", [13, 16])
def test_du_overwrites_no_checkpoint_that_a_team_still_needs(device, dstate):
    check_scan(lean_inputs(device, BF16, batch=1, dim=3, seqlen=2304, dstate=dstate))


@pytest.mark.parametrize("optional", [(), *((name,) for name in OPTIONAL)], ids=str)
def test_each_optional_tensor_is_optional(device, optional):
    check_scan(lean_inputs(device, BF16, optional=optional), return_last_state=False)


def test_steps_without_softplus_may_be_negative(device):
    arguments = lean_inputs(device, optional=())
    check_scan(arguments, delta=0.02 * arguments["delta"] + 0.05, delta_softplus=False)


def test_the_steepest_decay_overflows_nothing_past_the_end(device):
    arguments = lean_inputs(device, dim=4)
    arguments["u"] *= 100
    check_scan(arguments, A=torch.full_like(arguments["A"], torch.finfo(F32).min))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(device, layout):
    check_scan(tokens_as(LAYOUTS[layout], lean_inputs(device, BF16)))


def test_the_checkpoints_serve_a_gradient_of_any_layout(device):
    arguments = lean_inputs(device, dim=50)
    dout, dlast = torch.randn_like(arguments["u"]), torch.randn_like(arguments["initial_state"])
    wanted = gradients_for(arguments, dout, dlast)
    got = gradients_for(arguments, LAYOUTS["axes reversed"](dout), dlast)
    for ours, theirs in zip(got, wanted, strict=True):
        assert_accurate(ours, exact(theirs))


@pytest.mark.large
@pytest.mark.parametrize(("name", "axis"), [("u", 0), ("u", 1), ("B", 0), ("dout", 1)])
def test_offsets_past_32_bits(device, name, axis):
    check_far_apart(lean_inputs(device, BF16, batch=4, dim=40), name, axis)


@pytest.mark.parametrize("size", ["batch", "dim"])
def test_empty_inputs(device, size):
    check_scan(lean_inputs(device, **{size: 0}))


@pytest.mark.parametrize("seqlen", [136, 601])
@states
def test_nan_reaches_no_earlier_step_and_no_other_channel(device, seqlen, dstate):
    arguments = lean_inputs(device, dim=5, seqlen=seqlen, dstate=dstate)
    clean = results_and_gradients(arguments)
    arguments["u"][:, -1, 133] = arguments["delta"][:, -1, 133] = math.nan
    spoiled = results_and_gradients(arguments)
    assert torch.equal(spoiled["result 0"][..., :133], clean["result 0"][..., :133])
    for name in ("result 0", "result 1", "du", "ddelta", "dz", "dinitial_state"):
        assert torch.equal(spoiled[name][:, :-1], clean[name][:, :-1]), name
