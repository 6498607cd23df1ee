"""Attention of one new token to a cache. It has no gradient."""

from torch import Tensor

from anymamba._native import launch

MAX_HEADDIM = 256


def decode_attention(
    qkv: Tensor,
    kv_cache: Tensor,
    position: Tensor | int,
    scale: float,
    rotary_dim: int,
    rotary_base: float,
    interleaved: bool,
) -> Tensor:
    """Turn q and k by ``position``, store k and v there, and attend to the cache up to it.

    ``qkv`` is ``(batch, nheads + 2 * kv_heads, headdim)``, the cache ``(batch, capacity, 2,
    kv_heads, headdim)`` and the result ``(batch, nheads, headdim)``. ``position`` may be
    ``(batch,)`` on the device. A row outside the cache stores nothing and gives NaN.
    """
    batch, heads, headdim = qkv.shape
    out = qkv.new_empty(batch, heads - 2 * kv_cache.shape[3], headdim)
    where = (position, 0) if isinstance(position, Tensor) else (None, position)
    rotary = (rotary_dim, float(rotary_base), bool(interleaved))
    launch("decode_attention", "MHA", qkv, kv_cache, out, *where, float(scale), *rotary)
    return out
