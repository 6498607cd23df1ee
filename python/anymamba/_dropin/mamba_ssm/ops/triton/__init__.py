"""The operators that upstream writes in Triton. Ours are precompiled."""

from anymamba._lazy import lazy_attributes

__getattr__ = lazy_attributes(__name__)
