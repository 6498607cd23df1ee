"""The Mamba-1 mixer."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.types import Device

from anymamba import mamba_inner_fn, selective_scan_fn
from anymamba._autograd import mamba_layer
from anymamba._autograd.mamba_inner import project_input
from anymamba._ops.state_update import update_state
from anymamba.modules._cache import CacheParams, cache_rows, check_input, resumed
from anymamba.modules._conv import convolve, depthwise_conv, taps
from anymamba.modules._init import draw_dt_bias, undecayed
from anymamba.modules._linear import is_plain, project


class Mamba(nn.Module):
    """A selective state-space layer, from ``(batch, seqlen, d_model)`` to the same shape.

    It has ``d_inner = expand * d_model`` channels, each with ``d_state`` states.
    ``use_fast_path`` saves memory in training by recomputing the convolution in backward.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if dt_init not in ("random", "constant"):
            raise NotImplementedError(
                f"Mamba: dt_init must be 'random' or 'constant', got {dt_init!r}"
            )
        self.d_model = d_model
        self.d_state = d_state
        self.d_conv = d_conv
        self.expand = expand
        self.d_inner = dim = int(expand * d_model)
        self.dt_rank = rank = math.ceil(d_model / 16) if dt_rank == "auto" else int(dt_rank)
        self.use_fast_path = use_fast_path
        self.layer_idx = layer_idx
        self.activation = "silu"

        self.in_proj = nn.Linear(d_model, 2 * dim, bias, device, dtype)
        self.conv1d = depthwise_conv(dim, d_conv, conv_bias, device, dtype)
        self.act = nn.SiLU()
        self.x_proj = nn.Linear(dim, rank + 2 * d_state, False, device, dtype)
        self.dt_proj = nn.Linear(rank, dim, True, device, dtype)
        self.out_proj = nn.Linear(dim, d_model, bias, device, dtype)
        rates = torch.arange(1, d_state + 1, device=device, dtype=torch.float32)
        self.A_log = undecayed(rates.log().repeat(dim, 1))
        self.D = undecayed(torch.ones(dim, device=device, dtype=torch.float32))

        bound = dt_scale / math.sqrt(rank)
        with torch.no_grad():
            if dt_init == "constant":
                self.dt_proj.weight.fill_(bound)
            else:
                self.dt_proj.weight.uniform_(-bound, bound)
            self.dt_proj.bias.copy_(draw_dt_bias(dim, dt_min, dt_max, dt_init_floor, device))
        self.dt_proj.bias._no_reinit = True  # type: ignore[attr-defined]

    def forward(self, hidden_states: Tensor, inference_params: CacheParams | None = None) -> Tensor:
        """Mix ``hidden_states`` over time.

        With ``inference_params``, the call starts afresh at ``seqlen_offset == 0``, continues
        from the cache otherwise, and leaves its last state there.
        """
        check_input(self, hidden_states, self.d_model)
        if inference_params is None:
            projections = (self.x_proj, self.dt_proj, self.out_proj)
            if self.use_fast_path and all(map(is_plain, projections)):
                return self._fused(hidden_states, *projections)
            return self._mix(hidden_states)
        conv_state, ssm_state = cache_rows(self, inference_params, hidden_states.shape[0])
        if inference_params.seqlen_offset == 0:
            return self._mix(hidden_states, conv_state, ssm_state)
        return self._resume(hidden_states, conv_state, ssm_state)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode ``(batch, 1, d_model)``. Returns the output and both states, updated in place."""
        check_input(self, hidden_states, self.d_model, one_token=True)
        return self._resume(hidden_states, conv_state, ssm_state), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Zeroed states ``(batch, d_inner, d_conv)`` and ``(batch, d_inner, d_state)``."""
        weight = self.conv1d.weight
        return (
            weight.new_zeros(batch_size, self.d_inner, self.d_conv, dtype=dtype),
            weight.new_zeros(batch_size, self.d_inner, self.d_state, dtype=dtype),
        )

    def _fused(
        self, hidden_states: Tensor, x_proj: nn.Linear, dt_proj: nn.Linear, out_proj: nn.Linear
    ) -> Tensor:
        conv, in_proj = self.conv1d, self.in_proj
        weights = (x_proj.weight, dt_proj.weight, out_proj.weight)
        is_bare = is_plain(in_proj) and in_proj.bias is None
        if is_bare and out_proj.bias is None and isinstance(conv, nn.Conv1d):
            others = (self.A_log, conv.weight, conv.bias, self.D, dt_proj.bias)
            parameters = mamba_layer.Parameters(in_proj.weight, *weights, *others)
            if mamba_layer.suits(hidden_states, parameters):
                return mamba_layer.run(hidden_states, parameters)
        if is_bare and not hidden_states.is_cpu:
            xz = project_input(in_proj.weight, hidden_states)
        else:
            xz = in_proj(hidden_states).mT
        return mamba_inner_fn(
            xz,
            taps(conv).unsqueeze(1),
            conv.bias,
            *weights,
            out_proj.bias,
            -self.A_log.float().exp(),
            D=self.D.float(),
            delta_bias=dt_proj.bias.float(),
        )

    def _resume(self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor) -> Tensor:
        return resumed(
            self, hidden_states, lambda: self._mix(hidden_states, conv_state, ssm_state, True)
        )

    def _mix(
        self,
        hidden_states: Tensor,
        conv_state: Tensor | None = None,
        ssm_state: Tensor | None = None,
        resume: bool = False,
    ) -> Tensor:
        x, z = project(self.in_proj, hidden_states).chunk(2, dim=-1)
        x = convolve(self.conv1d, x, self.activation, conv_state, resume)
        dt, B, C = project(self.x_proj, x).split([self.dt_rank, self.d_state, self.d_state], dim=-1)
        if is_plain(self.dt_proj):
            # The scan adds the bias in float32, where it does not swamp the small product.
            dt, dt_bias = F.linear(dt, self.dt_proj.weight), self.dt_proj.bias
        else:
            dt, dt_bias = self.dt_proj(dt), None

        if resume and ssm_state is not None and x.shape[1] == 1:
            x, dt, B, C, z = (value[:, 0] for value in (x, dt, B, C, z))
            y = update_state(
                "Mamba", ssm_state, x, dt, self.A_log, B, C, self.D, z, dt_bias, True, a_is_log=True
            )
            return project(self.out_proj, y.unsqueeze(1))
        y, last_state = selective_scan_fn(
            x.mT,
            dt.mT,
            -self.A_log.float().exp(),
            B.mT,
            C.mT,
            self.D.float(),
            z.mT,
            None if dt_bias is None else dt_bias.float(),
            delta_softplus=True,
            return_last_state=True,
            initial_state=ssm_state if resume else None,
        )
        if ssm_state is not None:
            ssm_state.copy_(last_state.detach())
        return project(self.out_proj, y.mT)
