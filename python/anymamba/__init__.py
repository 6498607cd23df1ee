"""Mamba kernels for AMD, NVIDIA and CPU, precompiled in one wheel."""

from anymamba._activate import activate as activate
from anymamba._core import __version__ as __version__
from anymamba._ops.conv import causal_conv1d_fn as causal_conv1d_fn
from anymamba._ops.conv import causal_conv1d_update as causal_conv1d_update
from anymamba._ops.conv import causal_conv1d_varlen_states as causal_conv1d_varlen_states
from anymamba._ops.gated_norm import layernorm_fn as layernorm_fn
from anymamba._ops.gated_norm import rmsnorm_fn as rmsnorm_fn
from anymamba._ops.mamba_inner import mamba_inner_fn as mamba_inner_fn
from anymamba._ops.norm import layer_norm_fn as layer_norm_fn
from anymamba._ops.norm import rms_norm_fn as rms_norm_fn
from anymamba._ops.scan import selective_scan_fn as selective_scan_fn
from anymamba._ops.split_conv_scan import (
    mamba_split_conv1d_scan_combined as mamba_split_conv1d_scan_combined,
)
from anymamba._ops.ssd import mamba_chunk_scan_combined as mamba_chunk_scan_combined
from anymamba._ops.state_update import selective_state_update as selective_state_update
