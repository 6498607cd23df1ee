from anymamba._unsupported import mamba3 as mamba3_siso_combined

__all__ = ["mamba3_siso_combined"]
