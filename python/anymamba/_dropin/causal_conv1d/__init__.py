"""anymamba under the import name of causal-conv1d."""

from anymamba import causal_conv1d_fn, causal_conv1d_update
from anymamba._activate import UPSTREAM_VERSIONS
from anymamba._lazy import lazy_attributes

__version__ = UPSTREAM_VERSIONS[__name__]

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
__getattr__ = lazy_attributes(__name__)
