"""The layers on whole sequences, forward and backward."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from anymamba.models import create_block
from anymamba.modules import Block, GatedMLP, Mamba2
from tests.models.layers import ALL, DIM, build
from tests.support.accuracy import assert_near
from tests.support.layers import assert_trains_like_reference, exact_copy, randomised, reference

# The operators' own tests cover the simulated cards.
pytestmark = pytest.mark.large

KINDS = ["mamba", "mamba2", "simple", "attention-options"]


@pytest.fixture
def x(device):
    return torch.randn(2, 19, DIM).to(device)


@pytest.mark.parametrize("name", ALL)
def test_matches_float64(device, x, name):
    assert_trains_like_reference(build(name, device), x)


@pytest.mark.parametrize("name", [name for name in ALL if "attention" not in name])
def test_unfused_path_matches_float64(device, x, name):
    switch = "use_fast_path" if name in ("mamba", "mamba-options") else "use_mem_eff_path"
    assert_trains_like_reference(build(name, device, **{switch: False}), x)


@pytest.mark.parametrize("activation", [F.silu, F.gelu])
def test_gated_mlp(device, x, activation):
    mlp = GatedMLP(DIM, out_features=5, activation=activation, bias=True, multiple_of=8)
    assert mlp.fc1.weight.shape == (96, DIM)
    assert_trains_like_reference(mlp.to(device), x)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("rms", [False, True])
def test_block(device, x, fused, rms):
    block = randomised(create_block(DIM, 8, rms_norm=rms, fused_add_norm=fused)).to(device)
    assert_trains_like_reference(block, x, lambda x: sum(block(x)))
    residual = torch.randn_like(x)
    assert_near(sum(block(x, residual)), sum(block(x + residual)))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("wide", [False, True])
def test_block_keeps_the_residual_in_the_dtype_asked_for(device, x, fused, wide):
    block = create_block(DIM, 0, fused_add_norm=fused, residual_in_fp32=wide, dtype=torch.bfloat16)
    hidden, residual = block.to(device)(x.bfloat16())
    assert hidden.dtype == torch.bfloat16
    assert residual.dtype == (torch.float32 if wide else torch.bfloat16)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("wrapped", [False, True])
def test_autocast(device, x, name, wrapped):
    layer = build(name, device)
    if wrapped:
        layer.out_proj = LowRank(layer.out_proj)

    def call(x):
        with torch.autocast(device.type, torch.bfloat16):
            out = layer(x)
        assert out.dtype == torch.bfloat16
        return out

    assert_trains_like_reference(layer, x, call, limits=(2e-2, 6e-2))


@pytest.mark.parametrize("name", ["mamba", "mamba-options", "mamba2"])
def test_autocast_around_backward_alone_changes_no_gradient_of_ours(device, x, name):
    layer = build(name, device)
    out = layer(x)
    (expected,) = torch.autograd.grad(out, layer.A_log, x, retain_graph=True)
    with torch.autocast(device.type, torch.bfloat16):
        assert torch.equal(torch.autograd.grad(out, layer.A_log, x)[0], expected)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, x, name, reentrant):
    layer = build(name, device)
    assert_trains_like_reference(layer, x, lambda x: checkpoint(layer, x, use_reentrant=reentrant))


class LowRank(nn.Module):
    """An adapter that shows its base layer's weight, as PEFT's do."""

    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 2, False, base.weight.device)
        self.up = nn.Linear(2, base.out_features, False, base.weight.device)

    weight = property(lambda self: self.base.weight)
    bias = property(lambda self: self.base.bias)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Quantised(nn.Linear):
    """A subclass whose weight is flat bytes, as bitsandbytes' are."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, False)
        self.weight = nn.Parameter((base.weight * 64).to(torch.int8).view(-1, 1), False)
        self.bias = base.bias

    def forward(self, x):
        return F.linear(x, self.weight.view(self.out_features, -1).to(x.dtype) / 64, self.bias)


def hooked(layer):
    layer.register_forward_hook(lambda module, inputs, out: 2 * out)
    return layer


@pytest.mark.parametrize("wrap", [LowRank, Quantised, hooked])
@pytest.mark.parametrize(
    ("name", "projection"),
    [(name, f"{side}_proj") for name in KINDS for side in ("in", "out")]
    + [("mamba", "x_proj"), ("mamba", "dt_proj")],
)
def test_wrapped_projections_are_called(device, x, name, projection, wrap):
    layer = build(name, device)
    setattr(layer, projection, wrap(getattr(layer, projection)))
    assert_trains_like_reference(layer, x)


def test_a_wrapped_convolution_is_refused(device, x):
    layer = build("mamba", device)
    layer.conv1d = nn.Sequential(layer.conv1d)
    with pytest.raises(TypeError, match=r"conv1d must be an nn\.Conv1d"):
        layer(x)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("given", ["seq_idx", "cu_seqlens"])
def test_packed_sequences_equal_separate_runs_in_true_float32(device, fused, given):
    layer = randomised(Mamba2(256, use_mem_eff_path=fused)).to(device)
    lengths = torch.tensor([50, 64, 202, 92, 123])
    x = torch.randn(1, int(lengths.sum()), 256).to(device)
    packing = {
        "seq_idx": torch.repeat_interleave(lengths)[None],
        "cu_seqlens": F.pad(lengths.cumsum(0), (1, 0)),
    }
    with torch.no_grad():
        packed = layer(x, **{given: packing[given].to(device, torch.int32)})
        assert_near(packed, torch.cat([layer(part) for part in x.split(lengths.tolist(), 1)], 1))


def test_flattened_tokens(device, x):
    layer = build("mamba2", device)
    assert_near(layer(x.flatten(0, 1), seqlen=x.shape[1]), layer(x).flatten(0, 1))


@pytest.mark.parametrize("name", ["mamba", "mamba2", "attention"])
def test_vmap(device, x, name):
    layer = build(name, device)
    expected = reference(exact_copy(layer), x.cpu().double())
    assert_near(torch.vmap(layer)(x[:, None])[:, 0], expected)


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("shape", [(0, 3, DIM), (2, 0, DIM)])
def test_empty_input(device, name, shape):
    assert build(name, device)(torch.zeros(shape, device=device)).shape == shape


@pytest.mark.gpu
def test_a_first_call_beyond_32_bit_offsets(device):
    if torch.cuda.mem_get_info(device)[0] < 40 * 2**30:
        pytest.skip("needs 40 GiB of free memory")
    layer = Mamba2(384, expand=4, d_state=256, device=device, dtype=torch.bfloat16)
    x = torch.randn(27, 32768, 384, device=device, dtype=torch.bfloat16)
    with torch.no_grad():
        last = layer(x)[-1:].clone()
        assert_near(last, layer(x[-1:]), limit=1e-2)
    torch.cuda.empty_cache()


def test_a_result_does_not_depend_on_earlier_calls(device):
    layer, x = Mamba2(384, expand=4, d_state=256).to(device), torch.randn(3, 130, 384).to(device)
    with torch.no_grad():
        first = layer(x)
        layer(torch.full_like(x[:1, :7], torch.nan))
        assert torch.equal(layer(x), first)


def test_a_fused_block_refuses_other_norms():
    with pytest.raises(TypeError, match="norm_cls must build"):
        Block(DIM, nn.Identity, nn.Identity, nn.BatchNorm1d, fused_add_norm=True)
