from anymamba.modules import GatedMLP

__all__ = ["GatedMLP"]
