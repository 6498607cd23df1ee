import pytest
import torch
from torch.nn import functional as F

from anymamba._ops.skinny_linear import skinny_linear, suits_skinny_linear
from tests.support.accuracy import assert_matches_reference


def reference(x, weight, bias, swiglu):
    out = F.linear(x, weight, bias)
    if not swiglu:
        return out
    value, gate = out.chunk(2, dim=-1)
    return value * F.silu(gate)


def check(device, rows, depth, features, dtype, bias, swiglu):
    arguments = {
        "x": torch.randn(rows, 1, depth).to(device, dtype),
        "weight": (torch.randn(features, depth) / depth**0.5).to(device, dtype),
        "bias": torch.randn(features).to(device, dtype) if bias else None,
        "swiglu": swiglu,
    }
    assert suits_skinny_linear(arguments["x"], arguments["weight"])
    assert_matches_reference(skinny_linear, reference, arguments)


@pytest.mark.tiny
@pytest.mark.parametrize("rows", [1, 2, 3, 4])
@pytest.mark.parametrize("swiglu", [False, True])
def test_matches_float64(device, rows, swiglu):
    dtype = torch.float16 if rows == 3 else torch.bfloat16
    check(device, rows, 72, 22 if swiglu else 13, dtype, rows % 2 == 0, swiglu)


@pytest.mark.parametrize("depth", [8, 776, 4104, 9000])
def test_any_depth_in_whole_pieces(device, depth):
    check(device, 2, depth, 10, torch.bfloat16, True, False)


@pytest.mark.large
@pytest.mark.parametrize(("depth", "features", "swiglu"), [(2048, 2128, True), (4096, 512, False)])
def test_model_sizes(device, depth, features, swiglu):
    check(device, 2, depth, features, torch.bfloat16, False, swiglu)


def test_nan_stays_in_its_row(device):
    x = torch.randn(3, 64).to(device, torch.bfloat16)
    x[2, 5] = torch.nan
    out = skinny_linear(x, torch.randn(9, 64).to(x), None)
    assert (
        out.isnan().all(dim=1).tolist() == out.isnan().any(dim=1).tolist() == [False, False, True]
    )


def test_what_does_not_suit_is_refused(device):
    def new(*shape):
        return torch.zeros(shape, device=device, dtype=torch.bfloat16)

    weight = new(4, 16)
    for x, other in [
        (new(5, 16), weight),
        (new(2, 8), weight),
        (new(2, 12), new(4, 12)),
        (new(17)[1:], weight),
        (new(2, 16), new(16, 4).T),
        (new(2, 16).half(), weight),
        (new(2, 16).float(), weight.float()),
    ]:
        assert not suits_skinny_linear(x, other)
        with pytest.raises((TypeError, ValueError), match=r"linear: (x|weight) must"):
            skinny_linear(x, other, None)
