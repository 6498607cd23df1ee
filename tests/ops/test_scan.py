"""The selective scan over dense batches, against the float64 recurrence."""

import math

import pytest
import torch

import selective_scan_cuda
from anymamba import selective_scan_fn
from mamba_ssm.ops.selective_scan_interface import SelectiveScanFn, selective_scan_ref
from tests.support.accuracy import assert_accurate, assert_matches_reference
from tests.support.scan import (
    LAYOUTS,
    OPTIONAL,
    TOKEN_TENSORS,
    channel_last,
    check_scan,
    gradients_for,
    on_kernels,
    results_and_gradients,
    scan_inputs,
    scan_recurrence,
    tokens_as,
)
from tests.support.tensors import DTYPES, exact, far_apart, with_gradients

pytestmark = on_kernels("other", "lean")

large = pytest.mark.large
numbers = pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
orders = pytest.mark.parametrize(
    "order", [torch.clone, channel_last], ids=["time_last", "channel_last"]
)


def exactly(arguments):
    return {name: exact(value) for name, value in arguments.items()}


@pytest.mark.tiny
@pytest.mark.parametrize("backward", [False, True], ids=["forward", "backward"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@orders
@numbers
def test_matches_the_recurrence(device, dtype, backward, order, is_complex):
    arguments = scan_inputs(device, dtype, batch=1, dim=8, seqlen=72, is_complex=is_complex)
    out, last = check_scan(tokens_as(order, arguments), backward=backward)
    assert (out.dtype, last.dtype) == (dtype, arguments["A"].dtype)
    assert out.is_contiguous()


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("dim", "seqlen", "dstate"), [(64, 64, 16), (4, 512, 3), (32, 256, 4), (128, 32, 20)]
)
def test_whole_aligned_tiles(device, dim, seqlen, dstate):
    """Each way of sharing a channel's steps among lanes, on the short path for 16-bit tiles."""
    check_scan(scan_inputs(device, torch.bfloat16, batch=1, dim=dim, seqlen=seqlen, dstate=dstate))


@pytest.mark.tiny
@pytest.mark.parametrize("is_complex", [False, True], ids=["real", "complex"])
def test_a_long_row_with_a_constant_b(device, is_complex):
    arguments = scan_inputs(device, batch=1, dim=3, seqlen=130, dstate=3, is_complex=is_complex)
    check_scan(arguments | {"B": torch.randn_like(arguments["A"])})


@pytest.mark.parametrize("optional", [(), *((name,) for name in OPTIONAL)], ids=str)
def test_each_optional_tensor_is_optional(device, optional):
    check_scan(scan_inputs(device, optional=optional), return_last_state=False)


def test_steps_without_softplus_may_be_negative(device):
    arguments = scan_inputs(device, optional=())
    check_scan(arguments, delta=0.2 * torch.rand_like(arguments["u"]) - 0.02, delta_softplus=False)


@pytest.mark.parametrize("step", [-30.0, -12.0, 19.9, 100.0])
def test_softplus_keeps_its_precision_at_both_ends(device, step):
    arguments = scan_inputs(device, seqlen=20, optional=())
    check_scan(arguments, delta=arguments["delta"] + 2 + step, A=arguments["A"] / 50)


def test_a_decay_that_underflows(device):
    arguments = scan_inputs(device)
    arguments["delta"][..., 5::16] = 100.0
    arguments["u"][..., 5::16] = 0.0
    check_scan(arguments)


@pytest.mark.parametrize(("name", "index"), [("A", (17, 3)), ("delta", (1, 11, 66))])
def test_one_decay_underflows_among_slow_ones(device, name, index):
    arguments = scan_inputs(device, dim=18, dstate=4)
    arguments["A"] = arguments["A"].clamp(-1.0, -0.9)
    arguments[name][index] = {"A": -400.0, "delta": 150.0}[name]
    arguments["u"][1, 11, 66] = 0.0
    check_scan(arguments)


def test_a_quick_decay_changes_no_bit_of_another_channel(device):
    arguments = scan_inputs(device, dim=4, dstate=5)
    arguments["A"] = arguments["A"].clamp(min=-2.0)
    slow, _ = selective_scan_fn(**arguments)
    arguments["A"][0] = -1e6
    mixed, _ = selective_scan_fn(**arguments)
    assert torch.equal(mixed[:, 1:], slow[:, 1:])
    assert not torch.equal(mixed[:, 0], slow[:, 0])


@pytest.mark.parametrize("seqlen", [1, 2, 7, 8, 31, 32, 33, 64, 65, 128, 192, 197, 256])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_any_length(device, dtype, seqlen):
    check_scan(scan_inputs(device, dtype, dim=3, seqlen=seqlen))


@pytest.mark.parametrize("dim", [1, 15, 17, 33, 64, 130])
@orders
def test_any_channel_count(device, dim, order):
    check_scan(tokens_as(order, scan_inputs(device, torch.bfloat16, dim=dim, seqlen=40)))


@pytest.mark.parametrize("dstate", [1, 2, 3, 4, 8, 13, 17, 32, 64, 100, 256, 257, 512])
@numbers
def test_any_state_size(device, dstate, is_complex):
    check_scan(scan_inputs(device, batch=1, dim=3, seqlen=37, dstate=dstate, is_complex=is_complex))


@pytest.mark.parametrize("dstate", [1, 8, 64])
def test_other_state_sizes_in_sixteen_bits(device, dstate):
    check_scan(scan_inputs(device, torch.bfloat16, dim=20, seqlen=104, dstate=dstate))


@pytest.mark.parametrize(
    "groups", [(0, 0), (0, None), (None, 0), (1, 1), (2, 2), (2, 3), (0, 4), (12, 12)], ids=str
)
@numbers
def test_coefficients_constant_or_grouped(device, groups, is_complex):
    check_scan(scan_inputs(device, dim=12, seqlen=37, groups=groups, is_complex=is_complex))


@pytest.mark.parametrize(("dim", "ngroups"), [(128, 2), (140, 2), (96, 4)])
def test_wide_groups(device, dim, ngroups):
    sizes = {"batch": 1, "dim": dim, "seqlen": 40, "groups": (ngroups, ngroups)}
    check_scan(scan_inputs(device, torch.bfloat16, **sizes))


@pytest.mark.parametrize(
    ("batch", "dim", "seqlen", "dstate"),
    [
        (1, 2, 1100, 16),
        (1, 40, 520, 16),
        (37, 8, 9, 16),
        (5, 72, 49, 16),
        pytest.param(1, 64, 4096, 16, marks=large),
        pytest.param(1, 3, 5003, 4, marks=large),
        pytest.param(1, 8, 2100, 128, marks=large),
        pytest.param(2, 1536, 100, 16, marks=large),
        pytest.param(16, 192, 197, 16, marks=large),
        pytest.param(1, 80000, 4, 16, marks=large),
        pytest.param(66000, 2, 2, 2, marks=large),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_rows_and_many_rows(device, dtype, batch, dim, seqlen, dstate):
    arguments = scan_inputs(device, dtype, batch=batch, dim=dim, seqlen=seqlen, dstate=dstate)
    assert check_scan(arguments)[1].dtype == torch.float32


@pytest.mark.gpu
def test_more_state_elements_than_32_bits_count(device):
    sizes = {"batch": 4097, "dim": 2048, "seqlen": 1, "dstate": 256, "optional": ("D", "z")}
    arguments = scan_inputs(device, **sizes) | {"return_last_state": False}
    whole, last = with_gradients(arguments), tokens_as(lambda tensor: tensor[-1:], arguments)
    wide = exactly(with_gradients(last))
    out, wanted = selective_scan_fn(**whole), scan_recurrence(**wide)
    assert_accurate(out[-1:], wanted)
    out.sum().backward()
    wanted.sum().backward()
    for name in TOKEN_TENSORS:
        assert_accurate(whole[name].grad[-1:], wide[name].grad, name, gradient=True)


@pytest.mark.parametrize("name", ["u", "delta", "A", "B", "C", *OPTIONAL])
@pytest.mark.parametrize(
    ("others", "dtype"), [(torch.bfloat16, torch.float16), (torch.float32, torch.bfloat16)], ids=str
)
def test_dtypes_are_independent(device, name, others, dtype):
    arguments = scan_inputs(device, others, seqlen=40)
    arguments[name] = arguments[name].to(dtype)
    assert check_scan(arguments)[0].dtype == arguments["u"].dtype


@pytest.mark.parametrize("layout", LAYOUTS)
@numbers
def test_any_strides(device, layout, is_complex):
    sizes = {"dim": 16, "seqlen": 40, "groups": (2, None), "is_complex": is_complex}
    arguments = scan_inputs(device, torch.bfloat16, **sizes)
    check_scan({n: LAYOUTS[layout](v) if torch.is_tensor(v) else v for n, v in arguments.items()})


@pytest.mark.parametrize(
    "names", [("u",), ("delta",), ("z",), ("B", "C"), ("u", "z", "B")], ids=str
)
@pytest.mark.parametrize("seqlen", [40, 43])
def test_layouts_are_independent(device, names, seqlen):
    arguments = scan_inputs(device, torch.bfloat16, dim=24, seqlen=seqlen)
    check_scan(tokens_as(channel_last, arguments, names))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_arriving_gradients_may_have_any_strides(device, layout):
    arguments = scan_inputs(device, dim=8, seqlen=40)
    strided = [LAYOUTS[layout](torch.randn_like(arguments[n])) for n in ("u", "initial_state")]
    dense = gradients_for(arguments, *(each.contiguous() for each in strided))
    for ours, wanted in zip(gradients_for(arguments, *strided), dense, strict=True):
        assert_accurate(ours, wanted)


@large
@pytest.mark.parametrize("axis", [0, 1, 2], ids=["batch", "channel", "last"])
@pytest.mark.parametrize("name", [*TOKEN_TENSORS, "initial_state", "dout"])
def test_offsets_past_32_bits(device, name, axis):
    arguments = scan_inputs(device, torch.bfloat16, dim=8, seqlen=72)
    arguments["initial_state"] = arguments["initial_state"].bfloat16()
    arguments["dout"] = torch.randn_like(arguments["u"])
    dlast = torch.randn(2, 8, 16, device=device)

    def run(dout, **arguments):
        return gradients_for(arguments, dout, dlast)

    wide = arguments | {name: far_apart(arguments[name], axis)}
    for ours, wanted in zip(run(**wide), run(**arguments), strict=True):
        assert_accurate(ours, wanted)


def scan_in_pieces(**arguments):
    outputs, state, cuts = [], arguments["initial_state"], [0, 1, 1, 129, 299, 300]
    for piece in map(slice, cuts, cuts[1:]):
        tokens = {name: arguments[name][..., piece] for name in TOKEN_TENSORS}
        out, state = selective_scan_fn(**arguments | tokens | {"initial_state": state})
        outputs.append(out)
    return torch.cat(outputs, -1), state


def test_a_split_run_with_the_state_carried_equals_the_whole(device):
    arguments = with_gradients(scan_inputs(device, dim=3, seqlen=300))
    assert_matches_reference(scan_in_pieces, scan_recurrence, arguments)


@numbers
def test_a_loss_on_the_last_state_alone(device, is_complex):
    arguments = with_gradients(scan_inputs(device, is_complex=is_complex))
    wide = exactly(arguments)
    selective_scan_fn(**arguments)[1].conj().abs().sum().backward()
    scan_recurrence(**wide)[1].conj().abs().sum().backward()
    for name in ("u", "delta", "A", "B", "delta_bias", "initial_state"):
        assert_accurate(arguments[name].grad, wide[name].grad, name, gradient=True)
    assert not arguments["C"].grad.any()


@pytest.mark.parametrize("size", ["batch", "dim", "seqlen", "dstate"])
def test_empty_sizes(device, size):
    check_scan(scan_inputs(device, **{"seqlen": 5, size: 0}))


def test_nan_stays_in_its_row(device):
    arguments = scan_inputs(device, batch=3, seqlen=37, dstate=7)
    clean = results_and_gradients(arguments)
    for name in (*TOKEN_TENSORS, "initial_state"):
        arguments[name][1] = math.nan
    for name, value in results_and_gradients(arguments).items():
        if value.dim() > 2:
            assert torch.equal(value[::2], clean[name][::2]), name


def test_nan_reaches_no_earlier_step_and_no_other_channel(device):
    arguments = scan_inputs(device)
    clean, _ = selective_scan_fn(**arguments)
    arguments["u"][:, 2, 41] = arguments["delta"][:, 2, 41] = math.nan
    clean[:, 2, 41:] = math.nan
    torch.testing.assert_close(selective_scan_fn(**arguments)[0], clean, equal_nan=True)


@pytest.mark.parametrize(
    ("batch", "dim", "seqlen", "repeats"),
    [(3, 70, 40, 1), pytest.param(8, 768, 1024, 4, marks=large)],
)
def test_gradients_repeat_bit_for_bit(device, batch, dim, seqlen, repeats):
    arguments = scan_inputs(device, batch=batch, dim=dim, seqlen=seqlen)
    first = results_and_gradients(arguments)
    for _ in range(repeats):
        for name, value in results_and_gradients(arguments).items():
            assert torch.equal(value, first[name]), name


@numbers
def test_numpy_arrays(is_complex):
    arguments = scan_inputs("cpu", seqlen=9, groups=(0, 2), is_complex=is_complex)
    arrays = {n: v.numpy() if torch.is_tensor(v) else v for n, v in arguments.items()}
    wanted = scan_recurrence(**exactly(arguments))
    for result, expected in zip(selective_scan_fn(**arrays), wanted, strict=True):
        assert_accurate(torch.from_numpy(result), expected)


@pytest.mark.parametrize("groups", [(0, None), (2, 3)], ids=str)
@numbers
def test_the_shipped_reference(device, groups, is_complex):
    arguments = scan_inputs(device, seqlen=9, groups=groups, is_complex=is_complex)
    assert_matches_reference(selective_scan_ref, scan_recurrence, with_gradients(arguments))


def test_the_autograd_class_takes_the_same_arguments(device):
    arguments = scan_inputs(device, seqlen=9, optional=("D", "z", "delta_bias"))
    assert_matches_reference(
        lambda **named: SelectiveScanFn.apply(*named.values()),
        scan_recurrence,
        with_gradients(arguments),
    )


@pytest.mark.parametrize("gated", [False, True], ids=["ungated", "gated"])
@pytest.mark.parametrize(("seqlen", "is_complex"), [(40, False), (40, True), (2050, False)])
def test_the_native_module(device, gated, seqlen, is_complex):
    sizes = {"batch": 1, "dim": 2, "seqlen": seqlen, "dstate": 4, "groups": (2, 1)}
    arguments = scan_inputs(device, **sizes, is_complex=is_complex, optional=OPTIONAL[:3])
    arguments["A"] = arguments["A"] / 20
    arguments["z"] = arguments["z"] if gated else None
    tensors, wide = list(arguments.values())[:8], exactly(with_gradients(arguments))
    wanted, last = scan_recurrence(**wide)

    out, x, *out_z = selective_scan_cuda.fwd(*tensors, True)
    assert x.shape == (1, 2, math.ceil(seqlen / 2048), 8)
    assert_accurate(out_z[0] if gated else out, wanted)
    assert_accurate(out, scan_recurrence(**wide | {"z": None})[0] if gated else wanted)
    assert_accurate(x[:, :, -1, 1::2], last)
    steps = torch.nn.functional.softplus(wide["delta"] + wide["delta_bias"][:, None])
    assert_accurate(x[:, :, -1, ::2], (steps.sum(-1, keepdim=True) * wide["A"]).exp())

    dout, dz = torch.randn_like(out), torch.empty_like(out) if gated else None
    found = selective_scan_cuda.bwd(*tensors, dout, x, out if gated else None, dz, True, gated)
    names = ["u", "delta", "A", "B", "C", "D", "delta_bias", *["z"] * gated]
    expected = torch.autograd.grad(wanted, [wide[name] for name in names], exact(dout))
    for name, ours, theirs in zip(names, found[:8], expected, strict=True):
        assert_accurate(ours, theirs, name, gradient=True)
    if gated:
        assert found[7] is dz
        assert_accurate(found[8], wanted)


BAD_ARGUMENTS = [
    ("u", lambda u: u[0], ValueError),
    ("u", lambda u: u.tolist(), TypeError),
    ("u", lambda u: u.double(), TypeError),
    ("delta", lambda delta: delta[..., 1:], ValueError),
    ("delta", lambda delta: delta.int(), TypeError),
    ("delta", lambda delta: None, TypeError),
    ("A", lambda A: A[0], ValueError),
    ("A", lambda A: A[1:], ValueError),
    ("A", lambda A: A.double(), TypeError),
    ("B", lambda B: B[:, None].expand(-1, 4, -1, -1), ValueError),
    ("B", lambda B: B[0, 0], ValueError),
    ("B", lambda B: B.cfloat(), TypeError),
    ("C", lambda C: C[:, 1:], ValueError),
    ("C", lambda C: C[0], ValueError),
    ("D", lambda D: D[:, None], ValueError),
    ("z", lambda z: z.mT, ValueError),
    ("delta_bias", lambda bias: bias[:1], ValueError),
    ("initial_state", lambda state: state[..., :3], ValueError),
    ("initial_state", lambda state: state.cfloat(), TypeError),
]


@pytest.mark.parametrize(("name", "spoil", "error"), BAD_ARGUMENTS)
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_bad_input_names_the_argument(device, name, spoil, error, training):
    arguments = with_gradients(scan_inputs(device, seqlen=4), training)
    arguments[name] = spoil(arguments[name])
    with pytest.raises(error, match=f"^selective_scan_fn: {name} must .*, got "):
        selective_scan_fn(**arguments)
