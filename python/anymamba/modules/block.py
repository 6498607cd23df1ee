"""One pre-norm residual layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from anymamba import layer_norm_fn
from anymamba.modules._cache import CacheParams
from anymamba.modules.norm import RMSNorm

Factory = Callable[[int], nn.Module]


class Block(nn.Module):
    """Add, normalise and mix; then, unless ``mlp_cls`` is ``nn.Identity``, the same with an MLP.

    Each class is called with ``dim``. The last branch's output is returned beside the residual,
    so that the next block can add and normalise in one kernel (``fused_add_norm``).
    """

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        mlp_cls: Factory,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm = fused_add_norm
        self.residual_in_fp32 = residual_in_fp32
        self.layer_idx: int | None = None
        self.norm = norm_cls(dim)
        self.mixer: Any = mixer_cls(dim)
        self.mlp: nn.Module | None
        if mlp_cls is nn.Identity:
            self.mlp = None
        else:
            self.norm2 = norm_cls(dim)
            self.mlp = mlp_cls(dim)
        if fused_add_norm and not isinstance(self.norm, (nn.LayerNorm, RMSNorm)):
            raise TypeError(
                "Block: with fused_add_norm, norm_cls must build nn.LayerNorm or anymamba's "
                f"RMSNorm, got {type(self.norm).__module__}.{type(self.norm).__name__}"
            )

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: CacheParams | None = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        """Return ``(hidden_states, residual)``, each ``(batch, seqlen, dim)``, not yet added."""
        options = (self.fused_add_norm, self.residual_in_fp32)
        hidden_states, residual = add_and_norm(self.norm, hidden_states, residual, *options)
        hidden_states = self.mixer(hidden_states, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is not None:
            hidden_states, residual = add_and_norm(self.norm2, hidden_states, residual, *options)
            hidden_states = self.mlp(hidden_states)
        return hidden_states, residual

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> Any:
        """The mixer's cache."""
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)


class MixerBlock(Block):
    """``Block`` as mamba-ssm 1.x had it, with no MLP."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Factory,
        norm_cls: Factory = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)


def add_and_norm(
    norm: Any, x: Tensor, residual: Tensor | None, fused: bool, residual_in_fp32: bool
) -> tuple[Tensor, Tensor]:
    """Return ``norm(x + residual)`` and that sum."""
    if fused:
        out, total = layer_norm_fn(
            x,
            norm.weight,
            norm.bias,
            residual,
            eps=norm.eps,
            prenorm=True,
            residual_in_fp32=residual_in_fp32,
            is_rms_norm=isinstance(norm, RMSNorm),
        )
        return out, total
    total = x if residual is None else x + residual
    weight = getattr(norm, "weight", None)
    out = norm(total.to(x.dtype if weight is None else weight.dtype))
    return out, total.float() if residual_in_fp32 else total
