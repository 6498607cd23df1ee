from anymamba.modules import Mamba
from anymamba.modules.block import MixerBlock as Block

__all__ = ["Block", "Mamba"]
