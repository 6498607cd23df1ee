"""Activations as ``(channels, batch * seqlen)`` matrices, so that one product takes all tokens.

A layer's eager step waits for the host, so each change of view is one torch call where it can be.
"""

import functools

import torch
from torch import Tensor

from anymamba._torch import is_observed


def _has_plain_strides(tensor: Tensor) -> bool:
    """A trace would take strides for constants, and a subclass may have none that mean anything."""
    return not is_observed() and type(tensor) is Tensor


def as_matrix(tokens: Tensor) -> Tensor:
    """``(batch, channels, seqlen)`` as a matrix: a view, for what this module allocates."""
    if _has_plain_strides(tokens):
        (batch, channels, seqlen), strides = tokens.shape, tokens.stride()
        if strides[0] == seqlen * strides[2]:
            return tokens.as_strided((channels, batch * seqlen), strides[1:])
    return tokens.transpose(0, 1).flatten(1)


def as_tokens(matrix: Tensor, like: Tensor, first: int, channels: int) -> Tensor:
    """``channels`` rows of a matrix from ``first``, with the batch and seqlen of ``like``."""
    batch, _, seqlen = like.shape
    if not _has_plain_strides(matrix):
        return torch.unflatten(matrix[first : first + channels], 1, (batch, seqlen)).transpose(0, 1)
    across, along = matrix.stride()
    start = matrix.storage_offset() + first * across
    return matrix.as_strided((batch, channels, seqlen), (seqlen * along, across, along), start)


def empty_tokens(like: Tensor, channels: int, channel_last: bool, dtype: torch.dtype) -> Tensor:
    """Room for ``channels`` channels of the tokens of ``like``."""
    batch, _, seqlen = like.shape
    strides = (seqlen * channels, 1, channels) if channel_last else (seqlen, batch * seqlen, 1)
    return like.new_empty_strided((batch, channels, seqlen), strides, dtype=dtype)


def is_ragged(tokens: Tensor) -> bool:
    """Whether rows along time would start off the 16-byte boundaries that fast loads need."""
    return not torch.compiler.is_compiling() and tokens.shape[2] % 8 != 0


def product(weight: Tensor, matrix: Tensor, channel_last: bool) -> Tensor:
    """``weight @ matrix``, stored in that order."""
    return torch.mm(matrix.t(), weight.t()).t() if channel_last else torch.mm(weight, matrix)


@functools.cache
def _has_wide_products(device: torch.device) -> bool:
    is_nvidia = device.type == "cuda" and torch.version.hip is None
    has_overload = "dtype" in torch.ops.aten.mm.overloads()
    return is_nvidia and has_overload and torch.cuda.get_device_capability(device) >= (8, 0)


def gradient_product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    """``left @ right`` for a weight of ``dtype``: in that, if it spares autograd a conversion."""
    widens = dtype == torch.float32 != left.dtype and _has_plain_strides(left)
    if widens and left.numel() > 0 and _has_wide_products(left.device):
        return torch.mm(left, right, out_dtype=dtype)
    return torch.mm(left, right)
