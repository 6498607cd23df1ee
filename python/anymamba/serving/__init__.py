"""The operators with vLLM's signatures: packed batches, and states in paged pools."""

from anymamba.serving._ssd import (
    mamba_chunk_scan_combined_varlen as mamba_chunk_scan_combined_varlen,
)
