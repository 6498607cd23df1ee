from anymamba._ops.conv_lowlevel import bwd_into as _causal_conv1d_bwd_cpp
from anymamba._ops.conv_lowlevel import (
    causal_conv1d_bwd_function,
    causal_conv1d_fwd_function,
    causal_conv1d_update_function,
)
from anymamba._ops.conv_lowlevel import fwd_into as _causal_conv1d_fwd_cpp
from anymamba._ops.conv_lowlevel import update_into as _causal_conv1d_update_cpp

__all__ = [
    "_causal_conv1d_bwd_cpp",
    "_causal_conv1d_fwd_cpp",
    "_causal_conv1d_update_cpp",
    "causal_conv1d_bwd_function",
    "causal_conv1d_fwd_function",
    "causal_conv1d_update_function",
]
