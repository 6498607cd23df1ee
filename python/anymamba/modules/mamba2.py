"""The Mamba-2 mixers."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from anymamba import _checkpoint
from anymamba._unsupported import tensor_parallel
from anymamba.modules._cache import CacheParams, cache_rows, check_input, resumed
from anymamba.modules._init import undecayed
from anymamba.modules._mamba2_mixer import Mamba2Mixer

# The constructor's locals that are no part of a saved configuration.
_UNSAVED = ("self", "__class__", "device", "dtype")


class Mamba2(Mamba2Mixer):
    """A state-space layer with one decay a head, from ``(batch, seqlen, d_model)`` to the same.

    Of its ``expand * d_model`` channels, ``d_ssm`` (by default all) form heads of ``headdim``, and
    the rest a gated MLP. ``use_mem_eff_path`` saves memory in training by recomputing in backward.
    """

    def __init__(
        self,
        d_model: int,
        d_state: int = 128,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 64,
        d_ssm: int | None = None,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        D_has_hdim: bool = False,
        rmsnorm: bool = True,
        norm_before_gate: bool = False,
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        process_group: None = None,
        sequence_parallel: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in _UNSAVED}
        super().__init__()
        if process_group is not None:
            tensor_parallel()
        self._arguments = arguments
        self.d_model = d_model
        self.d_state = d_state
        self.d_conv = d_conv
        self.conv_init = conv_init
        self.expand = expand
        self.d_inner = int(expand * d_model)
        self.headdim = headdim
        self.d_ssm = self.d_inner if d_ssm is None else d_ssm
        self.ngroups = ngroups
        self.D_has_hdim = D_has_hdim
        self.rmsnorm = rmsnorm
        self.norm_before_gate = norm_before_gate
        self.dt_limit = (float(dt_limit[0]), float(dt_limit[1]))
        self.chunk_size = chunk_size
        self.use_mem_eff_path = use_mem_eff_path
        self.layer_idx = layer_idx
        self.process_group = process_group
        self.sequence_parallel = sequence_parallel
        self.world_size = 1
        self.local_rank = 0
        self._check_sizes(A_init_range)
        self._build(A_init_range, (dt_min, dt_max, dt_init_floor), bias, conv_bias, device, dtype)

    def forward(
        self,
        u: Tensor,
        seqlen: int | None = None,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
        inference_params: CacheParams | None = None,
    ) -> Tensor:
        """Mix ``u`` over time.

        Args:
            u: ``(batch, seqlen, d_model)``, or with ``seqlen`` ``(batch * seqlen, d_model)``.
            seq_idx: ``(batch, seqlen)`` ids. The state restarts where they change. -1 is padding,
                and restarts it too: to decode afterwards, pad on the left.
            cu_seqlens: ``(sequences + 1,)`` offsets of packed sequences. Each has a cache row.
            inference_params: the call starts afresh at ``seqlen_offset == 0``, continues from the
                cache otherwise, and leaves its last state there.
        """
        if seqlen is None:
            return self._forward(u, seq_idx, cu_seqlens, inference_params)
        if u.dim() != 2 or seqlen <= 0 or u.shape[0] % seqlen:
            raise ValueError(
                f"Mamba2: with seqlen={seqlen}, the input must have shape "
                f"(batch * {seqlen}, {self.d_model}), got {tuple(u.shape)}"
            )
        u = u.unflatten(0, (u.shape[0] // seqlen, seqlen))
        return self._forward(u, seq_idx, cu_seqlens, inference_params).flatten(0, 1)

    def _forward(
        self,
        u: Tensor,
        seq_idx: Tensor | None,
        cu_seqlens: Tensor | None,
        params: CacheParams | None,
    ) -> Tensor:
        check_input(self, u, self.d_model)
        if seq_idx is None and cu_seqlens is not None:
            seq_idx = _sequence_ids(cu_seqlens, u.shape[0], u.shape[1])
        if params is None:
            return self._uncached(u, seq_idx)
        sequences = u.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
        conv_state, ssm_state = cache_rows(self, params, sequences)
        if params.seqlen_offset == 0:
            return self._mix(u, seq_idx, cu_seqlens, conv_state=conv_state, ssm_state=ssm_state)
        return self._resume(u, conv_state, ssm_state, seq_idx, cu_seqlens)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Decode ``(batch, 1, d_model)``. Returns the output and both states, updated in place."""
        check_input(self, hidden_states, self.d_model, one_token=True)
        return self._resume(hidden_states, conv_state, ssm_state), conv_state, ssm_state

    def _resume(
        self,
        u: Tensor,
        conv_state: Tensor,
        ssm_state: Tensor,
        seq_idx: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        def compute() -> Tensor:
            return self._mix(
                u,
                seq_idx,
                cu_seqlens,
                initial=ssm_state,
                conv_state=conv_state,
                ssm_state=ssm_state,
            )

        return resumed(self, u, compute)

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor]:
        """Zeroed states ``(batch, channels, d_conv)`` and ``(batch, nheads, headdim, d_state)``."""
        weight = self.conv1d.weight
        return (
            weight.new_zeros(batch_size, self.d_conv, weight.shape[0], dtype=dtype).mT,
            weight.new_zeros(batch_size, self.nheads, self.headdim, self.d_state, dtype=dtype),
        )

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Write the constructor's arguments and the weights as the Hugging Face Hub keeps them."""
        _checkpoint.save(
            save_directory, self._arguments, self.state_dict(), _checkpoint.SAFETENSORS
        )

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str], **kwargs: Any
    ) -> "Mamba2":
        """Load a saved layer from a folder or a hub id. Keywords go to the constructor."""
        source = pretrained_model_name_or_path
        layer = cls(**(_checkpoint.load_config(source) | kwargs))
        layer.load_state_dict(_checkpoint.load_weights(source, _checkpoint.SAFETENSORS))
        return layer.eval()


