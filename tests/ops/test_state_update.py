"""One decode step against float64."""

import numpy as np
import pytest
import torch

from anymamba import selective_state_update
from anymamba._ops.state_update import update_state
from anymamba._reference.state_update import selective_state_update_ref
from tests.support.accuracy import assert_accurate
from tests.support.state_update import step_inputs
from tests.support.tensors import DTYPES, exact, far_apart, laid_out

F32, F16, BF16 = DTYPES


def check(arguments):
    wide = {name: exact(value) for name, value in arguments.items()}
    expected = selective_state_update_ref(**wide)
    out = selective_state_update(**arguments)
    assert out.dtype == arguments["x"].dtype
    assert_accurate(out, expected)
    assert_accurate(arguments["state"], wide["state"], "state")
    return out


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("dstate", "state_dtype", "tied"),
    [
        (128, BF16, True),
        (128, F32, True),
        (256, F32, True),
        (512, F32, True),
        (16, F32, False),
        (16, BF16, False),
        (4, F16, False),
        (512, BF16, False),
        (1, F32, False),
        (99, F16, True),
        (257, F32, False),
    ],
)
def test_state_sizes(device, dstate, state_dtype, tied):
    check(step_inputs(device, 1, (2, 5), dstate, state_dtype=state_dtype, tied=tied))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize(("rows", "dstate", "tied"), [((70,), 16, False), ((4, 20), 64, True)])
def test_dtypes_are_independent(device, dtype, state_dtype, rows, dstate, tied):
    arguments = step_inputs(device, 2, rows, dstate, 2, dtype, state_dtype, tied=tied)
    arguments["D"], arguments["C"] = arguments["D"].to(state_dtype), arguments["C"].float()
    check(arguments)


@pytest.mark.parametrize("absent", [["D"], ["dt_bias"], ["z"], ["D", "dt_bias", "z"]])
def test_optional_means_optional(device, absent):
    check(step_inputs(device, 2, (9,), 16) | dict.fromkeys(absent))


def test_without_softplus_a_negative_step_is_not_clamped(device):
    arguments = step_inputs(device, 2, (9,), 8)
    check(arguments | {"dt_softplus": False, "dt_bias": None, "dt": arguments["dt"] * 0.1})


def test_softplus_is_linear_for_large_steps(device):
    arguments = step_inputs(device, 2, (9,), 8)
    check(arguments | {"dt": arguments["dt"] + 100})


@pytest.mark.parametrize("order", ["padded", "reversed"])
def test_any_strides(device, order):
    arguments = step_inputs(device, 3, (4, 6), 16, 2)
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            axes = range(value.ndim)[:: -1 if order == "reversed" else 1]
            arguments[name] = laid_out(value, axes, pad=2, offset=1)
    check(arguments)


def test_the_output_comes_from_the_unrounded_state(device):
    check(step_inputs(device, 2, (2, 16), 32, state_dtype=BF16))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_rows_of_a_pool_and_padding(device, index_dtype):
    arguments = step_inputs(device, 5, (2, 9), 16, slots=4)
    indices = torch.tensor([2, -1, 0, 4, -7], dtype=index_dtype, device=device)
    wide = {name: exact(value) for name, value in arguments.items()}
    out = selective_state_update(**arguments, state_batch_indices=indices)
    pool = wide["state"]
    live = wide | {name: wide[name][[0, 2]] for name in ("x", "dt", "B", "C", "z")}
    live["state"] = pool[[2, 0]]
    assert_accurate(out[[0, 2]], selective_state_update_ref(**live))
    assert_accurate(arguments["state"][[2, 0]], live["state"])
    assert not out[[1, 3, 4]].any()
    assert torch.equal(exact(arguments["state"])[[1, 3]], pool[[1, 3]])


@pytest.mark.large
def test_the_last_slot_of_a_pool_of_over_four_billion_elements(device):
    arguments = step_inputs(device, 1, (2, 8), 16, slots=3, state_dtype=BF16)
    pool, dense = far_apart(arguments["state"], 0), arguments["state"][2:].clone()
    last = torch.tensor([2], dtype=torch.int32, device=device)
    out = selective_state_update(**arguments | {"state": pool}, state_batch_indices=last)
    assert torch.equal(out, check(arguments | {"state": dense}))
    assert torch.equal(pool[2:], dense)


