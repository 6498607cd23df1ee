"""The chunked scan in its shortest form, in plain torch."""

from anymamba._reference.ssd import segsum, ssd_minimal_discrete

__all__ = ["segsum", "ssd_minimal_discrete"]
