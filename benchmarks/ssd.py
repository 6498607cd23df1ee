"""The chunk scan, in Mamba-2's usual configuration: D, dt_bias and softplus, but no gate."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks.harness import Call, Case, Library, with_backward

ROWS = [(1, 256), (1, 2048), (8, 2048), (1, 16384)]


def inputs(
    batch: int,
    seqlen: int,
    nheads: int = 64,
    headdim: int = 64,
    dstate: int = 128,
    ngroups: int = 1,
    dtype: torch.dtype = torch.bfloat16,
    device: str = "cuda",
    gated: bool = False,
) -> dict[str, torch.Tensor]:
    """Steps and decay rates lie where Mamba-2 initialises them."""
    random = functools.partial(torch.randn, dtype=dtype, device=device)
    return {
        "x": random(batch, seqlen, nheads, headdim),
        "dt": random(batch, seqlen, nheads),
        "A": -torch.linspace(1, 16, nheads, device=device),
        "B": random(batch, seqlen, ngroups, dstate),
        "C": random(batch, seqlen, ngroups, dstate),
        "D": torch.ones(nheads, device=device),
        "dt_bias": torch.rand(nheads, device=device) * 4 - 6.5,
        **({"z": random(batch, seqlen, nheads, headdim)} if gated else {}),
    }


def _make(scan: Callable[..., Any], backward: bool, shape: dict[str, Any]) -> Call:
    tensors = {name: t.requires_grad_(backward) for name, t in inputs(**shape).items()}
    forward = functools.partial(scan, **tensors, chunk_size=256, dt_softplus=True)
    return with_backward(forward, list(tensors.values())) if backward else forward


def cases_of(library: Library, **shape: Any) -> Iterator[Case]:
    """Forward, and forward with backward, for these arguments of ``inputs``."""
    scan = library.function("mamba_ssm.ops.triton.ssd_combined.mamba_chunk_scan_combined")
    tensors = inputs(**shape, device="meta")
    read, out = sum(tensor.nbytes for tensor in tensors.values()), tensors["x"].nbytes
    label = ", ".join(f"{name} {value}" for name, value in shape.items())
    forward, both = (functools.partial(_make, scan, backward, shape) for backward in (False, True))
    yield Case("chunk scan", label, "forward", forward, read + out)
    yield Case("chunk scan", label, "forward+backward", both, 3 * read + 2 * out)


def cases(library: Library) -> Iterator[Case]:
    for batch, seqlen in ROWS:
        yield from cases_of(library, batch=batch, seqlen=seqlen)
