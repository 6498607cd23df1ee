"""Activations as ``(channels, batch * seqlen)`` matrices, so that one product takes all tokens.

A layer's eager step waits for the host, so each operation here is one torch call where it can be.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anymamba._torch import is_observed


class Grid(NamedTuple):
    """The tokens of one pass."""

    batch: int
    seqlen: int
    is_ragged: bool
    """Whether rows along time would start off the 16-byte boundaries that fast loads need."""
    is_eager: bool
    """Whether tensors are plain and nothing records: a trace would take strides for constants."""


def grid_of(tensor: Tensor, batch: int, seqlen: int) -> Grid:
    """The grid of a pass whose activations are of the kind of ``tensor``."""
    is_ragged = not torch.compiler.is_compiling() and seqlen % 8 != 0
    return Grid(batch, seqlen, is_ragged, not is_observed() and type(tensor) is Tensor)


def as_matrix(grid: Grid, tokens: Tensor) -> Tensor:
    """``(batch, channels, seqlen)`` as a matrix: a view, for what this module allocates."""
    if grid.is_eager:
        rows, across, along = tokens.stride()
        if rows == grid.seqlen * along:
            return tokens.as_strided((tokens.shape[1], grid.batch * grid.seqlen), (across, along))
    return tokens.transpose(0, 1).flatten(1)


def as_tokens(grid: Grid, matrix: Tensor, first: int, channels: int) -> Tensor:
    """``channels`` rows of a matrix from ``first``, as ``(batch, channels, seqlen)``."""
    batch, seqlen, _, is_eager = grid
    if not is_eager:
        return torch.unflatten(matrix[first : first + channels], 1, (batch, seqlen)).transpose(0, 1)
    across, along = matrix.stride()
    start = matrix.storage_offset() + first * across
    return matrix.as_strided((batch, channels, seqlen), (seqlen * along, across, along), start)


def empty_tokens(
    grid: Grid, like: Tensor, channels: int, channel_last: bool, dtype: torch.dtype
) -> Tensor:
    """Room for ``(batch, channels, seqlen)`` beside ``like``."""
    batch, seqlen, _, _ = grid
    strides = (seqlen * channels, 1, channels) if channel_last else (seqlen, batch * seqlen, 1)
    return like.new_empty_strided((batch, channels, seqlen), strides, dtype=dtype)


def converted(grid: Grid, weights: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    """``weights`` in ``dtype``, by one launch if all need converting. Autograd must be off."""
    if not grid.is_eager or dtype in [weight.dtype for weight in weights]:
        return [weight.to(dtype) for weight in weights]
    copies = [torch.empty_like(weight, dtype=dtype) for weight in weights]
    torch._foreach_copy_(copies, list(weights))
    return copies


def product(weight: Tensor, matrix: Tensor, channel_last: bool) -> Tensor:
    """``weight @ matrix``, stored in that order."""
    return torch.mm(matrix.t(), weight.t()).t() if channel_last else torch.mm(weight, matrix)


@functools.cache
def _has_wide_products(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    has_overload = "dtype" in torch.ops.aten.mm.overloads()
    return is_nvidia and has_overload and torch.cuda.get_device_capability(device) >= (8, 0)


def gradient_product(grid: Grid, left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """``left @ right`` for a leaf of ``dtype``: in that, if it spares autograd a conversion."""
    widens = grid.is_eager and dtype == torch.float32 != left.dtype
    if widens and grid.batch * grid.seqlen > 0 and _has_wide_products(left.device):
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right)
