from anymamba._unsupported import Mamba3

__all__ = ["Mamba3"]
