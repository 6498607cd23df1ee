"""Rotary embedding and attention over several tokens, in torch's own operators."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F


class Rotary(NamedTuple):
    """Pair ``j`` of the first ``dim`` features turns by ``position * base ** (-2j / dim)``."""

    dim: int
    base: float
    interleaved: bool

    def apply(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Turn ``(batch, seqlen, heads, headdim)`` by ``positions`` ``(batch or 1, seqlen)``."""
        if self.dim == 0:
            return q, k
        # Rounded from float64, the frequencies are bit for bit the decode kernel's.
        steps = torch.arange(0, self.dim, 2, device=q.device, dtype=torch.float64)
        frequencies = (self.base ** (steps / -self.dim)).float()
        angles = positions[..., None, None].float() * frequencies
        cos, sin = angles.cos().to(q.dtype).float(), angles.sin().to(q.dtype).float()
        return self._turn(q, cos, sin), self._turn(k, cos, sin)

    def _turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        half = self.dim // 2
        pairs, axis = ((half, 2), -1) if self.interleaved else ((2, half), -2)
        a, b = x[..., : self.dim].unflatten(-1, pairs).unbind(axis)
        turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis)
        return torch.cat([turned.flatten(-2).to(x.dtype), x[..., self.dim :]], dim=-1)


def attend(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool = False, mask: Tensor | None = None
) -> Tensor:
    """Attention on ``(batch, seqlen, heads, headdim)``. Groups of query heads share a key head."""
    group = q.shape[2] // k.shape[2]
    if group > 1:
        # torch's own grouping is missing before 2.5, and later rules out its low-memory kernel.
        k, v = k.repeat_interleave(group, dim=2), v.repeat_interleave(group, dim=2)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale).transpose(
        1, 2
    )


def attend_cached(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, positions: Tensor, scale: float, causal: bool
) -> Tensor:
    """Store ``k`` and ``v`` at ``positions`` ``(batch, seqlen)``, and attend to the cache.

    ``cache`` is ``(batch, capacity, 2, heads, headdim)``. Nothing is read on the host, so a row
    that does not fit cannot raise: as in the decode kernel, it stores nothing and gives NaN.
    """
    batch, capacity = cache.shape[:2]
    fits = (positions[:, :1] >= 0) & (positions[:, -1:] < capacity)
    rows = torch.arange(batch, device=q.device)[:, None]
    slots = positions % capacity
    new = torch.stack([k, v], dim=2).to(cache.dtype)
    cache[rows, slots] = torch.where(fits[..., None, None, None], new, cache[rows, slots])

    keys = torch.arange(capacity, device=q.device)
    filled = keys <= positions[:, -1:]
    # A mask does not stop NaN, which an earlier sequence may have left behind.
    k, v = cache.to(q.dtype).masked_fill(~filled[..., None, None, None], 0).unbind(2)
    visible = keys <= positions[..., None] if causal else filled[:, None]
    out = attend(q, k, v, scale, mask=visible[:, None])
    return out.masked_fill(~fits[..., None, None], torch.nan)
