"""Prefill through ``anymamba.serving``: one long prompt, and 64 ragged ones of the same total."""

import functools
from collections.abc import Iterator
from typing import Any

import torch

from anymamba import serving
from benchmarks import scan, ssd
from benchmarks.conv import ragged_offsets
from benchmarks.harness import Call, Case, Library

TOKENS = 16384


def _make_scan(requests: int, dim: int) -> Call:
    batch = scan.inputs(1, dim, TOKENS)
    tensors: dict[str, Any] = {name: t[0] if t.ndim > 2 else t for name, t in batch.items()}
    return functools.partial(
        serving.selective_scan_fn,
        **tensors,
        ssm_states=torch.zeros(requests + 1, dim, 16, device="cuda"),
        delta_softplus=True,
        query_start_loc=ragged_offsets(requests, TOKENS),
        cache_indices=torch.arange(1, requests + 1, device="cuda"),
        has_initial_state=torch.ones(requests, dtype=torch.bool, device="cuda"),
    )


def _make_ssd(requests: int, tokens: int) -> Call:
    batch = ssd.inputs(1, tokens)
    tensors: dict[str, Any] = {name: t[0] if t.ndim > 1 else t for name, t in batch.items()}
    return functools.partial(
        serving.mamba_chunk_scan_combined_varlen,
        **tensors,
        chunk_size=256,
        cu_seqlens=ragged_offsets(requests, tokens),
        cu_chunk_seqlens=None,
        last_chunk_indices=None,
        seq_idx=None,
        out=torch.empty_like(tensors["x"]),
        dt_softplus=True,
        state_dtype=torch.float32,
    )


def cases(library: Library) -> Iterator[Case]:
    if not library.is_ours:
        return
    for requests in (1, 64):
        label = f"requests {requests}, dim 5120, tokens {TOKENS}"
        make = functools.partial(_make_scan, requests, 5120)
        yield Case("serving scan", label, "forward", make, 8 * 5120 * TOKENS, 16 * 5120 * TOKENS)
    for requests, tokens in [(1, 256), (1, 2048), (8, TOKENS), (1, TOKENS), (64, TOKENS)]:
        label = f"requests {requests}, tokens {tokens}"
        make = functools.partial(_make_ssd, requests, tokens)
        yield Case("serving chunk scan", label, "forward", make, 4 * 64 * 64 * tokens)