class Mamba2Simple(Mamba2Mixer):
    """``Mamba2`` for training only: no cache, and optionally a learnt initial state."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 64,
        d_conv: int = 4,
        conv_init: float | None = None,
        expand: float = 2,
        headdim: int = 128,
        ngroups: int = 1,
        A_init_range: Sequence[float] = (1, 16),
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init_floor: float = 1e-4,
        dt_limit: Sequence[float] = (0.0, math.inf),
        learnable_init_states: bool = False,
        activation: str = "swish",
        bias: bool = False,
        conv_bias: bool = True,
        chunk_size: int = 256,
        use_mem_eff_path: bool = True,
        layer_idx: int | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if activation not in ("silu", "swish"):
            raise NotImplementedError(
                f"Mamba2Simple: activation must be 'silu' or 'swish', got {activation!r}"
            )
        self.d_model = d_model
        self.d_state = d_state
        self.d_conv = d_conv
        self.conv_init = conv_init
        self.expand = expand
        self.d_inner = self.d_ssm = int(expand * d_model)
        self.headdim = headdim
        self.ngroups = ngroups
        self.dt_limit = (float(dt_limit[0]), float(dt_limit[1]))
        self.learnable_init_states = learnable_init_states
        self.activation = activation
        self.chunk_size = chunk_size
        self.use_mem_eff_path = use_mem_eff_path
        self.layer_idx = layer_idx
        self._check_sizes(A_init_range)
        if learnable_init_states:
            # First, as upstream has it: an optimiser's saved state goes by parameter order.
            shape = (self.d_inner // headdim, headdim, d_state)
            self.init_states = undecayed(torch.zeros(shape, device=device, dtype=dtype))
        self._build(A_init_range, (dt_min, dt_max, dt_init_floor), bias, conv_bias, device, dtype)

    def forward(self, u: Tensor, seq_idx: Tensor | None = None) -> Tensor:
        """Mix ``u`` ``(batch, seqlen, d_model)``, restarting where ``seq_idx`` changes."""
        check_input(self, u, self.d_model)
        if not self.learnable_init_states:
            return self._uncached(u, seq_idx)
        return self._uncached(u, seq_idx, self.init_states.expand(u.shape[0], -1, -1, -1))


def _sequence_ids(cu_seqlens: Tensor, batch: int, seqlen: int) -> Tensor:
    """The ``seq_idx`` that has the boundaries of ``cu_seqlens``."""
    tokens = torch.arange(batch * seqlen, device=cu_seqlens.device, dtype=cu_seqlens.dtype)
    ids = torch.searchsorted(cu_seqlens.contiguous(), tokens, right=True, out_int32=True) - 1
    return ids.masked_fill(tokens >= cu_seqlens[-1], -1).view(batch, seqlen)
