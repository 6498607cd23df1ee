"""``causal_conv1d_fn`` and its gradients against float64."""

import pytest
import torch
import torch.nn.functional as F

from anymamba import causal_conv1d_fn, causal_conv1d_varlen_states
from anymamba._reference.conv import causal_conv1d_ref, causal_conv1d_varlen_states_ref
from tests.support.accuracy import assert_accurate, assert_matches_reference
from tests.support.conv import CHANNEL_LAST, LAYOUTS, TIME_LAST, inputs, offsets, packed_reference
from tests.support.tensors import DTYPES, exact, far_apart, laid_out

layouts = pytest.mark.parametrize("order", LAYOUTS, ids=["time-last", "channel-last"])


def check(arguments):
    """The output's gradient arrives in the output's own layout, as it does in a model."""

    def convolve(**arguments):
        results = causal_conv1d_fn(**arguments)
        out = results[0] if isinstance(results, tuple) else results
        like = out.detach()  # a hook that held `out` would keep the inputs alive for ever
        out.register_hook(lambda dout: torch.empty_like(like).copy_(dout))
        return results

    reference = packed_reference if "cu_seqlens" in arguments else causal_conv1d_ref
    return assert_matches_reference(convolve, reference, arguments)


def test_the_reference_is_torchs_padded_convolution():
    x, weight, bias = (torch.randn(s, dtype=torch.float64) for s in [(2, 3, 9), (3, 4), (3,)])
    expected = F.silu(F.conv1d(F.pad(x, (3, 0)), weight[:, None], bias, groups=3))
    torch.testing.assert_close(causal_conv1d_ref(x, weight, bias, activation="silu"), expected)


def test_the_reference_restarts_where_the_id_changes():
    arguments = {name: exact(value) for name, value in inputs("cpu", (1, 3, 9)).items()}
    seq_idx = torch.tensor([[4, 4, 4, 7, 4, 4, 4, -1, -1]])
    torch.testing.assert_close(
        causal_conv1d_ref(seq_idx=seq_idx, **arguments),
        packed_reference(cu_seqlens=offsets("cpu", [3, 1, 3]), **arguments),
    )


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("order", "dim", "width", "dtype"),
    [
        (TIME_LAST, 2, 4, torch.bfloat16),
        (TIME_LAST, 2, 4, torch.float32),
        (TIME_LAST, 2, 3, torch.float16),
        (TIME_LAST, 2, 3, torch.float32),
        (TIME_LAST, 2, 2, torch.bfloat16),
        (TIME_LAST, 2, 2, torch.float32),
        (TIME_LAST, 2, 7, torch.float16),
        (CHANNEL_LAST, 8, 4, torch.bfloat16),
        (CHANNEL_LAST, 8, 3, torch.float32),
        (CHANNEL_LAST, 6, 4, torch.float16),
        (CHANNEL_LAST, 6, 8, torch.bfloat16),
        (CHANNEL_LAST, 5, 2, torch.float32),
        (CHANNEL_LAST, 2, 9, torch.float32),
    ],
)
def test_each_kernel(device, order, dim, width, dtype):
    arguments = inputs(device, (1, dim, 19), width, dtype, order)
    check(arguments | {"weight": arguments["weight"].detach().to(dtype).requires_grad_()})


@pytest.mark.tiny
@layouts
def test_packed_rows_with_states(device, order):
    seq_idx = torch.tensor([[0] * 2 + [1] * 12 + [-1] * 2], dtype=torch.int32, device=device)
    arguments = inputs(device, (1, 4, 16), 4, torch.bfloat16, order, states=1)
    check(arguments | {"seq_idx": seq_idx})


@layouts
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7, 8, 13, 64])
def test_widths(device, order, width):
    check(inputs(device, (2, 4, 70), width, order=order, states=2))


@layouts
@pytest.mark.parametrize("seqlen", [1, 2, 3, 8, 49, 197, 600])
@pytest.mark.parametrize("states", [0, 3])
def test_lengths(device, order, seqlen, states):
    check(inputs(device, (3, 4, seqlen), dtype=torch.bfloat16, order=order, states=states))


@pytest.mark.parametrize(
    ("shape", "order"), [((3, 40, 700), TIME_LAST), ((2, 256, 300), CHANNEL_LAST)]
)
def test_threads_that_take_many_tokens(device, shape, order):
    check(inputs(device, shape, order=order))


@pytest.mark.parametrize("shape", [(1, 37, 30), (3, 11, 131), (1, 5, 1000)], ids=str)
@pytest.mark.parametrize("width", [2, 3, 4])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_channels_that_share_a_block(device, shape, width, dtype):
    check(inputs(device, shape, width, dtype, TIME_LAST))


