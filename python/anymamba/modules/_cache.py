"""How a mixer finds its cache, and what a call that continues from it may do."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from anymamba._autograd.guards import refuse_backward


class CacheParams(Protocol):
    """What mixers read of ``InferenceParams``. Callers such as Zonos bring their own class."""

    max_seqlen: int
    seqlen_offset: int
    key_value_memory_dict: dict[int, Any]


def check_input(mixer: nn.Module, x: Tensor, dim: int, one_token: bool = False) -> None:
    """Require ``x`` to be ``(batch, seqlen, dim)``."""
    if x.dim() != 3 or x.shape[2] != dim or (one_token and x.shape[1] != 1):
        raise ValueError(
            f"{type(mixer).__name__}: the input must have shape "
            f"(batch, {1 if one_token else 'seqlen'}, {dim}), got {tuple(x.shape)}"
        )


def first_row(params: CacheParams) -> int:
    """The cache row of the call's first sequence."""
    return getattr(params, "batch_size_offset", 0)


def cache_rows(mixer: Any, params: CacheParams, sequences: int) -> tuple[Any, ...]:
    """The rows of ``mixer``'s cache that this call owns. A missing cache is created."""
    name, layer = type(mixer).__name__, mixer.layer_idx
    if layer is None:
        raise ValueError(f"{name}: inference_params needs the layer to be built with a layer_idx")
    start = first_row(params)
    end = start + sequences
    caches = params.key_value_memory_dict
    if layer not in caches:
        caches[layer] = mixer.allocate_inference_cache(end, params.max_seqlen)
    cache = caches[layer]
    rows = cache[0].shape[0]
    if start < 0 or end > rows:
        raise ValueError(
            f"{name}: the call needs rows {start} to {end - 1} of layer {layer}'s cache, which has "
            f"{rows}. Fill key_value_memory_dict from allocate_inference_cache for the whole batch."
        )
    if rows == sequences:
        return tuple(cache)
    return tuple(None if state is None else state[start:end] for state in cache)


def resumed(mixer: nn.Module, x: Tensor, compute: Callable[[], Tensor]) -> Tensor:
    """Run ``compute``, which continues from a cache, and make backward through it an error.

    The cache keeps no graph, so any gradient would silently lack the earlier tokens' share.
    """
    if not torch.is_grad_enabled():
        return compute()
    with torch.no_grad():
        out = compute()
    call = f"{type(mixer).__name__}, when it continues from its cache,"
    return refuse_backward(call, out, x, *mixer.parameters())
