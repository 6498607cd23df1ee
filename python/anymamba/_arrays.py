"""What the operators do to torch tensors and NumPy arrays alike, without importing torch first."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy import ndarray

if TYPE_CHECKING:
    import torch

    # Any in the union: the two kinds share most methods, and a result has its input's kind.
    Array: TypeAlias = torch.Tensor | Any
else:
    Array = Any


def shape_of(caller: str, name: str, array: Array, axes: str, *ranks: int) -> tuple[int, ...]:
    """The shape of an argument that outputs are sized from, which must have one of ``ranks``.

    ``axes`` describes it, as in ``"(batch, dim, seqlen)"``. Rust checks everything else.
    """
    shape = getattr(array, "shape", None)
    if shape is None:
        got = type(array).__name__
        raise TypeError(f"{caller}: {name} must be a torch tensor or a NumPy array, got {got}")
    if len(shape) not in ranks:
        raise ValueError(f"{caller}: {name} must have shape {axes}, got {tuple(shape)}")
    return shape


def empty(like: Array, shape: Sequence[int], dtype: Any = None) -> Array:
    """A row-major array of ``like``'s kind and device.

    ``dtype`` is a dtype of that kind or a name such as ``"float32"``; the default is ``like``'s.
    """
    if isinstance(like, ndarray):
        return np.empty(shape, like.dtype if dtype is None else dtype)
    if dtype is None:
        return like.new_empty(shape)
    if isinstance(dtype, str):
        import torch

        dtype = getattr(torch, dtype)
    return like.new_empty(shape, dtype=dtype)


def empty_like(array: Array) -> Array:
    """A dense array with the shape and dtype of ``array``, and its order of axes in memory."""
    if isinstance(array, ndarray):
        return np.empty_like(array)
    import torch

    return torch.empty_like(array)


def wants_gradient(*arrays: Array | None) -> bool:
    """Whether autograd is recording and one of ``arrays`` requires a gradient."""
    if isinstance(arrays[0], ndarray) and "torch" not in sys.modules:
        return False
    import torch

    if torch.is_grad_enabled():
        for array in arrays:
            if isinstance(array, torch.Tensor) and array.requires_grad:
                return True
    return False
