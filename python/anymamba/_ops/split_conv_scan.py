"""A Mamba-2 mixer after its input projection: conv, chunk scan, gated norm, output projection."""

import math
from typing import Any, NamedTuple

import numpy as np

from anymamba._arrays import (
    Array,
    empty,
    expect_beside,
    expect_shape,
    product_dtype,
    shape_of,
    wants_gradient,
)
from anymamba._native import launch, renaming
from anymamba._ops.conv import conv_forward
from anymamba._ops.gated_norm import gated_norm_forward
from anymamba._ops.ssd import Options, checked_limits, features_adjacent

NAME = "mamba_split_conv1d_scan_combined"
_CONV_NAMES = {"x": "zxbcdt", "weight": "conv1d_weight", "bias": "conv1d_bias"}
_NORM_NAMES = {"weight": "rmsnorm_weight", "eps": "rmsnorm_eps"}


class Mixer(NamedTuple):
    """The sizes and options of one call. Its methods cut tensors into views, never copies."""

    nheads: int
    headdim: int
    ngroups: int
    dstate: int
    mlp_dim: int
    silu: bool
    scan_options: Options
    eps: float
    norm_before_gate: bool

    def split_input(self, zxbcdt: Array) -> tuple[Array, Array, Array]:
        """z, xBC as the conv takes it, and dt."""
        z = 2 * self.mlp_dim
        x = z + self.nheads * self.headdim
        dt = zxbcdt.shape[2] - self.nheads
        return zxbcdt[..., z:x], zxbcdt[..., x:dt].swapaxes(1, 2), zxbcdt[..., dt:]

    def split_convolved(self, xBC: Array) -> tuple[Array, Array, Array]:
        """x, B and C from ``(batch, seqlen, channels)``."""
        b = self.nheads * self.headdim
        c = b + self.ngroups * self.dstate
        grouped = (*xBC.shape[:2], self.ngroups, self.dstate)
        return (
            self.heads(xBC[..., :b]),
            xBC[..., b:c].reshape(grouped),
            xBC[..., c:].reshape(grouped),
        )

    def heads(self, features: Array) -> Array:
        return features.reshape(*features.shape[:2], self.nheads, self.headdim)

    def scanned_part(self, features: Array) -> Array:
        """What follows the gated MLP's features."""
        return features[..., self.mlp_dim :] if self.mlp_dim else features

    def norm_options(self) -> tuple[float, int, bool, bool]:
        return self.eps, self.nheads * self.headdim // self.ngroups, self.norm_before_gate, True


def convolve(mixer: Mixer, xBC: Array, weight: Array, bias: Any, seq_idx: Any) -> Array:
    """The conv's output as ``(batch, seqlen, channels)``, whatever the layout of its input."""
    batch, channels, seqlen = xBC.shape
    out = empty(xBC, (batch, seqlen, channels))
    inputs = (NAME, xBC, weight, bias, mixer.silu)
    renaming(_CONV_NAMES, conv_forward, *inputs, seq_idx=seq_idx, out=out.swapaxes(1, 2))
    return out


def swiglu(xy: Array) -> Array:
    """``silu(x) * y`` for the two halves of the last axis, rounded once."""
    if xy.shape[-1] % 2:
        raise ValueError(f"swiglu: xy must have an even last size, got {tuple(xy.shape)}")
    if isinstance(xy, np.ndarray):
        x, y = np.split(xy.astype(np.promote_types(xy.dtype, np.float32)), 2, axis=-1)
        return (x * np.exp(-np.logaddexp(0, -x)) * y).astype(xy.dtype)
    import torch

    gate, value = xy.to(torch.promote_types(xy.dtype, torch.float32)).tensor_split(2, dim=-1)
    return (torch.nn.functional.silu(gate) * value).to(xy.dtype)


def fill_mlp_part(mixer: Mixer, zxbcdt: Array, features: Array) -> None:
    if mixer.mlp_dim:
        features[..., : mixer.mlp_dim] = swiglu(zxbcdt[..., : 2 * mixer.mlp_dim])


