"""anymamba under the import name of mamba-ssm."""

from anymamba._activate import UPSTREAM_VERSIONS
from anymamba._lazy import lazy_attributes

__version__ = UPSTREAM_VERSIONS[__name__]

_EXPORTS = {
    "Mamba": "anymamba.modules",
    "Mamba2": "anymamba.modules",
    "Mamba3": "mamba_ssm.modules.mamba3",
    "MambaLMHeadModel": "anymamba.models",
    "mamba_inner_fn": "anymamba",
    "selective_scan_fn": "anymamba",
    # transformers 5.0 looks for these three on the package root.
    "mamba_chunk_scan_combined": "anymamba",
    "mamba_split_conv1d_scan_combined": "anymamba",
    "selective_state_update": "anymamba",
}

__all__ = list(_EXPORTS)
__getattr__ = lazy_attributes(__name__, _EXPORTS)
