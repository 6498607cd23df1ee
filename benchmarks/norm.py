"""The gated RMS norm of Mamba-2, and the RMS norm that adds to a float32 residual."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.harness import Call, Case, Library, with_backward

DIM = 4096


def _make_gated(norm: Callable[..., Any], backward: bool, rows: int, device: str) -> Call:
    x, z = (torch.randn(rows, DIM, dtype=torch.bfloat16, device=device) for _ in range(2))
    weight = torch.randn(DIM, device=device)
    leaves = [tensor.requires_grad_(backward) for tensor in (x, z, weight)]
    forward = functools.partial(norm, x, weight, None, z, norm_before_gate=False)
    return with_backward(forward, leaves) if backward else forward


def _make_residual(norm: Callable[..., Any], backward: bool, rows: int, device: str) -> Call:
    x = torch.randn(rows, DIM, dtype=torch.bfloat16, device=device)
    residual, weight = torch.randn(rows, DIM, device=device), torch.randn(DIM, device=device)
    leaves = [tensor.requires_grad_(backward) for tensor in (x, residual, weight)]
    forward = functools.partial(
        norm, x, weight, None, residual=residual, prenorm=True, residual_in_fp32=True
    )
    if not backward:
        return forward
    douts = (torch.randn_like(x), torch.randn_like(residual))
    return lambda: torch.autograd.grad(forward(), leaves, douts)


def cases_of(library: Library, rows: int, backward: bool, device: str) -> Iterator[Case]:
    gated = library.function("mamba_ssm.ops.triton.layernorm_gated.rmsnorm_fn")
    residual = library.function("mamba_ssm.ops.triton.layer_norm.rms_norm_fn")
    direction = "forward+backward" if backward else "forward"
    for name, make, norm, element_bytes in [
        ("gated RMS norm", _make_gated, gated, 16 if backward else 6),
        ("residual RMS norm", _make_residual, residual, 28 if backward else 12),
    ]:
        bound = functools.partial(make, norm, backward, rows, device)
        yield Case(name, f"rows {rows}, dim {DIM}", direction, bound, element_bytes * rows * DIM)


def cases(library: Library, device: str = "cuda") -> Iterator[Case]:
    for backward in (False, True):
        yield from cases_of(library, 16384, backward, device)
