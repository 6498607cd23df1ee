from anymamba import mamba_inner_fn as mamba_inner_fn
from anymamba import selective_scan_fn as selective_scan_fn
from anymamba._ops.scan_lowlevel import MambaInnerFn as MambaInnerFn
from anymamba._ops.scan_lowlevel import SelectiveScanFn as SelectiveScanFn
from anymamba._reference.scan import mamba_inner_ref as mamba_inner_ref
from anymamba._reference.scan import selective_scan_ref as selective_scan_ref