def test_nan_stays_in_its_row(device):
    arguments = step_inputs(device, 2, (2, 11), 12)
    arguments["x"][0, 0, 3] = arguments["state"][0, 1, 10, 11] = torch.nan
    out = selective_state_update(**arguments)
    assert out.isnan().nonzero().tolist() == [[0, 0, 3], [0, 1, 10]]
    assert arguments["state"].isnan().sum() == 12 + 1


@pytest.mark.parametrize("tied", [True, False])
def test_a_module_step_needs_no_other_kernel(device, tied):
    arguments = step_inputs(device, 2, (4, 8), 32, 2, tied=tied)
    wide = {name: exact(value) for name, value in arguments.items()}
    step = torch.nn.functional.softplus(wide["dt"] + wide["dt_bias"]).clamp(0.1, 0.3)
    clamped = {"dt": step, "dt_bias": None, "dt_softplus": False}
    expected = selective_state_update_ref(**wide | clamped)
    state, x, dt, A, B, C, D, z, dt_bias, _ = arguments.values()
    if tied:
        dt, A, D, dt_bias = dt[..., 0], A[:, 0, 0], D[:, 0], dt_bias[:, 0]
    x, B, C, z = (tensor.flatten(1) for tensor in (x, B, C, z))
    out = update_state("step", state, x, dt, (-A).log(), B, C, D, z, dt_bias, True, 0.1, 0.3, True)
    assert_accurate(out, expected.flatten(1))
    assert_accurate(state, wide["state"])


@pytest.mark.parametrize(("batch", "rows"), [(0, (4,)), (2, (0,)), (2, (0, 3))])
def test_empty(device, batch, rows):
    arguments = step_inputs(device, batch, rows, 8)
    assert selective_state_update(**arguments).shape == (batch, *rows)


@pytest.mark.parametrize(
    ("name", "spoil", "error"),
    [
        ("state", lambda t: t[:1], ValueError),
        ("state", lambda t: t[0, 0], ValueError),
        ("state", lambda t: t[:1].expand(2, -1, -1, -1), ValueError),
        ("x", lambda t: t[..., 1:], ValueError),
        ("x", lambda t: t.tolist(), TypeError),
        ("dt", lambda t: t[:1], ValueError),
        ("A", lambda t: t[..., 1:], ValueError),
        ("A", lambda t: None, TypeError),
        ("B", lambda t: t.repeat(1, 3, 1), ValueError),
        ("C", lambda t: t.double(), TypeError),
        ("D", lambda t: t.int(), TypeError),
        ("z", lambda t: t.transpose(1, 2), ValueError),
        ("state_batch_indices", lambda t: t.float(), TypeError),
        ("state_batch_indices", lambda t: t[:1], ValueError),
    ],
)
def test_bad_input_is_named_and_leaves_the_state(device, name, spoil, error):
    arguments = step_inputs(device, 2, (4, 6), 8)
    state, before = arguments["state"], arguments["state"].clone()
    arguments[name] = spoil(arguments.get(name, torch.arange(2, device=device)))
    with pytest.raises(error, match=f"^selective_state_update: {name} must .*, got "):
        selective_state_update(**arguments)
    assert torch.equal(state, before)


def test_backward_raises(device):
    arguments = step_inputs(device, 1, (4,), 8)
    arguments["D"].requires_grad_()
    with pytest.raises(RuntimeError, match="selective_state_update has no gradient"):
        selective_state_update(**arguments).sum().backward()


def test_numpy():
    tensors = step_inputs("cpu", 2, (3, 5), 8, dtype=F16)
    arrays = {k: v.numpy().copy() if torch.is_tensor(v) else v for k, v in tensors.items()}
    assert np.array_equal(selective_state_update(**arrays), check(tensors).numpy())
    assert np.array_equal(arrays["state"], tensors["state"].numpy())


@pytest.mark.gpu
def test_a_graph_replays_with_new_inputs_and_slots(device):
    arguments = step_inputs(device, 2, (4, 16), 64, slots=5, tied=True)
    slots, graph = torch.tensor([0, 1], device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = selective_state_update(**arguments, state_batch_indices=slots)
    for chosen in ([4, 2], [2, -1]):
        slots.copy_(torch.tensor(chosen))
        arguments["x"].normal_()
        eager = arguments | {"state": arguments["state"].clone()}
        graph.replay()
        assert torch.equal(out, selective_state_update(**eager, state_batch_indices=slots))
        assert torch.equal(arguments["state"], eager["state"])
