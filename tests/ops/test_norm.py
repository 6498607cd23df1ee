"""The residual and gated norms against float64, gradients included."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from anymamba import layer_norm_fn, layernorm_fn, rms_norm_fn, rmsnorm_fn
from anymamba._ops.gated_norm import gated_norm_backward
from anymamba._ops.norm import layer_norm_linear_fn
from anymamba._ops.norm_low_level import _layer_norm_fwd
from anymamba._reference.norm import gated_norm_ref, layer_norm_ref, rms_norm_ref
from anymamba.modules.norm import GatedLayerNorm, GatedRMSNorm, RMSNorm
from tests.support.accuracy import assert_accurate, assert_matches_reference
from tests.support.tensors import DTYPES, exact, far_apart, laid_out

F32, F16, BF16 = DTYPES
RESIDUAL_NORMS = [(layer_norm_fn, layer_norm_ref), (rms_norm_fn, rms_norm_ref)]


def inputs(device, shape, dtype=F32, weight_dtype=F32, bias=True, **others):
    """``others`` maps more activations to their dtypes."""

    def leaf(shape, dtype):
        return (torch.randn(shape) + 0.5).to(device, dtype).requires_grad_()

    return {
        "x": leaf(shape, dtype),
        "weight": leaf(shape[-1], weight_dtype),
        "bias": leaf(shape[-1], weight_dtype) if bias else None,
    } | {name: leaf(shape, its_dtype) for name, its_dtype in others.items()}


def check_gated(arguments, **options):
    return assert_matches_reference(layernorm_fn, gated_norm_ref, arguments | options)[0]


@pytest.mark.tiny
@pytest.mark.parametrize(
    ("dim", "dtype"), [(72, BF16), (4104, F16), (36, F32), (4100, F32), (8196, F32), (37, BF16)]
)
def test_widths(device, dim, dtype):
    check_gated(inputs(device, (2, dim), dtype, z=dtype), norm_before_gate=False)


@pytest.mark.parametrize("is_rms_norm", [False, True])
@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize(
    ("shape", "group_size", "dtype", "weight_dtype"),
    [
        ((3, 7, 96), 24, BF16, F32),
        ((5, 1040), 520, F16, F16),
        ((70, 15), 5, F32, F32),
        ((2, 2, 3, 300), None, F32, BF16),
        ((2100,), None, F32, F32),
    ],
)
def test_gated(device, is_rms_norm, before, shape, group_size, dtype, weight_dtype):
    arguments = inputs(device, shape, dtype, weight_dtype, not is_rms_norm, z=dtype)
    check_gated(arguments, group_size=group_size, norm_before_gate=before, is_rms_norm=is_rms_norm)


def test_without_a_gate(device):
    check_gated(inputs(device, (4, 64)), group_size=16)


def test_the_reference_is_torchs_norm():
    x, weight, bias = map(exact, inputs("cpu", (3, 12)).values())
    torch.testing.assert_close(
        layer_norm_ref(x, weight, bias), F.layer_norm(x, (12,), weight, bias, 1e-6)
    )
    torch.testing.assert_close(
        gated_norm_ref(x, weight, bias, group_size=4), F.group_norm(x, 3, weight, bias, 1e-6)
    )
    torch.testing.assert_close(rms_norm_ref(x, weight, None), F.rms_norm(x, (12,), weight, 1e-6))


@pytest.mark.large
def test_many_rows_and_repeatable_gradients(device):
    arguments = inputs(device, (3001, 1024), BF16, z=BF16)
    check_gated(arguments)
    dout = torch.randn_like(arguments["x"])
    leaves = list(arguments.values())
    first, second = (torch.autograd.grad(layernorm_fn(**arguments), leaves, dout) for _ in "12")
    assert all(map(torch.equal, first, second))


def test_a_team_takes_several_rows(device):
    check_gated(inputs(device, (75, 1024), BF16, z=BF16), is_rms_norm=True)


@pytest.mark.parametrize(("function", "reference"), RESIDUAL_NORMS)
@pytest.mark.parametrize("prenorm", [False, True])
@pytest.mark.parametrize(
    ("dtype", "residual"), [(BF16, F32), (BF16, BF16), (F32, F32), (F32, BF16), (F16, None)]
)
def test_residual(device, function, reference, prenorm, dtype, residual):
    others = {} if residual is None else {"residual": residual}
    # Backward reads the sum as it was returned. In bfloat16 that puts dweight 2.8e-3 off, give or
    # take 1e-4 over a few hundred features, so only a wider row measures it against the limit.
    dim = 4104 if dtype == residual == BF16 else 328
    arguments = inputs(device, (3, 5, dim), dtype, dtype, **others) | {"prenorm": prenorm}
    results = assert_matches_reference(function, reference, arguments)
    assert [r.dtype for r in results] == [dtype, residual or dtype][: 1 + prenorm]


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(("residual", "expected"), [({}, F32), ({"residual": BF16}, BF16)])
def test_residual_in_fp32_yields_to_a_given_residual(device, gradient, residual, expected):
    arguments = inputs(device, (2, 16), BF16, **residual)
    with torch.set_grad_enabled(gradient):
        y, total = rms_norm_fn(**arguments, prenorm=True, residual_in_fp32=True)
    assert (y.dtype, total.dtype) == (BF16, expected)
    assert_accurate(total, exact(arguments["x"]) + exact(arguments.get("residual", 0)))


def test_a_gradient_on_the_sum_alone(device):
    arguments = inputs(device, (2, 16), residual=F32)
    rms_norm_fn(**arguments, prenorm=True)[1].sum().backward()
    assert (arguments["x"].grad == 1).all() and not arguments["weight"].grad.any()


@pytest.mark.parametrize(("function", "reference"), RESIDUAL_NORMS)
def test_a_parallel_block(device, function, reference):
    arguments = inputs(device, (2, 3, 40), x1=F32, residual=F32)
    _, arguments["weight1"], arguments["bias1"] = inputs(device, (40,)).values()
    assert len(assert_matches_reference(function, reference, arguments | {"prenorm": True})) == 3


@pytest.mark.parametrize("second", ["rowscale", "x1"])
def test_dropout_differentiates_with_the_forward_mask(device, second):
    arguments = inputs(device, (40, 64), residual=F32) | {"dropout_p": 0.25, "prenorm": True}
    arguments[second] = torch.randn((40,) if second == "rowscale" else (40, 64)).to(device)
    masks = []

    def ours(**arguments):
        y, total, *kept = layer_norm_fn(**arguments, return_dropout_mask=True)
        masks.extend(map(exact, kept))
        return y, total

    def reference(**arguments):
        return layer_norm_ref(**arguments, dropout_mask=masks[0], dropout_mask1=masks[1])

    assert_matches_reference(ours, reference, arguments)
    assert abs(masks[0].double().mean() - 0.75) < 0.05
    assert masks[1] is None if second == "rowscale" else not torch.equal(*masks)


def test_a_large_mean_costs_no_accuracy(device):
    arguments = inputs(device, (3, 256))
    arguments["x"].detach().add_(50)
    check_gated(arguments)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (2, 0, 1)])
@pytest.mark.parametrize("offset", [0, 3])
def test_any_strides(device, order, offset):
    arguments = inputs(device, (3, 4, 48), BF16, z=BF16)
    for name in ("x", "z"):
        arguments[name] = laid_out(arguments[name].detach(), order, 8, offset).requires_grad_()
    check_gated(arguments, group_size=16)


@pytest.mark.large
def test_rows_that_span_over_four_billion_elements(device):
    arguments = inputs(device, (3, 64), BF16, z=BF16)
    check_gated(arguments | {"x": far_apart(arguments["x"].detach(), 0).requires_grad_()})


@pytest.mark.parametrize("before", [False, True])
def test_backward_fills_a_slice_and_recomputes_the_result(device, before):
    x, weight, bias, z = (t.detach() for t in inputs(device, (2, 3, 32), z=F32).values())
    options, dout = (1e-5, 16, before, True), torch.randn_like(x)
    wide, out = torch.zeros(2, 3, 72, device=device), torch.empty_like(x)
    gated_norm_backward("test", dout, x, weight, bias, z, *options, wide[..., 8:40], out)
    expected = layernorm_fn(x, weight, bias, z.requires_grad_(), *options)
    torch.testing.assert_close(out, expected)
    assert torch.equal(wide, F.pad(torch.autograd.grad(expected, z, dout)[0], (8, 32)))


@pytest.mark.parametrize("dim", [24, 21])
def test_nan_stays_in_its_group(device, dim):
    arguments = inputs(device, (5, 2 * dim), z=F32)
    arguments["x"].detach()[2, dim - 1] = torch.nan
    out = layernorm_fn(**arguments, group_size=dim)
    (dx,) = torch.autograd.grad(out.sum(), arguments["x"])
    for result in (out, dx):
        assert result[2, :dim].isnan().all() and result.isnan().sum() == dim


@pytest.mark.parametrize("shape", [(0, 8), (2, 0, 8), (3, 0), (2, 0, 2, 8)])
def test_empty(device, shape):
    arguments = inputs(device, shape, residual=F32)
    out = layer_norm_fn(**arguments)
    out.sum().backward()
    assert out.shape == shape and not arguments["weight"].grad.any()


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize(
    ("function", "name", "value", "error"),
    [
        (rmsnorm_fn, "x", [1.0], TypeError),
        (rmsnorm_fn, "x", torch.ones(()), ValueError),
        (rmsnorm_fn, "x", torch.ones(2, 8).double(), TypeError),
        (rmsnorm_fn, "weight", torch.ones(7), ValueError),
        (rmsnorm_fn, "weight", None, TypeError),
        (rmsnorm_fn, "bias", torch.ones(8).long(), TypeError),
        (rmsnorm_fn, "z", torch.ones(8), ValueError),
        (rmsnorm_fn, "group_size", 3, ValueError),
        (rmsnorm_fn, "group_size", 0, ValueError),
        (rmsnorm_fn, "eps", -1.0, ValueError),
        (rms_norm_fn, "eps", None, TypeError),
        (rms_norm_fn, "residual", torch.ones(1, 8), ValueError),
        (rms_norm_fn, "residual", 1.0, TypeError),
        (rms_norm_fn, "x1", torch.ones(8), ValueError),
        (rms_norm_fn, "rowscale", torch.ones(2, 1), ValueError),
        (rms_norm_fn, "dropout_p", 1.0, ValueError),
    ],
)
def test_bad_input_is_named(device, gradient, function, name, value, error):
    value = value.to(device) if torch.is_tensor(value) else value
    message = f"^{function.__name__}: {name} must .*, got "
    with torch.set_grad_enabled(gradient), pytest.raises(error, match=message):
        function(**inputs(device, (2, 8)) | {name: value})


@pytest.mark.parametrize(
    ("function", "other"), [(layernorm_fn, "z"), (rms_norm_fn, "residual"), (layer_norm_fn, "x1")]
)
def test_numpy(function, other):
    tensors = {k: v.detach() for k, v in inputs("cpu", (2, 2, 3, 10), F16, **{other: F32}).items()}
    out = function(**{name: tensor.numpy() for name, tensor in tensors.items()})
    assert out.dtype == np.float16 and np.array_equal(out, function(**tensors).numpy())


def test_a_norm_then_a_linear_map(device):
    x, weight, bias, residual = inputs(device, (3, 16), residual=F32).values()
    linear = torch.nn.Linear(16, 5, device=device)
    out, total = layer_norm_linear_fn(x, weight, bias, *linear.parameters(), residual, prenorm=True)
    torch.testing.assert_close(out, linear(layer_norm_fn(x, weight, bias, residual)))
    assert torch.equal(total, x + residual)


def test_the_private_forward_that_transformers_imports(device):
    x, weight, _ = inputs(device, (3, 16)).values()
    y, *_ = _layer_norm_fwd(x, weight, None, 1e-5, is_rms_norm=True)
    assert torch.equal(y, rms_norm_fn(x, weight, None, eps=1e-5))


@pytest.mark.parametrize(
    ("module", "keys", "reference"),
    [
        (RMSNorm, ["weight"], lambda x, z, *w: rms_norm_ref(x, *w, z, eps=1e-5)),
        (
            functools.partial(GatedRMSNorm, group_size=4, norm_before_gate=False),
            ["weight"],
            lambda x, z, *w: gated_norm_ref(x, *w, z, 1e-5, 4, False, True),
        ),
        (GatedLayerNorm, ["weight", "bias"], lambda x, z, *w: gated_norm_ref(x, *w, z, 1e-5)),
    ],
)
def test_modules(device, module, keys, reference):
    norm, (x, z) = module(8, device=device), torch.randn(2, 3, 8).to(device)
    assert list(norm.state_dict()) == keys and (norm.weight == 1).all()
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)
    assert_accurate(norm(x, z), reference(*map(exact, (x, z, norm.weight, norm.bias))))


def test_a_module_drops_only_in_training(device):
    norm, x = RMSNorm(64, dropout_p=0.5, device=device), torch.ones(2, 64, device=device)
    assert not norm(x).all() and norm.eval()(x).all()


@pytest.mark.gpu
def test_a_graph_replays_both_norms(device):
    x, weight, bias, z = (t.detach() for t in inputs(device, (2, 512), BF16, z=BF16).values())

    def both():
        return layer_norm_fn(rmsnorm_fn(x, weight, None, z), weight, bias, z)

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = both()
    x.normal_()
    graph.replay()
    assert torch.equal(out, both())
