"""The parameters and the computation that ``Mamba2`` and ``Mamba2Simple`` share."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.types import Device

from anymamba import mamba_chunk_scan_combined, mamba_split_conv1d_scan_combined
from anymamba._ops.state_update import update_state
from anymamba.modules._conv import convolve, depthwise_conv, taps
from anymamba.modules._init import draw_dt_bias, undecayed
from anymamba.modules._linear import is_plain, project
from anymamba.modules.norm import GatedRMSNorm


class Mamba2Mixer(nn.Module):
    """A subclass sets these attributes, then calls ``_check_sizes`` and ``_build``."""

    d_model: int
    d_state: int
    d_conv: int
    conv_init: float | None
    d_inner: int
    d_ssm: int
    headdim: int
    ngroups: int
    dt_limit: tuple[float, float]
    chunk_size: int
    use_mem_eff_path: bool
    activation = "silu"
    D_has_hdim = False
    rmsnorm = True
    norm_before_gate = False

    def _build(
        self,
        A_init_range: Sequence[float],
        dt_init: tuple[float, float, float],
        bias: bool,
        conv_bias: bool,
        device: Device,
        dtype: torch.dtype | None,
    ) -> None:
        self.nheads = nheads = self.d_ssm // self.headdim
        grouped = 2 * self.ngroups * self.d_state
        self.in_proj = nn.Linear(
            self.d_model, 2 * self.d_inner + grouped + nheads, bias, device, dtype
        )
        self.conv1d = depthwise_conv(self.d_ssm + grouped, self.d_conv, conv_bias, device, dtype)
        if self.conv_init is not None:
            nn.init.uniform_(self.conv1d.weight, -self.conv_init, self.conv_init)
        self.act = nn.SiLU()
        weight = self.conv1d.weight
        self.dt_bias = undecayed(draw_dt_bias(nheads, *dt_init, device).to(weight.dtype))
        rates = weight.new_empty(nheads, dtype=torch.float32).uniform_(*A_init_range)
        self.A_log = undecayed(rates.log().to(weight.dtype))
        skips = self.d_ssm if self.D_has_hdim else nheads
        self.D = undecayed(weight.new_ones(skips, dtype=torch.float32))
        if self.rmsnorm:
            self.norm = GatedRMSNorm(
                self.d_ssm, 1e-5, self.d_ssm // self.ngroups, self.norm_before_gate, device, dtype
            )
        self.out_proj = nn.Linear(self.d_inner, self.d_model, bias, device, dtype)

    def _check_sizes(self, A_init_range: Sequence[float]) -> None:
        name = type(self).__name__
        if not 0 < self.d_ssm <= self.d_inner:
            raise ValueError(f"{name}: d_ssm must be from 1 to {self.d_inner}, got {self.d_ssm}")
        if self.headdim <= 0 or self.d_ssm % self.headdim:
            raise ValueError(
                f"{name}: headdim must divide the {self.d_ssm} channels, got {self.headdim}"
            )
        nheads = self.d_ssm // self.headdim
        if self.ngroups <= 0 or nheads % self.ngroups:
            raise ValueError(f"{name}: ngroups must divide the {nheads} heads, got {self.ngroups}")
        if len(A_init_range) != 2 or not 0 < A_init_range[0] <= A_init_range[1] < math.inf:
            raise ValueError(
                f"{name}: A_init_range must be (low, high) with 0 < low <= high, got {A_init_range}"
            )

    def _skip_weight(self) -> Tensor:
        return self.D.view(self.nheads, self.headdim) if self.D_has_hdim else self.D

    def _uncached(self, u: Tensor, seq_idx: Tensor | None, initial: Tensor | None = None) -> Tensor:
        if not self.use_mem_eff_path or (self.rmsnorm and not is_plain(self.norm, GatedRMSNorm)):
            return self._mix(u, seq_idx, initial=initial)
        fuse_out_proj = is_plain(self.out_proj)
        out: Tensor = mamba_split_conv1d_scan_combined(
            self.in_proj(u),
            taps(self.conv1d),
            self.conv1d.bias,
            self.dt_bias,
            -self.A_log.float().exp(),
            self._skip_weight(),
            self.chunk_size,
            initial_states=initial,
            seq_idx=seq_idx,
            dt_limit=self.dt_limit,
            activation=self.activation,
            rmsnorm_weight=self.norm.weight if self.rmsnorm else None,
            rmsnorm_eps=self.norm.eps if self.rmsnorm else 1e-6,
            outproj_weight=self.out_proj.weight if fuse_out_proj else None,
            outproj_bias=self.out_proj.bias if fuse_out_proj else None,
            headdim=None if self.D_has_hdim else self.headdim,
            ngroups=self.ngroups,
            norm_before_gate=self.norm_before_gate,
        )
        return out if fuse_out_proj else self.out_proj(out)

    def _mix(
        self,
        u: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        *,
        initial: Tensor | None = None,
        conv_state: Tensor | None = None,
        ssm_state: Tensor | None = None,
    ) -> Tensor:
        """One operator at a time. Given a cache and ``initial`` too, it continues from them."""
        resume = initial is not None and ssm_state is not None
        mlp_dim, grouped = self.d_inner - self.d_ssm, self.ngroups * self.d_state
        z0, x0, z, xBC, dt = project(self.in_proj, u).split(
            [mlp_dim, mlp_dim, self.d_ssm, self.d_ssm + 2 * grouped, self.nheads], dim=-1
        )
        xBC = convolve(self.conv1d, xBC, self.activation, conv_state, resume, seq_idx, cu_seqlens)
        x, B, C = xBC.split([self.d_ssm, grouped, grouped], dim=-1)
        gate = None if self.rmsnorm else z
        if resume and ssm_state is not None and u.shape[1] == 1 and seq_idx is None:
            y = self._advance(ssm_state, x, dt, B, C, gate)
        else:
            y = self._scan(x, dt, B, C, gate, seq_idx, cu_seqlens, initial, ssm_state)
        if self.rmsnorm:
            y = self.norm(y, z)
        if mlp_dim:
            y = torch.cat([F.silu(z0) * x0, y], dim=-1)
        return project(self.out_proj, y)

    def _advance(
        self, state: Tensor, x: Tensor, dt: Tensor, B: Tensor, C: Tensor, z: Tensor | None
    ) -> Tensor:
        """One token. Everything here but the kernel is a view."""
        y: Tensor = update_state(
            type(self).__name__,
            state,
            x[:, 0],
            dt[:, 0],
            self.A_log,
            B[:, 0],
            C[:, 0],
            self._skip_weight(),
            None if z is None else z[:, 0],
            self.dt_bias,
            True,
            *self.dt_limit,
            a_is_log=True,
        )
        return y.unsqueeze(1)

    def _scan(
        self,
        x: Tensor,
        dt: Tensor,
        B: Tensor,
        C: Tensor,
        z: Tensor | None,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        initial: Tensor | None,
        state: Tensor | None,
    ) -> Tensor:
        packed = cu_seqlens is not None
        if state is not None and initial is not None and seq_idx is not None and not packed:
            seq_idx = _first_run_as_zero(seq_idx)
        heads, groups = (self.nheads, self.headdim), (self.ngroups, self.d_state)
        result = mamba_chunk_scan_combined(
            x.unflatten(-1, heads),
            dt,
            -self.A_log.float().exp(),
            B.unflatten(-1, groups),
            C.unflatten(-1, groups),
            self.chunk_size,
            D=self._skip_weight(),
            z=None if z is None else z.unflatten(-1, heads),
            dt_bias=self.dt_bias,
            initial_states=None if packed else initial,
            seq_idx=seq_idx,
            cu_seqlens=cu_seqlens,
            dt_softplus=True,
            dt_limit=self.dt_limit,
            return_final_states=not packed,
            return_varlen_states=packed,
            varlen_initial_states=initial if packed else None,
        )
        y: Tensor = result[0]
        if state is not None:
            state.copy_(result[1].detach())
        return y.flatten(2)


def _first_run_as_zero(seq_idx: Tensor) -> Tensor:
    """Swap each row's first id with 0, the only id that the chunk scan gives an initial state."""
    first = seq_idx[:, :1].clamp(min=0)
    return torch.where(seq_idx == first, 0, torch.where(seq_idx == 0, first, seq_idx))
