"""The Mamba-2 chunk scan, the fused mixer, and their references."""

from anymamba._ops.split_conv_scan import mamba_split_conv1d_scan_combined
from anymamba._ops.ssd import mamba_chunk_scan, mamba_chunk_scan_combined
from anymamba._reference.ssd import (
    mamba_conv1d_scan_ref,
    mamba_split_conv1d_scan_ref,
    ssd_chunk_scan_combined_ref,
    ssd_selective_scan,
)

__all__ = [
    "mamba_chunk_scan",
    "mamba_chunk_scan_combined",
    "mamba_conv1d_scan_ref",
    "mamba_split_conv1d_scan_combined",
    "mamba_split_conv1d_scan_ref",
    "ssd_chunk_scan_combined_ref",
    "ssd_selective_scan",
]
