"""The operators with vLLM's signatures: packed batches, and states in paged pools."""

from anymamba.serving._conv import causal_conv1d_fn as causal_conv1d_fn
from anymamba.serving._conv import causal_conv1d_update as causal_conv1d_update
from anymamba.serving._scan import selective_scan_fn as selective_scan_fn
from anymamba.serving._ssd import (
    mamba_chunk_scan_combined_varlen as mamba_chunk_scan_combined_varlen,
)
from anymamba.serving._state_update import selective_state_update as selective_state_update
