from anymamba.modules import Mamba2

__all__ = ["Mamba2"]