def project(features: Array, weight: Any, bias: Any) -> Array:
    if weight is None:
        return features
    if isinstance(features, np.ndarray):
        out = features @ weight.T
        return out if bias is None else out + bias.astype(out.dtype)
    import torch

    out = torch.nn.functional.linear(features.to(weight.dtype).flatten(0, 1), weight, bias)
    # Not a view: autograd forbids changing one that a custom function returned.
    return torch.ops.aten._unsafe_view(out, (*features.shape[:2], weight.shape[0]))


def mixer_forward(mixer: Mixer, inputs: tuple[Any, ...], final: bool) -> tuple[Array, Any, Any]:
    """The output projection's input, the norm's input if there is a norm, and the final states."""
    zxbcdt, conv_weight, conv_bias, dt_bias, A, D, initial_states, seq_idx, norm_weight = inputs
    batch, seqlen, _ = zxbcdt.shape
    inner = mixer.nheads * mixer.headdim
    z, xBC, dt = mixer.split_input(zxbcdt)
    x, B, C = mixer.split_convolved(convolve(mixer, xBC, conv_weight, conv_bias, seq_idx))
    state = (batch, mixer.nheads, mixer.headdim, mixer.dstate)
    final_states = empty(zxbcdt, state, "float32") if final else None

    def scan(gate: Array, out: Array) -> None:
        tensors = (x, dt, A, B, C, D, gate, dt_bias, initial_states, seq_idx, *[None] * 4)
        outputs = (mixer.heads(out), final_states, None)
        launch("ssd_forward", NAME, *tensors, *outputs, *mixer.scan_options)

    scanned = None
    if norm_weight is None:
        features = empty(zxbcdt, (batch, seqlen, mixer.mlp_dim + inner))
        scan(mixer.heads(z), mixer.scanned_part(features))
    else:
        scanned = empty(zxbcdt, (batch, seqlen, inner))
        scan(None, scanned)
        x = B = C = None  # The features can have the conv output's memory.
        features = empty(zxbcdt, (batch, seqlen, mixer.mlp_dim + inner))
        out = mixer.scanned_part(features)
        norm = (NAME, scanned, norm_weight, None, z, *mixer.norm_options())
        renaming(_NORM_NAMES, gated_norm_forward, *norm, out=out)
    fill_mlp_part(mixer, zxbcdt, features)
    return features, scanned, final_states


def _sizes(
    zxbcdt: Array, conv1d_weight: Array, D: Array, headdim: int | None, ngroups: int
) -> tuple[int, int, int, int, int]:
    """nheads, headdim, ngroups, dstate and the gated MLP's width."""
    width = shape_of(NAME, "zxbcdt", zxbcdt, "(batch, seqlen, features)", 3)[2]
    channels = shape_of(NAME, "conv1d_weight", conv1d_weight, "(channels, width)", 2)[0]
    nheads, *per_head = shape_of(NAME, "D", D, "(nheads) or (nheads, headdim)", 1, 2)
    if per_head:
        headdim = per_head[0]
    elif headdim is None or headdim < 1:
        raise ValueError(f"{NAME}: headdim must be positive when D has one axis, got {headdim}")
    if ngroups < 1 or nheads % ngroups:
        raise ValueError(f"{NAME}: ngroups must divide the {nheads} heads, got {ngroups}")
    inner = nheads * headdim
    if channels <= inner or (channels - inner) % (2 * ngroups):
        expected = f"have {inner} + 2 * {ngroups} * dstate rows"
        raise ValueError(f"{NAME}: conv1d_weight must {expected}, got {channels}")
    rest = width - inner - channels - nheads
    if rest < 0 or rest % 2:
        expected = f"have {width - rest} features, or an even number more"
        raise ValueError(f"{NAME}: zxbcdt must {expected}, got {width}")
    return nheads, headdim, ngroups, (channels - inner) // (2 * ngroups), rest // 2


