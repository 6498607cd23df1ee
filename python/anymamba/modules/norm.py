"""The residual and gated norms as layers."""

import torch
from torch import Tensor, nn

from anymamba._ops.gated_norm import layernorm_fn
from anymamba._ops.norm import rms_norm_fn

Device = torch.device | str | int | None


class _Affine(nn.Module):
    """A norm's `weight`, `bias` and `eps`."""

    bias: nn.Parameter | None

    def __init__(
        self, hidden_size: int, eps: float, bias: bool, device: Device, dtype: torch.dtype | None
    ) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.empty(hidden_size, device=device, dtype=dtype))
        self.register_parameter(
            "bias", nn.Parameter(torch.empty_like(self.weight)) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Set the weight to one and the bias to zero."""
        nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def extra_repr(self) -> str:
        return f"{self.weight.shape[0]}, eps={self.eps}"


class RMSNorm(_Affine):
    """An RMS norm over the last axis of `dropout(x) + residual`; see `rms_norm_fn`."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, False, device, dtype)
        self.drop = nn.Dropout(dropout_p) if dropout_p > 0.0 else None

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        """Return the norm of `(..., hidden_size)` inputs, and their sum too if `prenorm`."""
        result: Tensor | tuple[Tensor, ...] = rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop is not None and self.training else 0.0,
            prenorm=prenorm,
            residual_in_fp32=residual_in_fp32,
        )
        return result


class _GatedNorm(_Affine):
    _is_rms_norm: bool

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(hidden_size, eps, not self._is_rms_norm, device, dtype)
        self.group_size = group_size
        self.norm_before_gate = norm_before_gate

    def forward(self, x: Tensor, z: Tensor | None = None) -> Tensor:
        """Return `norm(x) * silu(z)` if `norm_before_gate`, otherwise `norm(x * silu(z))`."""
        return layernorm_fn(
            x,
            self.weight,
            self.bias,
            z,
            self.eps,
            self.group_size,
            self.norm_before_gate,
            self._is_rms_norm,
        )


class GatedLayerNorm(_GatedNorm):
    """A layer norm over runs of `group_size` features, gated by `silu(z)`; see `layernorm_fn`."""

    _is_rms_norm = False


class GatedRMSNorm(_GatedNorm):
    """An RMS norm over runs of `group_size` features, gated by `silu(z)`; see `rmsnorm_fn`."""

    _is_rms_norm = True
