"""The gated norms."""

from anymamba._ops.gated_norm import layernorm_fn, rmsnorm_fn
from anymamba._reference.norm import gated_rms_norm_ref as rms_norm_ref
from anymamba.modules.norm import GatedLayerNorm as LayerNorm
from anymamba.modules.norm import GatedRMSNorm as RMSNorm

__all__ = ["LayerNorm", "RMSNorm", "layernorm_fn", "rms_norm_ref", "rmsnorm_fn"]
