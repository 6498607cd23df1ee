"""torch layers with upstream's signatures and state-dict keys."""

from anymamba.modules.block import Block
from anymamba.modules.mamba import Mamba
from anymamba.modules.mamba2 import Mamba2, Mamba2Simple
from anymamba.modules.mha import MHA
from anymamba.modules.mlp import GatedMLP
from anymamba.modules.norm import GatedLayerNorm, GatedRMSNorm, RMSNorm

__all__ = [
    "MHA",
    "Block",
    "GatedLayerNorm",
    "GatedMLP",
    "GatedRMSNorm",
    "Mamba",
    "Mamba2",
    "Mamba2Simple",
    "RMSNorm",
]
