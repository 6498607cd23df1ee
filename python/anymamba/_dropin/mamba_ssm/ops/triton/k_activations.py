"""The gated activation, in plain torch."""

from anymamba._ops.split_conv_scan import swiglu

__all__ = ["swiglu"]
