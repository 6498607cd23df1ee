"""The language model, at upstream's paths."""

from anymamba._lazy import lazy_attributes

__getattr__ = lazy_attributes(__name__)
