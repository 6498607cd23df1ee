"""Choosing the next token."""

import math

import torch
from torch import Tensor


def sample(
    logits: Tensor, top_k: int = 1, top_p: float = 0.0, min_p: float = 0.0, temperature: float = 1.0
) -> Tensor:
    """Draw ``(batch,)`` tokens from ``logits`` ``(batch, vocabulary)``, which stay unchanged.

    Args:
        top_k: 1 takes the likeliest token, more draws among that many, and 0 among all.
        top_p: between 0 and 1, keeps the fewest tokens that hold that much probability.
        min_p: with ``top_k == 0``, and in place of ``top_p``, drops the tokens that before
            temperature are less than ``min_p`` times as likely as the likeliest.
    """
    if top_k == 1:
        return logits.argmax(dim=-1)
    if not (0 <= top_p <= 1 and 0 <= min_p <= 1):
        raise ValueError(f"top_p and min_p must be from 0 to 1, got {top_p} and {min_p}")
    if not temperature > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}. top_k=1 is greedy.")
    logits, tokens = logits.float(), None
    if top_k > 1:
        logits, tokens = logits.topk(min(top_k, logits.shape[-1]))
    elif min_p > 0:
        floor = logits.amax(dim=-1, keepdim=True) + math.log(min_p)
        logits, top_p = logits.masked_fill(logits < floor, -math.inf), 0.0
    elif 0 < top_p < 1:
        logits, tokens = logits.sort(descending=True)
    probabilities = (logits / temperature).softmax(dim=-1)
    if 0 < top_p < 1:
        likelier = probabilities.cumsum(dim=-1) - probabilities
        probabilities = probabilities.masked_fill(likelier >= top_p, 0)
    choice = torch.multinomial(probabilities, 1)
    return (choice if tokens is None else tokens.gather(-1, choice)).squeeze(-1)


def penalise_repeats(logits: Tensor, seen: Tensor, penalty: float) -> Tensor:
    """Divide the positive and multiply the negative logits of the ``(batch, count)`` ids seen."""
    # A prompt may hold ids beyond a vocabulary that was cut short. They mark a spare column.
    size = logits.shape[-1]
    repeated = logits.new_zeros(logits.shape[0], size + 1, dtype=torch.bool)
    repeated.scatter_(-1, seen.long().clamp(max=size), True)
    penalised = torch.where(logits < 0, logits * penalty, logits / penalty)
    return torch.where(repeated[:, :size], penalised, logits)
