"""The language model and its checkpoints."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.types import Device

from anymamba import _checkpoint
from anymamba._checkpoint import Source
from anymamba.models.backbone import MixerModel
from anymamba.models.config import MambaConfig, parse_config
from anymamba.models.generation import GenerationMixin
from anymamba.modules._cache import CacheParams
from anymamba.modules._linear import project


class CausalLMOutput(NamedTuple):
    """``logits`` is ``(batch, seqlen, vocabulary)``, with the vocabulary's padding."""

    logits: Tensor


class MambaLMHeadModel(nn.Module, GenerationMixin):
    """A Mamba, Mamba-2 or hybrid language model."""

    def __init__(
        self,
        config: MambaConfig,
        initializer_cfg: Mapping[str, Any] | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        multiple = config.pad_vocab_size_multiple
        vocab_size = math.ceil(config.vocab_size / multiple) * multiple
        self.backbone = MixerModel(
            config.d_model,
            config.n_layer,
            config.d_intermediate,
            vocab_size,
            ssm_cfg=config.ssm_cfg,
            attn_layer_idx=config.attn_layer_idx,
            attn_cfg=config.attn_cfg,
            rms_norm=config.rms_norm,
            initializer_cfg=initializer_cfg,
            fused_add_norm=config.fused_add_norm,
            residual_in_fp32=config.residual_in_fp32,
            device=device,
            dtype=dtype,
        )
        self.lm_head = nn.Linear(config.d_model, vocab_size, False, device, dtype)
        self.tie_weights()

    def tie_weights(self) -> None:
        """Make the output layer share the embedding's weight, if the configuration says so."""
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        inference_params: CacheParams | None = None,
        num_last_tokens: int = 0,
        **mixer_kwargs: Any,
    ) -> CausalLMOutput:
        """The logits of ``(batch, seqlen)`` ids, or of the last ``num_last_tokens`` if positive.

        ``position_ids`` is unused.
        """
        hidden_states = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        if num_last_tokens > 0:
            hidden_states = hidden_states[:, -num_last_tokens:]
        return CausalLMOutput(project(self.lm_head, hidden_states))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Each layer's cache, by its index: a ``key_value_memory_dict``."""
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **kwargs)

    @classmethod
    def from_pretrained(
        cls,
        pretrained_model_name: Source,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **kwargs: Any,
    ) -> "MambaLMHeadModel":
        """Load a folder or a Hugging Face Hub id. Further keywords go to the constructor.

        It holds ``config.json``, and ``pytorch_model.bin`` or ``model.safetensors``.
        """
        source = pretrained_model_name
        config = parse_config(_checkpoint.load_config(source), f"{source}/{_checkpoint.CONFIG}")
        weights = _checkpoint.load_weights(source)
        if config.tie_embeddings:
            _complete_tied(weights, source)
        model = cls(config, device=device, dtype=dtype, **kwargs)
        model.load_state_dict(weights)
        return model

    def save_pretrained(self, save_directory: Source) -> None:
        """Write ``config.json`` and ``pytorch_model.bin``, as upstream does."""
        _checkpoint.save(save_directory, vars(self.config), self.state_dict())


def _complete_tied(weights: dict[str, Tensor], source: Source) -> None:
    """Give the shared weight both its names: safetensors stores it under one."""
    names = ("backbone.embedding.weight", "lm_head.weight")
    found = [weights[name] for name in names if name in weights]
    if len(found) == 2 and not found[0].is_set_to(found[1]) and not torch.equal(*found):
        raise ValueError(
            f"{source} has different {' and '.join(names)}, and tying them would lose one. "
            f"Set tie_embeddings to false in its {_checkpoint.CONFIG}."
        )
    if found:
        weights.update(dict.fromkeys(names, found[0]))


def load_config_hf(model_name: Source) -> dict[str, Any]:
    """The ``config.json`` of a folder or a Hugging Face Hub id."""
    return _checkpoint.load_config(model_name)


def load_state_dict_hf(
    model_name: Source, device: Device = None, dtype: torch.dtype | None = None
) -> dict[str, Tensor]:
    """The weights of a folder or a Hugging Face Hub id."""
    return {
        name: value.to(device=device, dtype=dtype if value.is_floating_point() else None)
        for name, value in _checkpoint.load_weights(model_name).items()
    }
