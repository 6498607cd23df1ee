"""anymamba under the import name of causal-conv1d."""

from anymamba import causal_conv1d_fn, causal_conv1d_update
from anymamba._lazy import lazy_attributes

# Consumers compare this with upstream's releases, so it names the one whose interface we have.
__version__ = "1.7.0"

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]
__getattr__ = lazy_attributes(__name__)