@pytest.mark.parametrize("dim", [1, 5, 12, 130, 520])
def test_any_number_of_channels(device, dim):
    check(inputs(device, (2, dim, 17), order=CHANNEL_LAST))


@pytest.mark.parametrize("order", [*LAYOUTS, (1, 0, 2), (2, 1, 0)])
@pytest.mark.parametrize(("offset", "pad"), [(0, 2), (1, 0), (8, 8)])
def test_slices_of_a_wider_tensor(device, order, offset, pad):
    check(inputs(device, (3, 8, 40), dtype=torch.float16, order=order, offset=offset, pad=pad))


@layouts
def test_any_strides_of_the_output_gradient(device, order):
    arguments = inputs(device, (2, 8, 24), order=order)
    x, out = arguments["x"], causal_conv1d_fn(**arguments)
    dout = torch.randn(2, 1, 1).to(device).expand_as(x)
    wide = {name: exact(value) for name, value in arguments.items()}
    (expected,) = torch.autograd.grad(causal_conv1d_ref(**wide), wide["x"], exact(dout))
    for layout in [dout, *(laid_out(dout, other, pad=2, offset=1) for other in LAYOUTS)]:
        (dx,) = torch.autograd.grad(out, x, layout, retain_graph=True)
        assert_accurate(dx, expected, gradient=True)


@layouts
def test_the_result_keeps_the_order_of_axes(device, order):
    out, final = causal_conv1d_fn(**inputs(device, (2, 6, 5), order=order, states=2, pad=3))
    assert out.permute(order).is_contiguous()
    assert final.permute(CHANNEL_LAST).is_contiguous()


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_are_independent(device, order, dtype):
    arguments = inputs(device, (2, 8, 9), dtype=dtype, order=order, states=2)
    others = [other for other in DTYPES if other != dtype]
    for name, other in zip(["weight", "bias"], others, strict=True):
        arguments[name] = arguments[name].detach().to(other).requires_grad_()
    initial = arguments["initial_states"].detach().to(others[0]).requires_grad_()
    check(arguments | {"initial_states": initial})


@layouts
@pytest.mark.parametrize("width", [1, 2, 3, 4, 5, 7])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_sixteen_bit_filters_of_any_width(device, order, width, dtype):
    arguments = inputs(device, (2, 8, 19), width, dtype, order)
    check(arguments | {"weight": arguments["weight"].detach().bfloat16().requires_grad_()})


@layouts
@pytest.mark.parametrize("absent", ["bias", "activation"])
def test_optional_arguments(device, order, absent):
    check(inputs(device, (2, 8, 16), order=order) | {absent: None})


@layouts
@pytest.mark.parametrize("width", [4, 6, 10])
@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_seq_idx_with_states_and_padding(device, order, width, index_dtype):
    rows = [
        [3] * 2 + [5] * 20 + [3] + [5] + [-1] * 2 + [6] * 11,
        [-1] * 9 + [0] * 26 + [1] * 2,
        [2] * 12 + [-1] * 20 + [-2] * 5,
        [-1] * 37,
        [0] * 37,
    ]
    seq_idx = torch.tensor(rows, dtype=index_dtype, device=device)
    arguments = inputs(device, (5, 4, 37), width, order=order, states=5)
    padding = (seq_idx < 0)[:, None].expand(5, 4, 37)
    arguments["x"].detach().masked_fill_(padding, torch.nan)
    out, _ = check(arguments | {"seq_idx": seq_idx})
    assert not out[padding].any()


@layouts
@pytest.mark.parametrize("width", [4, 6, 10])
def test_cu_seqlens_with_states_and_padding(device, order, width):
    lengths = [0, 1, 2, 0, 0, 33, 3, 40, 1, 9, 0]
    arguments = inputs(device, (3, 4, 40), width, order=order, states=len(lengths))
    check(arguments | {"cu_seqlens": offsets(device, lengths, start=1)})


@layouts
def test_offsets_out_of_range_stay_in_bounds(device, order):
    arguments = inputs(device, (2, 4, 10), order=order, states=5)
    cu_seqlens = torch.tensor([-7, 4, 2**40, 3, -(2**62), 15], device=device)
    out, final = causal_conv1d_fn(**arguments, cu_seqlens=cu_seqlens)
    leaves = [arguments[name] for name in ("x", "weight", "initial_states")]
    gradients = torch.autograd.grad(out.sum() + final.sum(), leaves)
    assert all(result.isfinite().all() for result in (out, final, *gradients))


