"""The Mamba language model, with upstream's signatures and checkpoints."""

from anymamba.models.backbone import create_block
from anymamba.models.config import MambaConfig
from anymamba.models.inference_params import InferenceParams
from anymamba.models.language_model import MambaLMHeadModel

__all__ = ["InferenceParams", "MambaConfig", "MambaLMHeadModel", "create_block"]
