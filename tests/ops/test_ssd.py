"""The chunk scan over dense batches, against the float64 recurrence."""

import math

import pytest
import torch

from anymamba import mamba_chunk_scan_combined
from tests.support.accuracy import assert_accurate
from tests.support.ssd import (
    OPTIONAL,
    PER_HEAD,
    check_ssd,
    results_and_gradients,
    ssd_inputs,
    ssd_recurrence,
)
from tests.support.tensors import DTYPES, exact, far_apart, laid_out, with_gradients

TOKEN_TENSORS = ("x", "dt", "B", "C", "z")


@pytest.mark.tiny
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("headdim", "dstate"), [(16, 16), (64, 128)])
def test_matches_the_recurrence(device, dtype, headdim, dstate, backward):
    arguments = ssd_inputs(device, dtype, headdim=headdim, dstate=dstate)
    out, final = check_ssd(arguments, backward=backward, return_final_states=True)
    assert (out.dtype, final.dtype) == (dtype, torch.float32)


@pytest.mark.tiny
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ungated_gradients_use_the_matrix_units(device, dtype):
    sizes = {"nheads": 2, "headdim": 64, "dstate": 128}
    optional = ("D", "dt_bias", "initial_states")
    arguments = ssd_inputs(device, dtype, **sizes, optional=optional)
    check_ssd(arguments, constant=PER_HEAD, return_final_states=True)


@pytest.mark.large
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_ungated_gradients_of_64_heads(device, dtype):
    sizes = {"seqlen": 300, "nheads": 64, "headdim": 16, "dstate": 32}
    check_ssd(ssd_inputs(device, dtype, **sizes, optional=("D", "dt_bias")))


@pytest.mark.parametrize(
    ("dtype", "gated", "seqlen", "headdim", "dstate"),
    [
        (torch.bfloat16, True, 700, 40, 64),
        (torch.float16, True, 450, 64, 320),
        (torch.bfloat16, False, 450, 24, 256),
    ],
    ids=str,
)
def test_one_head_in_segments(device, dtype, gated, seqlen, headdim, dstate):
    sizes = {"batch": 1, "seqlen": seqlen, "nheads": 1, "headdim": headdim, "dstate": dstate}
    optional = ("D", "dt_bias", "initial_states", *["z"] * gated)
    arguments = ssd_inputs(device, dtype, **sizes, optional=optional)
    check_ssd(arguments, backward=False, return_final_states=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("batch", "seqlen", "nheads", "headdim", "ngroups", "dstate"),
    [(1, 900, 2, 64, 1, 64), (2, 130, 6, 24, 2, 200), (1, 200, 4, 130, 1, 17), (3, 40, 4, 8, 4, 8)],
)
def test_ungated_shapes(device, dtype, batch, seqlen, nheads, headdim, ngroups, dstate):
    """Long enough to be cut into segments, and with states that take several launches."""
    sizes = {"batch": batch, "seqlen": seqlen, "nheads": nheads, "headdim": headdim}
    sizes |= {"ngroups": ngroups, "dstate": dstate}
    arguments = ssd_inputs(device, dtype, **sizes, optional=("D", "dt_bias"))
    if ngroups > 1:
        arguments["D"] = torch.randn(nheads, headdim, device=device)
    check_ssd(arguments, constant=PER_HEAD, return_final_states=True)


@pytest.mark.parametrize("optional", [(), *((name,) for name in OPTIONAL)], ids=str)
def test_each_optional_tensor_is_optional(device, optional):
    check_ssd(ssd_inputs(device, optional=optional))


@pytest.mark.parametrize("seqlen", [1, 2, 31, 32, 33, 64, 65, 129])
def test_any_length(device, seqlen):
    check_ssd(ssd_inputs(device, torch.bfloat16, seqlen=seqlen), return_final_states=True)


