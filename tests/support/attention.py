"""The rotary embedding in float64, as a product of complex numbers."""

import torch


def turned(x, positions, dim, interleaved, dtype=torch.float32, base=10000.0):
    """``x`` is ``(..., seqlen, heads, headdim)``. Angles are float32, and turns are ``dtype``."""
    if dim == 0:
        return x
    pair = torch.arange(dim // 2)
    first, second = (2 * pair, 2 * pair + 1) if interleaved else (pair, pair + dim // 2)
    angles = (
        positions.float()[:, None, None] * (base ** (-2 * pair.double() / dim)).float()
    ).double()
    turn = torch.complex(angles.cos().to(dtype).double(), angles.sin().to(dtype).double())
    product = torch.complex(x[..., first], x[..., second]) * turn
    return x.index_copy(-1, first, product.real).index_copy(-1, second, product.imag)
