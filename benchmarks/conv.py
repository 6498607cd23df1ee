"""The causal convolution with four taps, a bias and silu: dense, and as a server's prefill."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks.harness import Call, Case, Library, with_backward

ROWS = [(1, 1536, 2048), (8, 5120, 2048)]
WIDTH = 4


def filters(dim: int, device: str = "cuda", width: int = WIDTH) -> dict[str, Any]:
    weight = torch.randn(dim, width, device=device)
    return {"weight": weight, "bias": torch.randn(dim, device=device)}


def _tokens(batch: int, dim: int, seqlen: int, channel_last: bool, device: str) -> torch.Tensor:
    shape = (batch, seqlen, dim) if channel_last else (batch, dim, seqlen)
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    return x.transpose(1, 2) if channel_last else x


def cases_of(
    library: Library,
    shape: tuple[int, int, int],
    channel_last: bool = False,
    *,
    width: int = WIDTH,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cuda",
) -> Iterator[Case]:
    conv = library.function("causal_conv1d.causal_conv1d_fn")
    batch, dim, seqlen = shape

    def make(backward: bool) -> Call:
        x = _tokens(*shape, channel_last, device).to(dtype)
        tensors = {"x": x, **filters(dim, device, width)}
        leaves = [tensor.requires_grad_(backward) for tensor in tensors.values()]
        forward = functools.partial(conv, **tensors, activation="silu")
        return with_backward(forward, leaves) if backward else forward

    layout = "channel-last" if channel_last else "time-contiguous"
    label = f"batch {batch}, dim {dim}, seqlen {seqlen}, {layout}"
    label += f", width {width}" if width != WIDTH else ""
    label += f", dtype {dtype}" if dtype != torch.bfloat16 else ""
    size = dtype.itemsize * batch * dim * seqlen
    yield Case("conv", label, "forward", functools.partial(make, False), 2 * size)
    yield Case("conv", label, "forward+backward", functools.partial(make, True), 5 * size)


def ragged_offsets(requests: int, tokens: int, device: str = "cuda") -> torch.Tensor:
    """Offsets that cut the tokens at random places, the same ones in every run."""
    generator = torch.Generator().manual_seed(0)
    cuts = (torch.randperm(tokens - 1, generator=generator)[: requests - 1] + 1).sort().values
    return torch.tensor([0, *cuts.tolist(), tokens], dtype=torch.int32, device=device)


def _make_prefill(requests: int, dim: int, tokens: int, device: str) -> Call:
    from anymamba.serving import causal_conv1d_fn

    return functools.partial(
        causal_conv1d_fn,
        _tokens(1, dim, tokens, True, device)[0],
        **filters(dim, device),
        conv_states=_tokens(requests + 1, dim, WIDTH - 1, True, device),
        query_start_loc=ragged_offsets(requests, tokens, device),
        cache_indices=torch.arange(1, requests + 1, dtype=torch.int32, device=device),
        has_initial_state=torch.ones(requests, dtype=torch.bool, device=device),
    )


def cases(library: Library, device: str = "cuda") -> Iterator[Case]:
    for channel_last in (False, True):
        for shape in ROWS:
            yield from cases_of(library, shape, channel_last, device=device)
    if library.is_ours:
        for batch, dim, seqlen in ROWS:
            tokens = batch * seqlen
            for requests in (batch, 64):
                label = f"requests {requests}, dim {dim}, tokens {tokens}"
                make = functools.partial(_make_prefill, requests, dim, tokens, device)
                yield Case("serving conv", label, "forward", make, 4 * dim * tokens)
