from anymamba.modules import MHA

__all__ = ["MHA"]