@layouts
@pytest.mark.parametrize("width", [3, 6])
def test_nan_reaches_only_the_outputs_that_use_it(device, order, width):
    arguments = inputs(device, (2, 4, 24), width, order=order)
    x = arguments["x"]
    x.detach()[0, 1, [5, 15, 23]] = torch.nan
    out = causal_conv1d_fn(**arguments, cu_seqlens=offsets(device, [16, 8, 24]))
    expected = torch.zeros_like(out, dtype=torch.bool)
    expected[0, 1, [*range(5, 5 + width), 15, 23]] = True
    assert torch.equal(out.isnan(), expected)
    (dx,) = torch.autograd.grad(out.sum(), x)
    assert dx[1].isfinite().all() and dx[0, 0].isfinite().all()
    assert dx[0, 1, 16 : 24 - width].isfinite().all()


@layouts
def test_one_buffer_carries_the_state_between_calls(device, order):
    arguments = inputs(device, (2, 4, 30), order=order)
    x = arguments.pop("x")
    state = x.new_zeros(2, 4, 3)
    states = {"initial_states": state, "return_final_states": True, "final_states_out": state}
    with torch.no_grad():
        parts = [causal_conv1d_fn(p, **arguments, **states)[0] for p in x.split([1, 1, 20, 8], 2)]
        assert_accurate(torch.cat(parts, 2), causal_conv1d_fn(x, **arguments))
    assert torch.equal(state, x[..., -3:])


@layouts
@pytest.mark.parametrize("seqlen", [1, 30])
def test_wider_final_states_hold_more_inputs(device, order, seqlen):
    def wider(function):
        return lambda x, **rest: function(x, final_states_out=x.new_empty(2, 4, 13), **rest)

    arguments = inputs(device, (2, 4, seqlen), order=order, states=2)
    assert_matches_reference(wider(causal_conv1d_fn), wider(causal_conv1d_ref), arguments)


@pytest.mark.parametrize("shape", [(0, 4, 5), (2, 0, 5), (2, 4, 0)])
def test_empty_inputs(device, shape):
    check(inputs(device, shape, states=shape[0]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_len", [0, 3, 11])
def test_varlen_states(device, dtype, state_len):
    x = laid_out(torch.randn(30, 6).to(device, dtype), pad=3)
    cu_seqlens = offsets(device, [2, 0, 15, 3, 1], dtype=torch.int64)
    states = causal_conv1d_varlen_states(x, cu_seqlens, state_len)
    assert torch.equal(states, causal_conv1d_varlen_states_ref(x, cu_seqlens, state_len))
    assert states.transpose(1, 2).is_contiguous()


@pytest.mark.large
@layouts
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(device, order, axis):
    arguments = inputs(device, (2, 8, 24), dtype=torch.bfloat16, order=order)
    x = far_apart(arguments["x"].detach().permute(order), order.index(axis)).permute(order)
    check(arguments | {"x": x.requires_grad_()})


@pytest.mark.large
@pytest.mark.parametrize(
    ("shape", "order"),
    [
        ((1, 80000, 4), TIME_LAST),
        ((70000, 4, 2), CHANNEL_LAST),
        ((1, 2, 70001), TIME_LAST),
        ((2, 768, 1024), TIME_LAST),
        ((100, 384, 64), CHANNEL_LAST),
    ],
)
def test_large_shapes(device, shape, order):
    check(inputs(device, shape, dtype=torch.bfloat16, order=order, pad=130))


@pytest.mark.large
@layouts
@pytest.mark.parametrize("packing", ["seq_idx", "cu_seqlens"])
def test_weight_gradients_of_long_packed_rows(device, order, packing):
    lengths = [1024, 3075, 1, 4098]
    ids = torch.arange(4).repeat_interleave(torch.tensor(lengths)).view(2, 4099)
    bounds = ids.to(device, torch.int32) if packing == "seq_idx" else offsets(device, lengths)
    check(inputs(device, (2, 64, 4099), dtype=torch.bfloat16, order=order) | {packing: bounds})


@pytest.mark.large
@layouts
def test_gradients_repeat_bit_for_bit(device, order):
    arguments = inputs(device, (4, 64, 1000), order=order)
    leaves = [arguments[name] for name in ("x", "weight", "bias")]
    dout, before, runs = torch.randn_like(arguments["x"]), torch.get_num_threads(), []
    try:
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            runs.append(torch.autograd.grad(causal_conv1d_fn(**arguments), leaves, dout))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(a, b) for run in runs for a, b in zip(run, runs[0], strict=True))
