"""anymamba under the import name of mamba-ssm's native module."""

from anymamba._ops.scan_lowlevel import bwd as bwd
from anymamba._ops.scan_lowlevel import fwd as fwd
