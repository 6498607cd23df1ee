"""``causal_conv1d_update``: outputs against float64, and states bit for bit."""

import pytest
import torch

from anymamba import _core, causal_conv1d_fn, causal_conv1d_update
from anymamba._reference.conv import causal_conv1d_update_ref
from tests.support.accuracy import assert_accurate
from tests.support.conv import CHANNEL_LAST, LAYOUTS, TIME_LAST, filters
from tests.support.tensors import DTYPES, exact, far_apart, laid_out

layouts = pytest.mark.parametrize("order", LAYOUTS, ids=["time-last", "channel-last"])


def case(device, shape, width, state_len, order=TIME_LAST, dtype=torch.bfloat16, slots=None):
    batch, dim = shape[:2]
    state = torch.randn(slots or batch, dim, state_len).to(device, dtype)
    x = torch.randn(shape).to(device, dtype)
    return {"x": x, "conv_state": laid_out(state, order), **filters(device, dim, width)}


def check(arguments):
    wide = {name: exact(value) for name, value in arguments.items()}
    out, state = causal_conv1d_update(**arguments), arguments["conv_state"]
    assert out.dtype == arguments["x"].dtype
    assert_accurate(out, causal_conv1d_update_ref(**wide))
    assert torch.equal(state.cpu(), wide["conv_state"].to(state.dtype))


@pytest.mark.tiny
@layouts
@pytest.mark.parametrize(
    ("width", "state_len"), [(4, 4), (4, 3), (3, 3), (3, 2), (1, 0), (4, 8), (7, 6), (9, 9)]
)
def test_one_token(device, order, width, state_len):
    check(case(device, (2, 8), width, state_len, order))


@layouts
@pytest.mark.parametrize("ring", [False, True])
@pytest.mark.parametrize("seqlen", [0, 1, 5, 11])
@pytest.mark.parametrize(("width", "state_len"), [(1, 2), (2, 1), (4, 8), (8, 7), (64, 66)])
def test_several_tokens(device, order, ring, seqlen, width, state_len):
    arguments = case(device, (3, 5, seqlen), width, state_len, order, torch.float32)
    positions = torch.tensor([0, 2**31 - 1, -3], dtype=torch.int32, device=device)
    check(arguments | {"cache_seqlens": positions.long() if ring else None})


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 132), (2, 4, 8), (2, 4, 249)])
def test_dtypes_are_independent(device, order, dtype, shape):
    arguments = case(device, shape, 4, 4, order, dtype)
    others = [other for other in DTYPES if other != dtype]
    check(arguments | {"x": arguments["x"].to(others[0])} | filters(device, shape[1], 4, others[1]))


@layouts
@pytest.mark.parametrize("name", ["x", "conv_state", "weight", "bias"])
def test_unaligned_views(device, order, name):
    arguments = case(device, (3, 8), 4, 4, order)
    stored = order if name == "conv_state" else None
    check(arguments | {name: laid_out(arguments[name], stored, offset=1)})


@layouts
@pytest.mark.parametrize("absent", ["bias", "activation"])
def test_optional_arguments(device, order, absent):
    check(case(device, (2, 8), 4, 4, order) | {absent: None})


@layouts
@pytest.mark.parametrize("shape", [(5, 8), (5, 7, 2)])
def test_indices_outside_the_pool_are_padding(device, order, shape):
    arguments = case(device, shape, 4, 4, order, slots=4)
    wide = {name: exact(value) for name, value in arguments.items()}
    indices = torch.tensor([2, -1, 0, 4, 2**32 + 1], device=device)
    out = causal_conv1d_update(**arguments, conv_state_indices=indices)

    pool, used = wide["conv_state"], wide["conv_state"][[2, 0]]
    expected = causal_conv1d_update_ref(**wide | {"x": wide["x"][[0, 2]], "conv_state": used})
    pool[[2, 0]] = used
    assert_accurate(out[[0, 2]], expected)
    assert not out[[1, 3, 4]].any()
    assert torch.equal(exact(arguments["conv_state"]), pool)


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x[:1], lambda x: x[:, 4:], lambda x: x.mT, lambda x: x[:, ::2]],
    ids=["dense", "one row", "slice", "transposed", "strided"],
)
def test_a_plain_call_is_one_native_call_with_torchs_own_layout(device, view, monkeypatch):
    x = view(torch.randn(12, 12).to(device, torch.float16))
    arguments = case(device, x.shape, 4, 4) | {"x": x}
    monkeypatch.delattr(_core, "run")
    check(arguments)
    with torch.inference_mode():
        out = causal_conv1d_update(**arguments)
    assert (out.stride(), out.device) == (torch.empty_like(x).stride(), x.device)
    assert out.is_inference()


def test_steps_equal_one_pass(device):
    x, options = torch.randn(2, 8, 6).to(device), filters(device, 8, 4)
    state = x.new_zeros(2, 8, 4)
    steps = [causal_conv1d_update(token.contiguous(), state, **options) for token in x.unbind(2)]
    assert_accurate(torch.stack(steps, 2), causal_conv1d_fn(x, **options))


@pytest.mark.parametrize("name", ["x", "weight", "bias"])
def test_backward_raises(device, name):
    arguments = case(device, (2, 8), 4, 4)
    arguments[name].requires_grad_()
    with pytest.raises(RuntimeError, match="causal_conv1d_update has no gradient"):
        causal_conv1d_update(**arguments).sum().backward()


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, 8), (1, 8, 2)])
def test_the_last_slot_of_a_pool_beyond_32_bits(device, shape):
    arguments = case(device, shape, 4, 4, slots=3)
    pool = far_apart(arguments.pop("conv_state"), 0)
    alone = pool[2:].clone()
    last = torch.tensor([2], dtype=torch.int32, device=device)
    out = causal_conv1d_update(conv_state=pool, conv_state_indices=last, **arguments)
    assert torch.equal(out, causal_conv1d_update(conv_state=alone, **arguments))
    assert torch.equal(pool[2:], alone)


@pytest.mark.large
@layouts
def test_a_large_batch(device, order):
    check(case(device, (70, 4352), 4, 4, order))


@pytest.mark.gpu
def test_replays_from_a_graph(device):
    arguments = case(device, (3, 64), 4, 4, CHANNEL_LAST)
    wide = {name: exact(value) for name, value in arguments.items()}
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = causal_conv1d_update(**arguments)
    for _ in range(5):
        wide["x"] = exact(arguments["x"].normal_())
        graph.replay()
        assert_accurate(out, causal_conv1d_update_ref(**wide))