@pytest.mark.parametrize(
    ("headdim", "dstate"),
    [
        (1, 1),
        (5, 3),
        (24, 40),
        (80, 17),
        (3, 150),
        *(
            pytest.param(*sizes, marks=pytest.mark.large)
            for sizes in [
                (64, 64),
                (128, 64),
                (128, 128),
                (64, 256),
                (512, 1),
                (1, 512),
                (257, 130),
            ]
        ),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_head_and_state_size(device, dtype, headdim, dstate):
    arguments = ssd_inputs(device, dtype, headdim=headdim, dstate=dstate)
    check_ssd(arguments, D=torch.randn(2, headdim, device=device), return_final_states=True)


@pytest.mark.large
def test_the_largest_state(device):
    arguments = ssd_inputs(device, seqlen=35, nheads=1, headdim=512, dstate=512)
    check_ssd(arguments, return_final_states=True)


@pytest.mark.parametrize(
    ("batch", "nheads", "ngroups"),
    [(3, 1, 1), (2, 6, 3), (1, 4, 4), (1, 7, 1), pytest.param(13, 38, 2, marks=pytest.mark.large)],
)
def test_any_group_count(device, batch, nheads, ngroups):
    check_ssd(ssd_inputs(device, batch=batch, seqlen=37, nheads=nheads, ngroups=ngroups))


@pytest.mark.large
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_long_sequence_with_few_heads(device, dtype):
    arguments = ssd_inputs(device, dtype, seqlen=1100, nheads=2, headdim=32, dstate=32)
    check_ssd(arguments, A=torch.tensor([-1e-3, -0.3], device=device), return_final_states=True)


@pytest.mark.large
@pytest.mark.parametrize(
    ("dtype", "ngroups"), [(torch.bfloat16, 1), (torch.bfloat16, 2), (torch.float32, 2)], ids=str
)
def test_a_group_whose_heads_take_turns_with_the_working_memory(device, dtype, ngroups):
    sizes = {"batch": 1, "seqlen": 2600, "nheads": 120, "headdim": 4, "dstate": 4}
    check_ssd(ssd_inputs(device, dtype, **sizes, ngroups=ngroups, optional=("D", "dt_bias")))


@pytest.mark.large
def test_a_row_whose_states_outgrow_the_working_memory(device):
    """Backward in one call equals backward over pieces that hand the state on."""
    arguments = with_gradients(ssd_inputs(device, seqlen=1500, headdim=256, dstate=256))
    leaves = [value for value in arguments.values() if torch.is_tensor(value)]
    whole = mamba_chunk_scan_combined(**arguments)
    pieces = torch.cat(scan_in_pieces(arguments, range(0, 1501, 300))[0], 1)
    dout = torch.randn_like(whole)
    gradients = (torch.autograd.grad(out, leaves, dout) for out in (whole, pieces))
    for ours, wanted in zip(*gradients, strict=True):
        assert_accurate(ours, wanted, gradient=True)


@pytest.mark.large
def test_more_rows_than_a_grid_axis_holds(device):
    sizes = {"seqlen": 2, "nheads": 1, "headdim": 2, "dstate": 2}
    arguments = ssd_inputs(device, batch=66000, **sizes, optional=("D", "z"))
    last = {n: v[-3:] if n in TOKEN_TENSORS else v for n, v in arguments.items()}
    wanted = ssd_recurrence(**{name: exact(value) for name, value in last.items()})
    assert_accurate(mamba_chunk_scan_combined(**arguments)[-3:], wanted)


@pytest.mark.parametrize("chunk_size", [1, 40, 50, 256])
def test_chunk_size_and_state_dtype_are_only_hints(device, chunk_size):
    arguments = ssd_inputs(device)
    hinted = arguments | {"chunk_size": chunk_size, "state_dtype": torch.bfloat16}
    assert torch.equal(mamba_chunk_scan_combined(**hinted), mamba_chunk_scan_combined(**arguments))


@pytest.mark.parametrize(
    ("softplus", "limit"), [(False, (0.0, math.inf)), (True, (0.65, 0.75)), (False, (-0.1, 0.2))]
)
def test_a_clamped_step_has_no_gradient(device, softplus, limit):
    arguments = ssd_inputs(device, optional=())
    arguments |= {"dt": 0.3 * torch.randn_like(arguments["dt"]), "dt_softplus": softplus}
    check_ssd(arguments, dt_limit=limit)
    steps = torch.nn.functional.softplus(arguments["dt"]) if softplus else arguments["dt"]
    ddt = results_and_gradients(arguments | {"dt_limit": limit})["ddt"]
    assert torch.equal(ddt == 0, (steps < limit[0]) | (steps > limit[1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_fast_decay_does_not_overflow_above_the_diagonal(device, dtype):
    arguments = ssd_inputs(device, dtype, seqlen=140)
    arguments["dt"] += 2.5
    check_ssd(arguments, A=torch.tensor([-16.0, -0.5], device=device), return_final_states=True)


def test_small_steps_after_a_huge_one_keep_their_precision(device):
    arguments = ssd_inputs(device, optional=())
    arguments["dt"][:, 3::32] = 100.0
    arguments["x"][:, 3::32] = 0.0
    check_ssd(arguments, backward=False, A=torch.tensor([-16.0, -4.0], device=device))


@pytest.mark.parametrize("name", ["dt", "A", "B", "C", "D", "z", "dt_bias", "initial_states"])
def test_dtypes_are_independent(device, name):
    arguments = ssd_inputs(device, torch.bfloat16, seqlen=20)
    arguments[name] = arguments[name].half()
    assert check_ssd(arguments)[0].dtype == torch.bfloat16


LAYOUTS = {
    "slices at odd offsets": lambda tensor: laid_out(tensor, pad=2, offset=1),
    "slices at aligned offsets": lambda tensor: laid_out(tensor, pad=8, offset=8),
    "axes reversed": lambda tensor: laid_out(tensor, reversed(range(tensor.ndim))),
    "time innermost": lambda tensor: laid_out(
        tensor, [0, *range(2, tensor.ndim), 1][: tensor.ndim]
    ),
    "every other": lambda tensor: torch.stack([tensor, tensor * math.nan], -1)[..., 0],
    "expanded": lambda tensor: tensor[:1].expand_as(tensor),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(device, layout):
    arguments = ssd_inputs(device, torch.bfloat16, batch=2, seqlen=35, nheads=4, ngroups=2)
    check_ssd({n: LAYOUTS[layout](v) if torch.is_tensor(v) else v for n, v in arguments.items()})


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arriving_gradients_may_have_any_strides(device, layout):
    arguments = with_gradients(ssd_inputs(device, torch.bfloat16, batch=2, seqlen=20))
    leaves = [value for value in arguments.values() if torch.is_tensor(value)]
    results = mamba_chunk_scan_combined(**arguments, return_final_states=True)
    strided = [LAYOUTS[layout](torch.randn_like(result)) for result in results]
    ours = torch.autograd.grad(results, leaves, strided, retain_graph=True)
    dense = torch.autograd.grad(results, leaves, [each.contiguous() for each in strided])
    assert all(map(torch.equal, ours, dense))


@pytest.mark.large
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "token", "head"])
@pytest.mark.parametrize("name", [*TOKEN_TENSORS, "initial_states", "dout"])
def test_offsets_past_32_bits(device, name, axis):
    arguments = ssd_inputs(device, torch.bfloat16, batch=2, ngroups=2)
    arguments["initial_states"] = arguments["initial_states"].bfloat16()
    arguments["dout"] = torch.randn_like(arguments["x"])

    def run(dout, **arguments):
        arguments = with_gradients(arguments)
        out = mamba_chunk_scan_combined(**arguments)
        leaves = [value for value in arguments.values() if torch.is_tensor(value)]
        return out, *torch.autograd.grad(out, leaves, dout)

    wide = arguments | {name: far_apart(arguments[name], axis)}
    assert all(map(torch.equal, run(**wide), run(**arguments)))


def scan_in_pieces(arguments, cuts):
    outputs, state, cuts = [], arguments["initial_states"], list(cuts)
    for piece in map(slice, cuts, cuts[1:]):
        tokens = {name: arguments[name][:, piece] for name in TOKEN_TENSORS}
        out, state = mamba_chunk_scan_combined(
            **arguments | tokens | {"initial_states": state, "return_final_states": True}
        )
        outputs.append(out)
    return outputs, state


def test_a_split_run_with_the_state_carried_equals_the_whole(device):
    arguments = with_gradients(ssd_inputs(device, seqlen=100))
    wide = {name: exact(value) for name, value in arguments.items()}
    out = torch.cat(scan_in_pieces(arguments, [0, 1, 1, 70, 99, 100])[0], 1)
    wanted = ssd_recurrence(**wide)
    assert_accurate(out, wanted)
    out.square().sum().backward()
    wanted.square().sum().backward()
    for name in (*TOKEN_TENSORS, "A", "initial_states"):
        assert_accurate(arguments[name].grad, wide[name].grad, name, gradient=True)


def test_a_split_at_a_chunk_boundary_repeats_the_bits(device):
    arguments = ssd_inputs(device, torch.bfloat16, seqlen=300)
    out, final = mamba_chunk_scan_combined(**arguments, return_final_states=True)
    pieces, state = scan_in_pieces(arguments, [0, 256, 300])
    assert torch.equal(torch.cat(pieces, 1), out)
    assert torch.equal(state, final)


def test_a_loss_on_the_final_state_alone(device):
    arguments = with_gradients(ssd_inputs(device) | {"return_final_states": True})
    wide = {name: exact(value) for name, value in arguments.items()}
    mamba_chunk_scan_combined(**arguments)[1].sum().backward()
    ssd_recurrence(**wide)[1].sum().backward()
    for name in ("x", "dt", "A", "B", "dt_bias", "initial_states"):
        assert_accurate(arguments[name].grad, wide[name].grad, name, gradient=True)
    assert not arguments["C"].grad.any()


@pytest.mark.parametrize("size", ["batch", "seqlen", "nheads", "headdim", "dstate"])
def test_empty_sizes(device, size):
    check_ssd(ssd_inputs(device, **{"seqlen": 5, size: 0}), return_final_states=True)


def test_nan_stays_in_its_row(device):
    arguments = ssd_inputs(device, batch=3, seqlen=37, headdim=5, dstate=7)
    clean = results_and_gradients(arguments)
    for name in (*TOKEN_TENSORS, "initial_states"):
        arguments[name][1] = math.nan
    for name, value in results_and_gradients(arguments).items():
        if value.dim() > 1:
            assert torch.equal(value[::2], clean[name][::2]), name


@pytest.mark.large
def test_gradients_repeat_bit_for_bit(device):
    arguments = ssd_inputs(device, batch=3, seqlen=300, nheads=16, headdim=32, ngroups=2)
    first = results_and_gradients(arguments)
    for _ in range(5):
        for name, value in results_and_gradients(arguments).items():
            assert torch.equal(value, first[name]), name


def test_numpy_arrays():
    arguments = ssd_inputs("cpu", seqlen=9) | {"return_final_states": True}
    arrays = {n: v.numpy() if torch.is_tensor(v) else v for n, v in arguments.items()}
    wanted = ssd_recurrence(**{name: exact(value) for name, value in arguments.items()})
    for result, expected in zip(mamba_chunk_scan_combined(**arrays), wanted, strict=True):
        assert_accurate(torch.from_numpy(result), expected)


BAD_ARGUMENTS = [
    ("x", lambda x: x[0], ValueError),
    ("x", lambda x: x.tolist(), TypeError),
    ("x", lambda x: x.double(), TypeError),
    ("dt", lambda dt: dt[:, 1:], ValueError),
    ("dt", lambda dt: dt.int(), TypeError),
    ("A", lambda A: A[:, None], ValueError),
    ("A", lambda A: None, TypeError),
    ("B", lambda B: B.expand(-1, -1, 3, -1), ValueError),
    ("B", lambda B: B[:, :, 0], ValueError),
    ("C", lambda C: C[..., 1:], ValueError),
    ("D", lambda D: D[:, None].expand(-1, 3), ValueError),
    ("z", lambda z: z.flatten(2), ValueError),
    ("dt_bias", lambda bias: bias[:1], ValueError),
    ("initial_states", lambda states: states[..., :3], ValueError),
    ("chunk_size", lambda _: 0, ValueError),
    ("chunk_size", lambda _: 64.0, TypeError),
    ("dt_limit", lambda _: (1.0, 0.0), ValueError),
    ("dt_limit", lambda _: (math.nan, 1.0), ValueError),
    ("dt_limit", lambda _: 1.0, TypeError),
    ("state_dtype", lambda _: torch.int8, TypeError),
]


@pytest.mark.parametrize(("name", "spoil", "error"), BAD_ARGUMENTS)
def test_bad_input_names_the_argument(device, name, spoil, error):
    arguments = ssd_inputs(device, seqlen=4)
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(error, match=f"^mamba_chunk_scan_combined: {name} must .*, got "):
        mamba_chunk_scan_combined(**arguments)
