"""The residual norms, under the module name of mamba-ssm 1.x."""

from mamba_ssm.ops.triton.layer_norm import *  # noqa: F403
