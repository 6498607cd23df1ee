"""Mamba kernels for AMD, NVIDIA and CPU, precompiled in one wheel."""

from anymamba._activate import activate as activate
from anymamba._core import __version__ as __version__
from anymamba._ops.ssd import mamba_chunk_scan_combined as mamba_chunk_scan_combined
from anymamba._ops.conv import causal_conv1d_fn as causal_conv1d_fn
from anymamba._ops.conv import causal_conv1d_update as causal_conv1d_update
from anymamba._ops.conv import causal_conv1d_varlen_states as causal_conv1d_varlen_states
