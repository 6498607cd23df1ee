"""anymamba under the import name of causal-conv1d's native module."""

from anymamba._ops.conv_lowlevel import causal_conv1d_bwd, causal_conv1d_fwd, causal_conv1d_update

__all__ = ["causal_conv1d_bwd", "causal_conv1d_fwd", "causal_conv1d_update"]
