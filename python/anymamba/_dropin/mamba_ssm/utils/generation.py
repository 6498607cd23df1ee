from anymamba.models import InferenceParams
from anymamba.models.generation import GenerationMixin, decode
from anymamba.models.sampling import sample

__all__ = ["GenerationMixin", "InferenceParams", "decode", "sample"]
