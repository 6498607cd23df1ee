"""Mamba kernels for AMD, NVIDIA and CPU, precompiled in one wheel."""

from anymamba._activate import activate as activate
from anymamba._core import __version__ as __version__
from anymamba._ops.ssd import mamba_chunk_scan_combined as mamba_chunk_scan_combined
