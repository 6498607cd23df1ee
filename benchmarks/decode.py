"""One token for each request: the convolution's update, the state updates and the norms."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import norm
from benchmarks.conv import WIDTH, filters
from benchmarks.harness import Call, Case, Library

BATCHES = [2, 64, 256]
CONV_DIM = 4352
MAMBA1_DIM, MAMBA1_DSTATE = 5120, 16
NHEADS, HEADDIM, DSTATE = 64, 64, 128


def _random(device: str, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, dtype=dtype, device=device)


def _make_conv(update: Callable[..., Any], batch: int, device: str) -> Call:
    x, state = _random(device, batch, CONV_DIM), _random(device, batch, CONV_DIM, WIDTH)
    return functools.partial(update, x, state, **filters(CONV_DIM, device), activation="silu")


def _make_serving_conv(batch: int, device: str) -> Call:
    from anymamba.serving import causal_conv1d_update

    return functools.partial(
        causal_conv1d_update,
        _random(device, batch, CONV_DIM),
        _random(device, batch + 1, WIDTH - 1, CONV_DIM).transpose(1, 2),
        **filters(CONV_DIM, device),
        activation="silu",
        conv_state_indices=torch.arange(1, batch + 1, dtype=torch.int32, device=device),
    )


def _make_mamba1(update: Callable[..., Any], batch: int, device: str) -> Call:
    dim, dstate = MAMBA1_DIM, MAMBA1_DSTATE
    state = _random(device, batch, dim, dstate, dtype=torch.float32)
    x, dt, z = (_random(device, batch, dim) for _ in range(3))
    B, C = (_random(device, batch, dstate) for _ in range(2))
    A = -torch.rand(dim, dstate, device=device) - 1
    D, dt_bias = torch.ones(dim, device=device), torch.rand(dim, device=device) - 4
    return functools.partial(update, state, x, dt, A, B, C, D, z, dt_bias, dt_softplus=True)


def _make_mamba2(update: Callable[..., Any], batch: int, dtype: torch.dtype, device: str) -> Call:
    state = _random(device, batch, NHEADS, HEADDIM, DSTATE, dtype=dtype)
    x = _random(device, batch, NHEADS, HEADDIM)
    dt = _random(device, batch, NHEADS, 1).expand_as(x)
    B, C = (_random(device, batch, 1, DSTATE) for _ in range(2))
    A = (-torch.rand(NHEADS, 1, 1, device=device) - 1).expand(NHEADS, HEADDIM, DSTATE)
    D = torch.ones(NHEADS, 1, device=device).expand(NHEADS, HEADDIM)
    dt_bias = (torch.rand(NHEADS, 1, device=device) - 4).expand(NHEADS, HEADDIM)
    return functools.partial(update, state, x, dt, A, B, C, D, None, dt_bias, dt_softplus=True)


def cases(library: Library, device: str = "cuda") -> Iterator[Case]:
    conv = library.function("causal_conv1d.causal_conv1d_update")
    update = library.function("mamba_ssm.ops.triton.selective_state_update.selective_state_update")
    for batch in BATCHES:
        make = functools.partial(_make_conv, conv, batch, device)
        label = f"batch {batch}, dim {CONV_DIM}"
        yield Case("conv update", label, "forward", make, 4 * (WIDTH + 1) * batch * CONV_DIM)
    for batch in BATCHES if library.is_ours else []:
        make = functools.partial(_make_serving_conv, batch, device)
        label = f"batch {batch}, dim {CONV_DIM}"
        yield Case("serving conv update", label, "forward", make, 4 * WIDTH * batch * CONV_DIM)
    for batch in (1, 64):
        make = functools.partial(_make_mamba1, update, batch, device)
        moved = 8 * batch * MAMBA1_DIM * (MAMBA1_DSTATE + 1)
        yield Case("Mamba-1 update", f"batch {batch}, dim {MAMBA1_DIM}", "forward", make, moved)
    for dtype in (torch.float32, torch.bfloat16):
        for batch in BATCHES:
            make = functools.partial(_make_mamba2, update, batch, dtype, device)
            label = f"batch {batch}, {str(dtype).removeprefix('torch.')} state"
            moved = 2 * dtype.itemsize * batch * NHEADS * HEADDIM * DSTATE
            yield Case("Mamba-2 update", label, "forward", make, moved)
    yield from norm.cases_of(library, 2, False, device)
