from anymamba.modules import Mamba2Simple

__all__ = ["Mamba2Simple"]
