"""The stack of blocks, from token ids to hidden states."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from anymamba._unsupported import mamba3
from anymamba.modules import MHA, Block, GatedMLP, Mamba, Mamba2, RMSNorm
from anymamba.modules._cache import CacheParams
from anymamba.modules.block import Factory, add_and_norm

_SSM_LAYERS: dict[str, Callable[..., nn.Module]] = {
    "Mamba1": Mamba,
    "Mamba2": Mamba2,
    "Mamba3": mamba3,
}


def create_block(
    d_model: int,
    d_intermediate: int,
    ssm_cfg: Mapping[str, Any] | None = None,
    attn_layer_idx: Sequence[int] | None = None,
    attn_cfg: Mapping[str, Any] | None = None,
    norm_epsilon: float = 1e-5,
    rms_norm: bool = False,
    residual_in_fp32: bool = False,
    fused_add_norm: bool = False,
    layer_idx: int | None = None,
    device: Device = None,
    dtype: torch.dtype | None = None,
) -> Block:
    """Build layer ``layer_idx`` of a model. ``MambaConfig`` describes the arguments."""
    placement: dict[str, Any] = {"device": device, "dtype": dtype}
    mixer: Callable[..., nn.Module]
    if layer_idx in (attn_layer_idx or ()):
        mixer, options = MHA, dict(attn_cfg or {})
    else:
        options = dict(ssm_cfg or {})
        name = options.pop("layer", "Mamba1")
        if name not in _SSM_LAYERS:
            raise ValueError(f"ssm_cfg['layer'] must be 'Mamba1' or 'Mamba2', got {name!r}")
        mixer = _SSM_LAYERS[name]
    mlp: Factory = nn.Identity
    if d_intermediate:
        mlp = partial(GatedMLP, hidden_features=d_intermediate, **placement)
    block = Block(
        d_model,
        partial(mixer, layer_idx=layer_idx, **options, **placement),
        mlp,
        partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon, **placement),
        fused_add_norm,
        residual_in_fp32,
    )
    block.layer_idx = layer_idx
    return block


@torch.no_grad()
def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """Initialise one module of a model, for ``nn.Module.apply``.

    Projections that write to the residual stream shrink with the number of them, which keeps its
    variance independent of the depth.
    """
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    bias = module.bias if isinstance(module, nn.Linear) else None
    if bias is not None and not getattr(bias, "_no_reinit", False):
        bias.zero_()
    if rescale_prenorm_residual:
        for name in ("out_proj", "fc2"):
            if isinstance(layer := getattr(module, name, None), nn.Linear):
                bound = 1 / math.sqrt(layer.in_features * n_residuals_per_layer * n_layer)
                layer.weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    """An embedding, ``n_layer`` blocks and a last norm."""

    def __init__(
        self,
        d_model: int,
        n_layer: int,
        d_intermediate: int,
        vocab_size: int,
        ssm_cfg: Mapping[str, Any] | None = None,
        attn_layer_idx: Sequence[int] | None = None,
        attn_cfg: Mapping[str, Any] | None = None,
        norm_epsilon: float = 1e-5,
        rms_norm: bool = False,
        initializer_cfg: Mapping[str, Any] | None = None,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.fused_add_norm = fused_add_norm
        self.residual_in_fp32 = residual_in_fp32
        self.embedding = nn.Embedding(vocab_size, d_model, device=device, dtype=dtype)
        self.layers: Any = nn.ModuleList(
            create_block(
                d_model,
                d_intermediate,
                ssm_cfg,
                attn_layer_idx,
                attn_cfg,
                norm_epsilon,
                rms_norm,
                residual_in_fp32,
                fused_add_norm,
                layer_idx,
                device,
                dtype,
            )
            for layer_idx in range(n_layer)
        )
        norm = RMSNorm if rms_norm else nn.LayerNorm
        self.norm_f = norm(d_model, eps=norm_epsilon, device=device, dtype=dtype)
        options = {"n_residuals_per_layer": 2 if d_intermediate else 1, **(initializer_cfg or {})}
        self.apply(partial(init_weights, n_layer=n_layer, **options))

    def forward(
        self, input_ids: Tensor, inference_params: CacheParams | None = None, **mixer_kwargs: Any
    ) -> Tensor:
        """From ``(batch, seqlen)`` ids to ``(batch, seqlen, d_model)``."""
        hidden_states, residual = self.embedding(input_ids), None
        for layer in self.layers:
            hidden_states, residual = layer(
                hidden_states, residual, inference_params=inference_params, **mixer_kwargs
            )
        return add_and_norm(self.norm_f, hidden_states, residual, self.fused_add_norm, False)[0]

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Each layer's cache, by its index."""
        return {
            index: layer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)
            for index, layer in enumerate(self.layers)
        }
