from anymamba.models import MambaConfig, MambaLMHeadModel, create_block
from anymamba.models.backbone import MixerModel
from anymamba.models.backbone import init_weights as _init_weights
from anymamba.modules import MHA, Block, GatedMLP, Mamba, Mamba2, RMSNorm

__all__ = [
    "MHA",
    "Block",
    "GatedMLP",
    "Mamba",
    "Mamba2",
    "MambaConfig",
    "MambaLMHeadModel",
    "MixerModel",
    "RMSNorm",
    "_init_weights",
    "create_block",
]
