"""The residual norms."""

from anymamba._ops.norm import layer_norm_fn, layer_norm_linear_fn, rms_norm_fn
from anymamba._ops.norm_low_level import _layer_norm_fwd
from anymamba._reference.norm import layer_norm_ref, rms_norm_ref
from anymamba.modules.norm import RMSNorm

__all__ = [
    "RMSNorm",
    "_layer_norm_fwd",
    "layer_norm_fn",
    "layer_norm_linear_fn",
    "layer_norm_ref",
    "rms_norm_fn",
    "rms_norm_ref",
]