def _projection(zxbcdt: Array, features: int, weight: Array, bias: Any) -> tuple[Array, Any]:
    """The output projection's weight and bias, checked, in the dtype that it will run in."""
    rows, columns = shape_of(NAME, "outproj_weight", weight, f"(out_features, {features})", 2)
    if columns != features or "float" not in str(weight.dtype) or "float8" in str(weight.dtype):
        raise ValueError(
            f"{NAME}: outproj_weight must be a float matrix (out_features, {features}), got "
            f"{weight.dtype} {(rows, columns)}; leave a quantised layer out, and apply it after"
        )
    expect_beside(NAME, "outproj_weight", weight, zxbcdt)
    if bias is not None:
        expect_shape(NAME, "outproj_bias", bias, zxbcdt, (rows,))
    if isinstance(zxbcdt, np.ndarray):
        return weight, bias
    weight = weight.to(product_dtype(zxbcdt, weight.dtype))
    return weight, None if bias is None else bias.to(weight.dtype)


def mamba_split_conv1d_scan_combined(
    zxbcdt: Array,
    conv1d_weight: Array,
    conv1d_bias: Array | None,
    dt_bias: Array | None,
    A: Array,
    D: Array,
    chunk_size: int,
    initial_states: Array | None = None,
    seq_idx: Array | None = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    activation: str | None = "silu",
    rmsnorm_weight: Array | None = None,
    rmsnorm_eps: float | None = 1e-6,
    outproj_weight: Array | None = None,
    outproj_bias: Array | None = None,
    headdim: int | None = None,
    ngroups: int = 1,
    norm_before_gate: bool = True,
    state_dtype: Any = None,
) -> Any:
    """Everything that a Mamba-2 mixer does after its input projection, with gradients.

    The last axis of ``zxbcdt`` holds z0 and x0 (usually empty), z, xBC and dt. xBC goes through the
    causal conv and then ``mamba_chunk_scan_combined``, with softplus. The result is gated by z,
    through the gated RMS norm if ``rmsnorm_weight`` is given; ``silu(z0) * x0`` is put in front;
    and the output projection is applied, if given.

    Args:
        zxbcdt: ``(batch, seqlen, features)``.
        conv1d_weight: ``(nheads * headdim + 2 * ngroups * dstate, width)``.
        D: ``(nheads, headdim)``, or ``(nheads,)`` together with ``headdim``.

    Returns:
        ``out``, or ``(out, final_states)``.
    """
    sizes = _sizes(zxbcdt, conv1d_weight, D, headdim, ngroups)
    low, high = checked_limits(NAME, chunk_size, dt_limit, state_dtype)
    if activation not in (None, "silu", "swish"):
        expected = 'None, "silu" or "swish"'
        raise NotImplementedError(f"{NAME}: activation must be {expected}, got {activation!r}")
    if rmsnorm_weight is not None and rmsnorm_eps is None:
        raise TypeError(f"{NAME}: rmsnorm_eps must be a number with rmsnorm_weight, got None")
    norm = (rmsnorm_eps or 0.0, bool(norm_before_gate))
    mixer = Mixer(*sizes, activation is not None, (True, low, high, False), *norm)
    projection: tuple[Any, Any] = (None, None)
    if outproj_weight is not None:
        width = mixer.mlp_dim + mixer.nheads * mixer.headdim
        projection = _projection(zxbcdt, width, outproj_weight, outproj_bias)
    elif outproj_bias is not None:
        raise ValueError(f"{NAME}: outproj_weight must be given with outproj_bias, got None")

    zxbcdt = features_adjacent(zxbcdt)
    weights = (conv1d_weight, conv1d_bias, dt_bias, A, D)
    inputs = (zxbcdt, *weights, initial_states, seq_idx, rmsnorm_weight)
    final = bool(return_final_states)
    if wants_gradient(*inputs, *projection):
        from anymamba._autograd.split_conv_scan import SplitConvScan

        return SplitConvScan.apply(*inputs, *projection, mixer, final)
    features, _, final_states = mixer_forward(mixer, inputs, final)
    out = project(features, *projection)
    return (out, final_states) if final else out
