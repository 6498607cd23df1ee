"""The attention mixer of hybrid models."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.types import Device

from anymamba._ops.decode_attention import MAX_HEADDIM, decode_attention
from anymamba.modules._attention import Rotary, attend, attend_cached
from anymamba.modules._cache import CacheParams, cache_rows, check_input, first_row, resumed
from anymamba.modules._conv import convolve, depthwise_conv
from anymamba.modules._linear import project


class MHA(nn.Module):
    """Self-attention on ``(batch, seqlen, embed_dim)``, with no need of flash-attn.

    ``num_heads_kv`` key heads serve groups of query heads. Options add a rotary embedding, a causal
    convolution over q, k and v (``d_conv``), and a gated MLP beside the attention (``mlp_dim``).
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        num_heads_kv: int | None = None,
        head_dim: int | None = None,
        mlp_dim: int = 0,
        qkv_proj_bias: bool = True,
        out_proj_bias: bool = True,
        softmax_scale: float | None = None,
        causal: bool = False,
        layer_idx: int | None = None,
        d_conv: int = 0,
        rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0,
        rotary_emb_interleaved: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if num_heads <= 0 or (head_dim is None and embed_dim % num_heads):
            raise ValueError(f"MHA: num_heads must divide embed_dim={embed_dim}, got {num_heads}")
        self.embed_dim = embed_dim
        self.num_heads = num_heads
        self.num_heads_kv = num_heads if num_heads_kv is None else num_heads_kv
        self.head_dim = embed_dim // num_heads if head_dim is None else head_dim
        self.mlp_dim = math.ceil(mlp_dim / 256) * 256
        self.softmax_scale = softmax_scale
        self.causal = causal
        self.layer_idx = layer_idx
        self.d_conv = d_conv
        self.rotary_emb_dim = rotary_emb_dim
        self.rotary_emb_base = rotary_emb_base
        self.rotary_emb_interleaved = rotary_emb_interleaved
        if self.num_heads_kv <= 0 or num_heads % self.num_heads_kv:
            raise ValueError(
                f"MHA: num_heads_kv must divide num_heads={num_heads}, got {num_heads_kv}"
            )
        if rotary_emb_dim % 2 or not 0 <= rotary_emb_dim <= self.head_dim:
            raise ValueError(
                f"MHA: rotary_emb_dim must be even and at most head_dim={self.head_dim}, "
                f"got {rotary_emb_dim}"
            )
        if rotary_emb_dim and not rotary_emb_base >= 1:
            raise ValueError(f"MHA: rotary_emb_base must be at least 1, got {rotary_emb_base}")

        qkv_dim = self.head_dim * (num_heads + 2 * self.num_heads_kv)
        self.in_proj = nn.Linear(embed_dim, qkv_dim + self.mlp_dim, qkv_proj_bias, device, dtype)
        if d_conv > 0:
            self.conv1d = depthwise_conv(qkv_dim, d_conv, True, device, dtype)
        out_dim = self.head_dim * num_heads + self.mlp_dim // 2
        self.out_proj = nn.Linear(out_dim, embed_dim, out_proj_bias, device, dtype)

    def forward(self, x: Tensor, inference_params: CacheParams | None = None) -> Tensor:
        """Attend within ``x``, and with ``inference_params`` to the cache, which ``x`` joins.

        At ``seqlen_offset == 0`` the tokens are at positions 0 and on. Later, row ``i`` starts at
        ``lengths_per_sample[i]`` if that is set, and at ``seqlen_offset`` if not. Those lengths
        are read on the device only, so a captured graph follows them; a row that they put outside
        the cache gives NaN.
        """
        check_input(self, x, self.embed_dim)
        if inference_params is None:
            return self._mix(x)
        kv_cache, conv_state = cache_rows(self, inference_params, x.shape[0])
        if kv_cache.shape[2:] != (2, self.num_heads_kv, self.head_dim):
            raise ValueError(
                f"MHA: the cache must have shape (batch, max_seqlen, 2, {self.num_heads_kv}, "
                f"{self.head_dim}), got {tuple(kv_cache.shape)}"
            )
        offset = inference_params.seqlen_offset
        lengths = None if offset == 0 else _row_lengths(inference_params, x.shape[0])
        end = x.shape[1] + (offset if lengths is None else 0)
        if end > kv_cache.shape[1]:
            raise ValueError(
                f"MHA: the call needs {end} positions, but the cache holds {kv_cache.shape[1]}. "
                "Allocate it with a larger max_seqlen."
            )
        if offset == 0:
            return self._mix(x, kv_cache, conv_state)
        start = offset if lengths is None else lengths
        return resumed(self, x, lambda: self._mix(x, kv_cache, conv_state, start))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor | None]:
        """Zeroed keys and values, ``(batch, max_seqlen, 2, num_heads_kv, head_dim)``.

        The second item is the convolution's state ``(batch, channels, d_conv)``, or ``None``.
        """
        device, own_dtype = self._placement()
        dtype = dtype or own_dtype
        shape = (batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim)
        kv_cache = torch.zeros(shape, device=device, dtype=dtype)
        if self.d_conv <= 0:
            return kv_cache, None
        return kv_cache, kv_cache.new_zeros(batch_size, self.conv1d.weight.shape[0], self.d_conv)

    def _placement(self) -> tuple[torch.device, torch.dtype]:
        """Where the weights are, and their dtype. Quantised ones have none that a cache can use."""
        tensors = [*self.parameters(), *self.buffers()]
        dtypes = (t.dtype for t in tensors if t.is_floating_point() and t.element_size() > 1)
        return tensors[0].device if tensors else torch.device("cpu"), next(dtypes, torch.float32)

    def _mix(
        self,
        x: Tensor,
        kv_cache: Tensor | None = None,
        conv_state: Tensor | None = None,
        start: Tensor | int | None = None,
    ) -> Tensor:
        heads = (self.num_heads + 2 * self.num_heads_kv, self.head_dim)
        qkv = project(self.in_proj, x)
        if self.mlp_dim:
            half = self.mlp_dim // 2
            qkv, value, gate = qkv.split([heads[0] * heads[1], half, half], dim=-1)
        if self.d_conv > 0:
            qkv = convolve(self.conv1d, qkv, None, conv_state, resume=start is not None)
        out = self._attend(qkv.unflatten(-1, heads), kv_cache, start).flatten(2)
        if self.mlp_dim:
            out = torch.cat([out, value * F.silu(gate)], dim=-1)
        return project(self.out_proj, out)

    def _attend(self, qkv: Tensor, cache: Tensor | None, start: Tensor | int | None) -> Tensor:
        batch, seqlen = qkv.shape[:2]
        scale = self.head_dim**-0.5 if self.softmax_scale is None else self.softmax_scale
        rotary = Rotary(self.rotary_emb_dim, self.rotary_emb_base, self.rotary_emb_interleaved)
        if cache is not None and start is not None and seqlen == 1 and self.head_dim <= MAX_HEADDIM:
            return decode_attention(qkv[:, 0], cache, start, scale, *rotary).unsqueeze(1)
        q, k, v = qkv.split([self.num_heads, self.num_heads_kv, self.num_heads_kv], dim=2)
        if cache is None or start is None or seqlen == 0:
            q, k = rotary.apply(q, k, torch.arange(seqlen, device=q.device)[None])
            if cache is not None:
                cache[:, :seqlen] = torch.stack([k, v], dim=2).detach()
            return attend(q, k, v, scale, self.causal)
        positions = torch.arange(seqlen, device=q.device).expand(batch, seqlen)
        if isinstance(start, Tensor):
            positions = positions + start[:, None]
        else:
            positions, cache = positions + start, cache[:, : start + seqlen]
        q, k = rotary.apply(q, k, positions)
        return attend_cached(q, k, v, cache, positions, scale, self.causal)


def _row_lengths(params: CacheParams, batch: int) -> Tensor | None:
    """This call's entries of ``lengths_per_sample``, which may cover the call or the cache."""
    lengths: Tensor | None = getattr(params, "lengths_per_sample", None)
    if lengths is None or lengths.shape == (batch,):
        return lengths
    start = first_row(params)
    if lengths.dim() != 1 or lengths.shape[0] < start + batch:
        raise ValueError(
            f"MHA: lengths_per_sample must have an entry for each of {start + batch} rows, "
            f"got shape {tuple(lengths.shape)}"
        )
    return lengths[start : start + batch]
