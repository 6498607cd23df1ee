"""Generating tokens one at a time."""

import time
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch
from torch import Tensor, nn

from anymamba.models._session import open_session
from anymamba.models.sampling import penalise_repeats, sample


class Streamer(Protocol):
    """Takes tokens as they come, like transformers' ``TextStreamer``."""

    def put(self, value: Tensor, /) -> object:
        """Receive the prompt, then each step's ``(batch, 1)`` tokens, on the CPU."""

    def end(self) -> object:
        """No more will come."""


@dataclass
class GenerationOutput:
    """The sequences, prompt included, and a ``(batch, vocabulary)`` of logits per new token."""

    sequences: Tensor
    scores: tuple[Tensor, ...] | None

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]


@torch.inference_mode()
def decode(
    input_ids: Tensor,
    model: nn.Module,
    max_length: int,
    top_k: int = 1,
    top_p: float = 0.0,
    min_p: float = 0.0,
    temperature: float = 1.0,
    repetition_penalty: float = 1.0,
    eos_token_id: int | None = None,
    teacher_outputs: Tensor | None = None,
    vocab_size: int | None = None,
    cg: bool = False,
    enable_timing: bool = False,
    output_scores: bool = False,
    streamer: Streamer | None = None,
) -> GenerationOutput:
    """Extend ``input_ids`` ``(batch, seqlen)`` to ``max_length`` tokens. See ``sample`` too.

    Args:
        repetition_penalty: above 1, makes tokens already in the sequence less likely.
        eos_token_id: stop early, once every row emits it in the same step.
        teacher_outputs: ``(batch, length)`` tokens to take, by position, in place of sampling.
        vocab_size: draw only ids below it, which leaves out the vocabulary's padding.
        cg: on a GPU, replay each step from a captured graph. It changes the speed only.
        enable_timing: print the time taken.
        output_scores: keep each step's logits, as the model gave them.
    """
    if input_ids.dim() != 2 or input_ids.shape[1] == 0:
        raise ValueError(
            "input_ids must have shape (batch, seqlen) with at least one token, "
            f"got {tuple(input_ids.shape)}"
        )
    if not repetition_penalty > 0:
        raise ValueError(f"repetition_penalty must be above 0, got {repetition_penalty}")
    batch, length = input_ids.shape
    sequences = input_ids.new_zeros(batch, max(length, max_length), dtype=torch.long)
    sequences[:, :length] = tokens = input_ids
    scores = []
    if streamer is not None:
        streamer.put(input_ids.cpu())
    graph = cg and batch > 0 and max_length > length + 1
    with open_session(model, batch, max_length, input_ids.device, graph) as session:
        start = _clock(input_ids.device) if enable_timing else 0.0
        while length < max_length:
            logits = session.feed(model, tokens)[:, :vocab_size]
            if output_scores:
                scores.append(logits)
            if teacher_outputs is not None and length < teacher_outputs.shape[1]:
                sequences[:, length] = teacher_outputs[:, length]
            else:
                if repetition_penalty != 1:
                    logits = penalise_repeats(logits, sequences[:, :length], repetition_penalty)
                sequences[:, length] = sample(logits, top_k, top_p, min_p, temperature)
            tokens = sequences[:, length : length + 1]
            length += 1
            if streamer is not None:
                streamer.put(tokens.cpu())
            if eos_token_id is not None and (tokens == eos_token_id).all():
                break
    if streamer is not None:
        streamer.end()
    if enable_timing:
        print(f"Prompt and decoding took {(_clock(input_ids.device) - start) * 1000:.0f} ms")
    # A copy made outside inference mode is an ordinary tensor, which may be trained on.
    with torch.inference_mode(False):
        sequences = sequences[:, :length].clone(memory_format=torch.contiguous_format)
    return GenerationOutput(sequences, tuple(scores) if output_scores else None)


def _clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


class GenerationMixin:
    """Gives ``generate`` to a module that is called like ``MambaLMHeadModel``."""

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **kwargs: Any
    ) -> dict[int, Any]:
        """Each layer's cache, by its index. Only ``cg=True`` needs it."""
        raise NotImplementedError(f"{type(self).__name__} must define allocate_inference_cache")

    def generate(
        self,
        input_ids: Tensor,
        max_length: int,
        top_k: int = 1,
        top_p: float = 0.0,
        min_p: float = 0.0,
        temperature: float = 1.0,
        return_dict_in_generate: bool = False,
        output_scores: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Extend ``input_ids`` ``(batch, seqlen)`` to ``max_length`` tokens, greedily by default.

        Returns the sequences, or with ``return_dict_in_generate`` an object that has them and
        their ``scores``. Further keywords go to ``decode``.
        """
        output = decode(
            input_ids,
            cast(nn.Module, self),
            max_length,
            top_k,
            top_p,
            min_p,
            temperature,
            output_scores=output_scores,
            **kwargs,
        )
        return output if return_dict_in_generate else output.sequences
