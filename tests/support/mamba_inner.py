"""The inputs of Mamba-1's inner block, and its answer: each step on its own, in float64."""

import torch
import torch.nn.functional as F

from tests.support.scan import scan_inputs, scan_recurrence

DIM, DSTATE, RANK, OUT = 12, 4, 3, 5


def inner_block(
    xz,
    conv1d_weight,
    conv1d_bias,
    x_proj_weight,
    delta_proj_weight,
    out_proj_weight,
    out_proj_bias,
    A,
    D=None,
    delta_bias=None,
    delta_softplus=True,
    b_c_dt_rms_eps=1e-6,
    **options,
):
    def normed(values, name):
        weight = options.get(f"{name}_rms_weight")
        if weight is None:
            return values
        return F.rms_norm(values.mT, weight.shape, weight, b_c_dt_rms_eps).mT

    def coefficients(name, projected):
        projected = projected + options.get(f"{name}_proj_bias", torch.zeros(1))[:, None]
        if A.is_complex():
            projected = torch.stack([projected[:, 0::2], projected[:, 1::2]], -1).flatten(2)
        return normed(options.get(name, projected), name.lower())

    x, z = xz.chunk(2, 1)
    padded = F.pad(x, (conv1d_weight.shape[2] - 1, 0))
    x = F.silu(F.conv1d(padded, conv1d_weight, conv1d_bias, groups=len(A)))
    features, rank = x_proj_weight @ x, delta_proj_weight.shape[1]
    width = A.shape[1] * (1 + A.is_complex())
    delta = normed(delta_proj_weight @ features[:, :rank], "dt")
    B = coefficients("B", features[:, rank : rank + width])
    C = coefficients("C", features[:, -width:])
    y = scan_recurrence(x, delta, A, B, C, D, z, delta_bias, delta_softplus)
    return F.linear(y.mT, out_proj_weight, out_proj_bias)


def inner_inputs(device, dtype=torch.float32, batch=2, seqlen=40, is_complex=False, spare=0):
    scan = scan_inputs("cpu", dim=DIM, dstate=DSTATE, is_complex=is_complex)
    features = RANK + 2 * DSTATE * (1 + is_complex) + spare
    tensors = {
        "xz": torch.randn(batch, 2 * DIM, seqlen, dtype=dtype),
        "conv1d_weight": torch.randn(DIM, 1, 4) / 2,
        "conv1d_bias": torch.randn(DIM),
        "x_proj_weight": torch.randn(features, DIM, dtype=dtype) / 4,
        "delta_proj_weight": torch.randn(DIM, RANK, dtype=dtype) / 2,
        "out_proj_weight": torch.randn(OUT, DIM, dtype=dtype) / 4,
        "out_proj_bias": torch.randn(OUT),
        "A": scan["A"],
        "D": scan["D"],
        "delta_bias": scan["delta_bias"] - 2,
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()}
