"""The selective scan, in Mamba-1's usual configuration: D, z, delta_bias and softplus."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.harness import Call, Case, Library, with_backward

ROWS = [
    (1, 1536, 2048),
    (8, 1536, 2048),
    (1, 5120, 8192),
    (8, 5120, 2048),
    (64, 768, 197),
    (1, 1536, 65536),
]


def inputs(
    batch: int,
    dim: int,
    seqlen: int,
    dstate: int = 16,
    ngroups: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    channel_last: bool = False,
    device: str = "cuda",
) -> dict[str, torch.Tensor]:
    """Steps and decay rates lie where Mamba initialises them."""

    def tokens(*shape: int) -> torch.Tensor:
        if channel_last:
            return torch.randn(*shape[:-1], seqlen, shape[-1], dtype=dtype, device=device).mT
        return torch.randn(*shape, seqlen, dtype=dtype, device=device)

    return {
        "u": tokens(batch, dim),
        "delta": tokens(batch, dim),
        "A": -torch.arange(1.0, dstate + 1, device=device).repeat(dim, 1),
        "B": tokens(batch, ngroups, dstate),
        "C": tokens(batch, ngroups, dstate),
        "D": torch.ones(dim, device=device),
        "z": tokens(batch, dim),
        "delta_bias": torch.rand(dim, device=device) * 4 - 6.5,
    }


def _make(scan: Callable[..., Any], backward: bool, shape: dict[str, Any]) -> Call:
    tensors = {name: t.requires_grad_(backward) for name, t in inputs(**shape).items()}
    forward = functools.partial(scan, **tensors, delta_softplus=True)
    return with_backward(forward, list(tensors.values())) if backward else forward


def cases_of(library: Library, **shape: Any) -> Iterator[Case]:
    """Forward, and forward with backward, for these arguments of ``inputs``."""
    scan = library.function("mamba_ssm.ops.selective_scan_interface.selective_scan_fn")
    tensors = inputs(**shape, device="meta")
    read, out = sum(tensor.nbytes for tensor in tensors.values()), tensors["u"].nbytes
    decays = tensors["u"].numel() * tensors["A"].shape[1]
    label = ", ".join(f"{name} {value}" for name, value in shape.items())
    forward, both = (functools.partial(_make, scan, backward, shape) for backward in (False, True))
    yield Case("selective scan", label, "forward", forward, read + out, decays)
    yield Case("selective scan", label, "forward+backward", both, 3 * read + 2 * out, 2 * decays)


def cases(library: Library) -> Iterator[Case]:
    for batch, dim, seqlen in ROWS:
        yield from cases_of(library, batch=batch, dim=dim, seqlen=seqlen)
